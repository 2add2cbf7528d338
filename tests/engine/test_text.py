"""What a sample's text, tokens and counts are, however passes group its tokens. Each letter here is one token."""

from queue import SimpleQueue

import pytest

from forerun import LLM, SamplingParams
from forerun.step import SequenceResult, StepResult
from tests.tiny import EOS, write_tiny_model

DEPTHS = [0, 1, 2, 3, 5, 20]


def answer(llm, **params):
    return llm.generate("Q", SamplingParams(**{"max_tokens": 50, **params}))[0]


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize(
    ("params", "text", "tokens", "finish", "stop_reason"),
    [
        ({}, "ABCDEABCDF", 11, "stop", None),
        ({"stop": "A"}, "", 1, "stop", "A"),
        ({"stop": "CDE"}, "AB", 5, "stop", "CDE"),
        ({"stop": "CDF"}, "ABCDEAB", 10, "stop", "CDF"),
        ({"stop": ["E", "CD"]}, "AB", 4, "stop", "CD"),
        ({"stop": "CD", "include_stop_str_in_output": True}, "ABCD", 4, "stop", "CD"),
        ({"stop": "DFG"}, "ABCDEABCDF", 11, "stop", None),
        ({"stop": "CDE", "max_tokens": 4}, "ABCD", 4, "length", None),
        ({"stop": "CDE", "max_tokens": 5}, "AB", 5, "stop", "CDE"),
        ({"stop": "BC", "min_tokens": 2}, "A", 3, "stop", "BC"),
        ({"stop": "BC", "min_tokens": 3}, "ABCDEA", 8, "stop", "BC"),
        ({"stop": "Q"}, "ABCDEABCDF", 11, "stop", None),
        ({"max_tokens": 1}, "A", 1, "length", None),
        ({"max_tokens": 11}, "ABCDEABCDF", 11, "stop", None),
        ({"ignore_eos": True, "max_tokens": 12}, "ABCDEABCDFA", 12, "length", None),
        (
            {"ignore_eos": True, "max_tokens": 12, "skip_special_tokens": False},
            "ABCDEABCDF<|im_end|>A",
            12,
            "length",
            None,
        ),
    ],
)
def test_a_text_ends_as_in_plain_decoding(simulate, depth, params, text, tokens, finish, stop_reason):
    llm, _ = simulate("ABCDEABCDF", depth=depth)
    [sample] = answer(llm, logprobs=0, **params).outputs
    assert (sample.text, sample.finish_reason, sample.stop_reason) == (text, finish, stop_reason)
    assert len(sample.token_ids) == len(sample.logprobs) == tokens
    assert sample.cumulative_logprob == pytest.approx(-0.1 * sum(range(1, tokens + 1)))
    assert llm.engine.stats().pages_used == 0


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize(("include", "text"), [(False, "ABC"), (True, "ABCD")])
def test_a_stop_token_is_among_the_tokens_but_not_in_the_text(simulate, tokenizer, depth, include, text):
    llm, _ = simulate("ABCDE", depth=depth)
    [stop] = tokenizer.encode("D")
    [sample] = answer(llm, stop_token_ids=[stop], stop="CX", include_stop_str_in_output=include).outputs
    assert (sample.text, sample.token_ids, sample.stop_reason) == (text, tokenizer.encode("ABCD"), stop)


def test_any_of_a_list_of_end_tokens_ends_the_text(simulate, tokenizer, tmp_path):
    model = write_tiny_model(tmp_path, eos_token_id=[EOS, *tokenizer.encode("C")])
    [sample] = answer(simulate("ABCDE", model=model)[0]).outputs
    assert (sample.text, sample.finish_reason, sample.stop_reason) == ("AB", "stop", None)


@pytest.mark.parametrize("trace", [None, 1])
def test_trace_goes_by_its_truth(tiny_target, trace):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    with LLM(tiny_target, speculative_model="[ngram]") as llm:
        *_, last = llm.stream([5, 6, 5], params, trace=trace)
    assert (last.finish_reason, last.tree is not None) == ("length", bool(trace))


def test_nothing_after_a_stop_string_is_counted_traced_or_cached(simulate, tokenizer):
    says = "ABC" + "D" * 40
    llm, _ = simulate(says, depth=40)
    _, last = llm.stream("Q", SamplingParams(stop="C", max_tokens=50), trace=True)
    assert (last.sources, last.token_texts) == (["model", "model"], ["B", "C"])
    assert (last.speculation.drafted, last.speculation.accepted, last.speculation.passes) == (2, 2, 1)
    assert [node.accepted for node in last.tree] == [True] * 2 + [False] * 38
    assert llm.generate("Q" + says)[0].num_cached_tokens == 0


def test_guesses_are_counted_by_depth_and_drafter(simulate):
    llm, _ = simulate("A" * 30, depth=2)
    stats = answer(llm, max_tokens=8).speculation  # Passes of 1, 3, 3 and 1 tokens.
    assert (stats.passes, stats.speculative_passes, stats.drafted, stats.accepted) == (4, 3, 6, 5)
    assert (stats.drafted_by_depth, stats.accepted_by_depth) == ({1: 3, 2: 3}, {1: 3, 2: 2})
    assert (stats.drafted_by_drafter, stats.accepted_by_drafter) == ({"model": 6}, {"model": 5})
    assert answer(llm, max_tokens=8, speculate=False).speculation.backoffs == {"no room": 7}


@pytest.mark.parametrize("depth", DEPTHS)
def test_characters_that_span_tokens_and_passes_come_out_whole(simulate, depth):
    llm, _ = simulate("日本語👩‍🚀", depth=depth)
    assert "".join(update.text for update in llm.stream("Q", SamplingParams(max_tokens=50))) == "日本語👩‍🚀"
    assert answer(llm, max_tokens=5).outputs[0].text == "日"
    assert answer(llm, stop="語").outputs[0].text == "日本"


def test_logprobs_hold_the_token_and_then_the_alternatives(simulate, tokenizer):
    llm, _ = simulate("A")
    first = answer(llm, logprobs=2).outputs[0].logprobs[0]
    [token] = tokenizer.encode("A")
    assert [(key, entry.rank) for key, entry in first.items()] == [(token, 3), (100, 1), (101, 2)]
    assert first[token].decoded_token == "A"


def test_a_prompt_as_long_as_the_context_can_be_scored_in_chunks(simulate):
    llm, _ = simulate(context=40, max_num_batched_tokens=7)
    [output] = llm.generate(list(range(40)), SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert (output.outputs[0].token_ids, output.outputs[0].finish_reason) == ([], "length")
    assert output.prompt_logprobs[0] is None
    assert [output.prompt_logprobs[at][at].logprob for at in range(1, 40)] == [-0.1 * at for at in range(1, 40)]


def sample_updates(llm, prompt, **params):
    updates = list(llm.stream(prompt, SamplingParams(**params)))
    return [[update for update in updates if update.index == index] for index in range(params["n"])]


@pytest.mark.parametrize(("max_tokens", "rows"), [(0, 100), (3, 100 + 15 * 4 + 16 * 2)])
def test_a_prompt_is_scored_once_for_all_its_samples(simulate, max_tokens, rows):
    llm, executor = simulate()
    params = {"n": 16, "max_tokens": max_tokens, "seed": 1, "ignore_eos": True}
    samples = sample_updates(llm, list(range(100)), prompt_logprobs=0, **params)
    assert executor.rows == rows
    for first, *later in samples:
        assert [first.prompt_logprobs[at][at].logprob for at in range(1, 100)] == [-0.1 * at for at in range(1, 100)]
        assert all(update.prompt_logprobs is None for update in later)
    assert {updates[-1].finish_reason for updates in samples} == {"length"}
    if max_tokens:
        unscored = sample_updates(llm, list(range(100)), **params)
        assert [[each.token_ids for each in updates] for updates in samples] == [
            [each.token_ids for each in updates] for updates in unscored
        ]


def test_all_samples_fail_with_the_one_that_scores_their_prompt(simulate):
    llm, executor = simulate()
    executor.run = lambda plan: StepResult([SequenceResult(each.sequence_id, error="NaN") for each in plan.chunks])
    updates = SimpleQueue()
    llm.engine.submit(range(100), SamplingParams(n=3, prompt_logprobs=0), updates.put)
    ends = [updates.get(timeout=10) for _ in range(3)]
    assert [(each.index, each.finish_reason, each.error) for each in ends] == [(n, "error", "NaN") for n in range(3)]


def test_an_abort_reaches_the_samples_that_await_scores(simulate):
    llm, executor = simulate(max_num_batched_tokens=10)
    updates, waiting = SimpleQueue(), []
    request = llm.engine.prepare(range(100), SamplingParams(n=3, prompt_logprobs=0), updates.put)
    executor.before_step = lambda plan: (waiting.append(llm.engine.stats().waiting), request.abort())
    llm.engine.start([request])
    assert [updates.get(timeout=10).finish_reason for _ in range(3)] == ["abort"] * 3
    assert (waiting[0], llm.engine.stats().waiting) == (2, 0)


def test_a_prompt_that_is_preempted_while_scored_has_each_score_once(simulate):
    llm, executor = simulate(pages=6, max_num_batched_tokens=2)
    params = [SamplingParams(max_tokens=60), SamplingParams(max_tokens=1, prompt_logprobs=0)]
    _, scored = llm.generate([[1], list(range(64))], params)
    assert llm.engine.stats().preemptions == 1 and executor.rows > 60 + 64
    assert [next(iter(position.values())).logprob for position in scored.prompt_logprobs[1:]] == [
        -0.1 * at for at in range(1, 64)
    ]


@pytest.mark.parametrize("limit", [{"context": 32}, {"pages": 2}])
@pytest.mark.parametrize("max_tokens", [None, 10**6])
def test_a_text_that_fills_the_context_or_the_cache_ends_with_length(simulate, limit, max_tokens):
    llm, _ = simulate(depth=5, **limit)
    [sample] = answer(llm, max_tokens=max_tokens).outputs
    assert (len(sample.token_ids), sample.finish_reason) == (31, "length")
