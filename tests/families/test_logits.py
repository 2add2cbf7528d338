"""Every family against transformers, on every back end."""

import pytest
import torch

from forerun.families import FAMILIES
from forerun.ops import create_ops
from forerun.runtime.batch import Guess, Segment
from forerun.step import StateSlots
from tests.families.cases import CONFIGS
from tests.oracle import TEXT, assert_close, load, new_runner, run_pass

PATHS = [(10,), (11,), (10, 12), (11, 13), (10, 14), (11, 13, 15)]


def test_every_family_has_a_case():
    assert {name.partition("-")[0] for name in CONFIGS} == FAMILIES.keys()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", CONFIGS)
def test_two_texts_fed_in_chunks_over_scattered_pages_match_transformers(cases, name, backend, caplog):
    case = cases(name)
    caplog.clear()
    runner, other = new_runner(load(case.folder, create_ops(backend))), TEXT[::-1]
    assert not caplog.records
    first, second = [], []
    for start, end in [(0, 21), (21, 22), (22, 64), (64, 70)]:
        segments = Segment([9, 2, 14, 0, 5], start, TEXT[start:end]), Segment([1, 8, 3, 15, 7], start, other[start:end])
        logits = run_pass(runner, *segments)
        first.append(logits[: end - start])
        second.append(logits[end - start :])
    assert_close(torch.cat(first), case.logits(tuple(TEXT)))
    assert_close(torch.cat(second), case.logits(tuple(other)))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", CONFIGS)
def test_each_node_of_a_tree_gets_the_logits_of_its_own_path(cases, name, backend):
    case = cases(name)
    runner, table, text = new_runner(load(case.folder, create_ops(backend))), [4, 1, 6], TEXT[:30]
    guesses = [Guess(path[-1], sum(1 << PATHS.index(path[: n + 1]) for n in range(len(path)))) for path in PATHS]
    run_pass(runner, Segment(table, 0, text[:-1]))
    segment = Segment(table, len(text) - 1, text[-1:], guesses, state=StateSlots(0))
    logits = run_pass(runner, segment)
    assert_close(logits, torch.stack([case.logits((*text, *path))[-1] for path in [(), *PATHS]]))
    runner.cache.commit(segment, [1, 3, 5])
    assert_close(run_pass(runner, Segment(table, 33, [20]))[0], case.logits((*text, 11, 13, 15, 20))[-1])
