"""A fault of a drafter or an observer costs its sequences their guesses, and nothing else."""

import inspect

import pytest

from forerun.speculation.drafter import Drafter
from forerun.speculation.guard import guarded
from forerun.speculation.observer import Observer
from tests.scripted import sequence_of

METHODS = {
    name: each for contract in (Drafter, Observer) for name, each in inspect.getmembers(contract, inspect.isfunction)
}


def fail(*_):
    raise RuntimeError("broken")


Broken = type("Broken", (Drafter, Observer), {"name": "broken", "taps": (2,), **dict.fromkeys(METHODS, fail)})


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"grow"}))
def test_no_method_of_either_contract_lets_an_exception_through(name):
    failures = []
    arguments = [sequence_of([1, 2])] * (len(inspect.signature(METHODS[name]).parameters) - 1)
    assert getattr(guarded(Broken(), on_failure=failures.append), name)(*arguments) is None
    assert [str(each) for each in failures] == ["broken"]


def test_a_failed_sequence_is_left_alone_and_others_are_served(caplog):
    class Picky(Broken):
        def backlog(self, sequence, allowance):
            return 3

    drafter, failed, other = guarded(Picky()), sequence_of([1, 2]), sequence_of([3, 4])
    drafter.first_wanted(failed)
    assert (drafter.backlog(failed, 0), drafter.backlog(other, 0)) == (None, 3)
    drafter.first_wanted(other)
    assert caplog.text.count("The broken drafter failed") == 1
    assert isinstance(drafter, Picky) and drafter.taps == (2,)
