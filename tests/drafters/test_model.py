"""A drafter's faults cost speed and not text, so only its acceptance can show them."""

import pickle
from dataclasses import replace

import pytest

from forerun import LLM, SamplingParams, StructuredOutputsParams
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.config.scope import Scope
from forerun.runtime.runner import Runner
from forerun.startup import load_worker
from forerun.text.tokenizer import Tokenizer
from tests.engines import worker_of
from tests.scripted import sequence_of
from tests.tiny import write_tiny_model


@pytest.mark.parametrize("shape", [[1] * 4, [3, 2, 2, 1]])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1.3, "top_p": 0.9, "frequency_penalty": 1}])
def test_the_target_as_its_own_drafter_is_never_wrong(tiny_target, shape, settings):
    with LLM(
        tiny_target, speculative_config={"model": str(tiny_target), "shape": shape, "quantization": "none"}
    ) as llm:
        params = SamplingParams(max_tokens=51, ignore_eos=True, seed=3, **settings)
        for _ in range(2):  # the second time from the drafter's prefix cache
            outputs = llm.generate([list(range(3, 300)), [4, 5]], params)
            assert [output.speculation.passes for output in outputs] == [11, 11]


@pytest.mark.parametrize("verification", [{}, {"verification": "rejection"}])
def test_a_node_whose_allowed_tokens_the_drafter_lacks_gets_no_guess(tmp_path, caplog, verification):
    target, small = write_tiny_model(tmp_path / "target"), write_tiny_model(tmp_path / "small", vocab_size=300)
    only_late_tokens = StructuredOutputsParams(grammar="start: <[300-319]>{12}")
    params = [SamplingParams(structured_outputs=only_late_tokens), SamplingParams(max_tokens=12, ignore_eos=True)]
    with LLM(target, speculative_config={"model": str(small), "shape": [2, 1], **verification}) as llm:
        constrained, free = llm.generate(["a", "b"], params)
    assert constrained.outputs[0].finish_reason == "stop"
    assert constrained.speculation.backoffs == {"the drafter had no guess": 11}
    assert not free.speculation.backoffs
    assert "drafter failed" not in caplog.text


@pytest.fixture
def drafter(tiny_target):
    config = EngineConfig(model=str(tiny_target), speculative_model=str(tiny_target))
    return load_worker(config, Checkpoint.open(tiny_target), Tokenizer(tiny_target)).policy.drafters[-1]


def test_after_a_hit_it_goes_on_from_the_subtree_without_reading_it_again(drafter, monkeypatch):
    def tokens(grown):
        return grown.tokens.tolist()

    prompt, rows, run = list(range(3, 17)), [], Runner.run
    sequence = sequence_of(prompt, temperature=0)
    drafter.backlog(sequence, 1000)
    drafter.grow({sequence: [(), (20,), (30,), (30, 31), (20, 21), (30, 31, 32), (30, 40), (30, 31, 32, 33)]})
    monkeypatch.setattr(Runner, "run", lambda self, parts, *rest: rows.append(parts[0].rows) or run(self, parts, *rest))
    for written, tip in [((30, 31), (32, 33, 34)), ((32,), (33, 34, 35)), ((33,), ()), ((34, 9), ())]:
        for token in written:
            sequence.append(token)
        assert drafter.backlog(sequence, 1000) == 0
        fresh = sequence_of(sequence.tokens, temperature=0)
        drafter.reset_prefix_cache()
        assert drafter.backlog(fresh, 1000) > 0
        assert tokens(drafter.grow({sequence: [tip]})) == tokens(drafter.grow({fresh: [tip]}))
        assert rows[-2] == 1
        drafter.release(fresh)


def test_it_reads_the_end_of_a_long_text_until_it_can_afford_more(drafter):
    sequence = sequence_of(list(range(3, 303)))
    assert drafter.backlog(sequence, 60) == 95
    assert drafter.grow({sequence: [()]}).rows()[0]
    assert drafter.backlog(sequence, 120) == 0
    assert drafter.backlog(sequence, 1000) == 299


def test_it_remembers_a_prefix_until_the_cache_is_reset(drafter):
    first, second, third = (sequence_of([*range(3, 67), end]) for end in (100, 101, 102))
    drafter.backlog(first, 1000)
    drafter.grow({first: [()]})
    first.append(7)
    drafter.release(first)
    assert drafter.backlog(second, 1000) == 0
    drafter.reset_prefix_cache()
    assert drafter.backlog(third, 1000) == 64


def test_a_draft_model_finds_a_cached_prefix_only_within_its_scope(tiny_target, tiny_drafter):
    """Each admission is pickled, as for the asynchronous drafter's process."""
    with LLM(tiny_target, speculative_config={"model": str(tiny_drafter), "shape": [1]}) as llm:
        drafter = worker_of(llm).policy.drafters[0]

        def unread(salt):
            sequence = sequence_of(range(20, 120))
            sequence.admission = pickle.loads(pickle.dumps(replace(sequence.admission, scope=Scope().within(salt))))
            return drafter.backlog(sequence, 1000)

        llm.generate({"prompt_token_ids": list(range(20, 120)), "cache_salt": "a"})
        assert [unread(salt) for salt in ("a", "b", None)] == [3, 99, 99]
