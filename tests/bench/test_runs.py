import pytest

from forerun import LLM, InputError, SamplingParams
from forerun.bench import EngineMode, measure
from forerun.files import Row

ROWS = [Row(number, number, "task", {"prompt": f"{'A long shared opening. ' * 3}{number}"}) for number in (1, 2, 3)]
PARAMS = SamplingParams(max_tokens=4, ignore_eos=True)


@pytest.fixture(scope="module")
def modes(tiny_target):
    with LLM(tiny_target, max_model_len=160) as llm:
        yield {name: EngineMode(llm) for name in "ab"}


def test_modes_take_turns_to_go_first_and_none_finds_a_warm_cache(modes):
    runs = measure(modes, ROWS[:2], PARAMS, repeats=2)
    assert "".join(run.mode for run in runs) == "ab" + "ba" + "ba" + "ab"
    assert {reply.cached_tokens for run in runs for reply in run.replies} == {0}


def test_a_sampled_row_has_one_text_in_every_mode_and_repeat(modes):
    runs = measure(modes, ROWS[:1], PARAMS, repeats=2)
    assert len({tuple(run.replies[0].token_ids) for run in runs}) == 1


def test_every_batch_is_full(modes):
    runs = measure(modes, ROWS, PARAMS, batch_size=2)
    assert [[row.id for row in run.rows] for run in runs if run.mode == "a"] == [[1, 2], [3, 1]]


def test_a_prompt_past_the_context_is_refused_before_any_run(modes):
    runs = []
    with pytest.raises(InputError, match=r"line 9.*holds 160"):
        measure(modes, [*ROWS, Row(9, 9, "task", {"prompt": "x" * 200})], PARAMS, on_run=runs.append)
    assert runs == []
