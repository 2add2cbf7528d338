"""Only answers that come to their own end teach the controller how long answers are."""

import dataclasses
from queue import SimpleQueue

import pytest

from forerun import LLM, SamplingParams
from tests.engines import worker_of
from tests.scripted import sequence_of

LONG = SamplingParams(temperature=0, max_tokens=48, ignore_eos=True)


@pytest.fixture
def lengths(tiny_target):
    """Runs requests, and returns the length that is expected of a new answer before and after."""

    def run(requests, **arguments):
        with LLM(tiny_target, speculative_model="[ngram]", **arguments) as llm:
            llm.generate([[5, 6]], LONG)
            known = worker_of(llm).policy._lengths
            before = known.expected(sequence_of([5, 6]))
            requests(llm)
            llm.generate([[5, 6]], LONG)  # by whose end the worker has heard how the others ended
        return before, known.expected(sequence_of([5, 6]))

    return run


def test_an_aborted_request_does_not_change_the_expected_length(lengths):
    def abort(llm):
        updates = SimpleQueue()
        params = dataclasses.replace(LONG, stop="never written")
        request = llm.engine.prepare([5, 6], params, lambda update: (request.abort(), updates.put(update)))
        llm.engine.start([request])
        assert [updates.get(timeout=60).finish_reason for _ in range(2)] == [None, "abort"]

    before, after = lengths(abort)
    assert after == before


def test_a_preempted_request_does_not_change_the_expected_length(lengths):
    def crowd(llm):
        llm.generate([[5, token] for token in range(6, 10)], LONG)
        assert llm.engine.stats().preemptions > 0

    before, after = lengths(crowd, num_gpu_blocks_override=9, max_model_len=64)
    assert after == before


@pytest.mark.parametrize("by", ["token", "string"])
def test_short_answers_that_stop_by_themselves_lower_the_expected_length(lengths, by):
    def answer(llm):
        [token] = llm.engine.tokenizer.encode("d", add_special_tokens=False)
        ends = {"stop_token_ids": [token]} if by == "token" else {"stop": "d"}
        params = dataclasses.replace(LONG, logit_bias={token: 100}, min_tokens=3, **ends)
        outputs = llm.generate([[5, 6]] * 3, params)
        assert {output.outputs[0].finish_reason for output in outputs} == {"stop"}

    before, after = lengths(answer)
    assert after < before
