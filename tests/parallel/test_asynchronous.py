"""A scripted asynchronous drafter, then a real one. Its tests share it, and the last one kills it."""

import dataclasses
import time
from unittest import mock

import psutil
import pytest

from forerun import LLM, SamplingParams
from forerun.parallel.asynchronous.drafter import AsyncDrafter
from forerun.parallel.asynchronous.speculation_cache import Report
from forerun.runtime.cost import PassCost
from forerun.runtime.runner import Runner
from forerun.speculation.candidates import Candidate
from tests.scripted import sequence_of

pytestmark = pytest.mark.ranks

SCHEMA = {"type": "object", "properties": {"answer": {"type": "boolean"}}, "required": ["answer"]}
PROMPTS = ["the and of", "it is not what you have", "go by " * 40]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=24, ignore_eos=True),
    SamplingParams(temperature=0.8, seed=3, max_tokens=24, repetition_penalty=1.2, ignore_eos=True),
    SamplingParams(temperature=0.8, seed=4, max_tokens=12, json_schema=SCHEMA, n=2),
]


def drafting_process():
    (process,) = [child for child in psutil.Process().children() if "DraftingProcess" in child.cmdline()]
    return process


@pytest.fixture(scope="module")
def llm(tiny_target, tiny_drafter):
    """The controller takes the target for a large model, beside which a tiny drafter always pays."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "measure", lambda self: PassCost({1: 100.0, 6: 101.0, 12: 200.0, 24: 400.0}))
        patch.setattr(PassCost, "observe", lambda *_: None)
        settings = {"model": str(tiny_drafter), "lookup": False}
        with LLM(tiny_target, speculative_config=settings, speculative_async=True) as llm:
            yield llm


@pytest.fixture(scope="module")
def plain(llm):
    params = [dataclasses.replace(params, speculate=False) for params in PARAMS]
    return [output.outputs for output in llm.generate(PROMPTS, params)]


@pytest.fixture
def slow_target(monkeypatch):
    """Each pass lasts until the drafter has nothing left to do."""
    run, process = Runner.run, drafting_process()

    def slowly(*arguments):
        quiet = 0
        while quiet < 5:
            time.sleep(0.004)
            busy = any(psutil.Process(thread.id).status() == psutil.STATUS_RUNNING for thread in process.threads())
            quiet = 0 if busy else quiet + 1
        return run(*arguments)

    monkeypatch.setattr(Runner, "run", slowly)


def test_a_miss_does_not_wait_while_the_drafter_reads_a_long_text():
    results = [("model", PassCost({1: 1.0}))]

    def has_result(seconds):
        assert results or not seconds, "it waited"
        return bool(results)

    child = mock.Mock(backed_up=False, result=results.pop, has_result=has_result)
    drafter, sequence = AsyncDrafter(child, (1,)), sequence_of([5])
    assert drafter.backlog(sequence, 0) == 0
    child.send.side_effect = lambda *_: results.append(None)  # the warning crosses the question
    assert drafter.grow({sequence: [()]}).rows() == [[]]
    assert drafter.backlog(sequence, 0) is None

    results.append([Report(0, 1, {(): [Candidate(6, 0.5)]})])
    assert drafter.backlog(sequence, 0) == 0
    assert drafter.grow({sequence: [()]}).rows() == [[Candidate(6, 0.5)]]


def test_a_batch_gets_the_plain_text(llm, plain):
    outputs = llm.generate(PROMPTS, PARAMS)
    assert [output.outputs for output in outputs] == plain
    assert sum(output.speculation.accepted_by_drafter["model"] for output in outputs) > 10


@pytest.mark.parametrize("index", [0, 1], ids=["greedy", "sampled"])
def test_drafts_are_ready_before_they_are_asked_for(llm, plain, slow_target, index):
    (output,) = llm.generate(PROMPTS[index], PARAMS[index])
    assert output.outputs == plain[index]
    assert output.speculation.async_hits > 0


@pytest.mark.parametrize("prediction", [None, "the " * 100_000], ids=["short", "more than a socket holds"])
def test_a_stopped_drafter_is_not_waited_for_and_is_used_again_once_it_wakes(llm, plain, monkeypatch, prediction):
    process = drafting_process()
    with monkeypatch.context() as patch:
        patch.setattr("forerun.parallel.asynchronous.drafter._PATIENCE", 1)
        process.suspend()
        try:
            llm.generate("the", dataclasses.replace(PARAMS[0], prediction=prediction))
            outputs = llm.generate(PROMPTS, PARAMS)
        finally:
            process.resume()
    assert [output.outputs for output in outputs] == plain
    assert any(llm.generate(PROMPTS[0], PARAMS[0])[0].speculation.accepted for _ in range(500))


def test_when_the_drafter_dies_decoding_goes_on_with_one_warning(llm, plain, caplog):
    updates = llm.stream(PROMPTS[0], dataclasses.replace(PARAMS[0], max_tokens=400))
    tokens = next(updates).token_ids
    drafting_process().kill()
    tokens = tokens + [token for update in updates for token in update.token_ids]
    assert len(tokens) == 400
    assert tokens[:24] == plain[0][0].token_ids
    assert [output.outputs for output in llm.generate(PROMPTS, PARAMS)] == plain
    assert caplog.text.count("The asynchronous drafter was killed") == 1
