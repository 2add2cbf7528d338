"""Draft logits at three depths against those of each drafter's authors, however the engine came to the text."""

import dataclasses
from unittest import mock

import pytest
import torch

from forerun import SamplingParams
from forerun.drafters.published.base import Published
from forerun.drafters.published.stepwise import StepwiseDrafter
from forerun.drafters.published.text import QUEUED_ROWS, TappedText
from tests.drafters.published.cases import FORCED, PROMPT, TEXT, Case, names
from tests.drafters.published.probe import PARAMS, draft_logits, probed
from tests.drafters.published.test_loading import edit
from tests.graphs import Replays, give_graphs

EACH_KIND = ["eagle3-original", "mtp-qwen3_5", "dflash-sliding", "dflash2-original", "dspark-speculators", "assistant"]


def assert_recorded(logits, case, tolerance=5e-4):
    torch.testing.assert_close(logits[: len(case.logits)], case.logits, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", names())
def test_logits_match_the_authors_after_trees_with_accepted_and_rejected_guesses(cases, name):
    assert_recorded(draft_logits(cases(name), busy=True), cases(name))


@pytest.mark.parametrize(
    ("name", "model_type"), [("eagle3-original", "phi3"), ("eagle3-nvidia", "qwen3"), ("eagle3-deepspec", "qwen3")]
)
def test_eagle3_has_the_layers_of_its_tensors_whatever_its_model_type(tmp_path, name, model_type):
    case = Case(tmp_path, name)
    fields = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": model_type}
    edit(case.drafter, fields | ({"eagle_aux_hidden_state_layer_ids": [1, 2, 4, 5, 7]} if "deepspec" in name else {}))
    assert_recorded(draft_logits(case), case)


def test_blocks_of_one_pass_are_convolved_apart(cases):
    with probed(cases("dflash2-speculators")) as (llm, found):
        llm.generate([PROMPT] * 3, PARAMS)
    assert len(found) == 3
    for logits in found:
        assert_recorded(logits, cases("dflash2-speculators"))


@pytest.mark.parametrize("name", [*EACH_KIND, "dflash-speculators"])
def test_logits_match_on_the_reference_back_end(cases, name):
    assert_recorded(draft_logits(cases(name), busy=True, backend="reference"), cases(name))


@pytest.mark.parametrize("name", EACH_KIND)
def test_a_drafters_own_passes_go_through_graphs_and_its_logits_still_match(cases, name, monkeypatch):
    replays = Replays()
    give_graphs(monkeypatch.setattr, replays)
    with probed(cases(name), busy=True) as (llm, found):
        targets = replays.graphs  # captured at start-up
        llm.generate([PROMPT], PARAMS)
    assert_recorded(*found, cases(name))
    assert max(replays.replayed) >= targets


@pytest.mark.triton
@pytest.mark.parametrize("name", ["eagle3-norm-each", "dflash-speculators", "dflash2-speculators", "assistant"])
def test_logits_match_on_the_cuda_back_end(cases, name, triton_ops):
    with (
        mock.patch("forerun.startup.loading.create_ops", return_value=triton_ops),
        probed(cases(name)) as (llm, found),
    ):
        llm.generate([TEXT[:-1]], dataclasses.replace(PARAMS, max_tokens=3))
    assert_recorded(*found, cases(name), 2e-3)


@pytest.mark.parametrize("name", [*EACH_KIND, "eagle3-norm-each"])
def test_logits_match_after_chunked_prefill_and_idle_steps_with_a_bounded_queue(cases, name):
    add, waiting = TappedText.add, []

    def counted(text, sequence, *rest):
        add(text, sequence, *rest)
        waiting.append(text.waiting(sequence))

    with mock.patch.object(TappedText, "add", counted):
        assert_recorded(draft_logits(cases(name), max_num_batched_tokens=7), cases(name))
    assert max(waiting) <= QUEUED_ROWS < len(TEXT) - len(PROMPT)


@pytest.mark.parametrize("name", EACH_KIND)
def test_logits_match_after_a_hit_on_pages_of_a_request_that_went_on_otherwise_and_never_drafted(cases, name):
    with probed(cases(name), max_num_batched_tokens=11) as (llm, found):
        llm.generate([[*PROMPT[:32], FORCED]], SamplingParams(max_tokens=1, speculate=False))
        (output,) = llm.generate([PROMPT], PARAMS)
    assert output.num_cached_tokens == 32
    assert_recorded(*found, cases(name))


@pytest.mark.parametrize("name", ["eagle3-original", "dspark-speculators"])
def test_samples_that_share_a_prompt_while_it_is_read_all_match(cases, name):
    with probed(cases(name), max_num_batched_tokens=11) as (llm, found):
        llm.generate([PROMPT], dataclasses.replace(PARAMS, n=3, temperature=0.1))
    assert len(found) == 3
    for logits in found:
        assert_recorded(logits, cases(name))


@pytest.mark.parametrize(
    ("name", "caching"), [*((name, True) for name in EACH_KIND), ("eagle3-original", False), ("dflash-sliding", False)]
)
def test_logits_match_after_preemption(cases, name, caching):
    other = dataclasses.replace(PARAMS, max_tokens=40)
    with probed(cases(name), num_gpu_blocks_override=7, enable_prefix_caching=caching) as (llm, found):
        llm.generate([PROMPT[:0:-1], PROMPT], [other, PARAMS])
        assert llm.engine.stats().preemptions
    assert_recorded(*found, cases(name))


@pytest.mark.parametrize("name", EACH_KIND)
def test_quantized_drafter_beside_a_quantized_target_stays_close(cases, name):
    logits = draft_logits(
        cases(name), quantization="int8", kv_cache_dtype="int8", speculative_model_quantization="int8"
    )
    scored = cases(name).logits.isfinite() & logits.isfinite()
    assert scored.sum() > 0.6 * cases(name).logits.isfinite().sum()
    assert 1e-3 < (logits - cases(name).logits)[scored].abs().mean() < 0.2 * cases(name).logits[scored].std()


@pytest.mark.parametrize("name", ["mtp-qwen3_5", "assistant"])
@pytest.mark.ranks
def test_logits_match_beside_a_target_that_is_split_among_ranks(cases, name):
    """The module borrows both of the target's tables, and the assistant its cache."""
    assert_recorded(draft_logits(cases(name), busy=True, tensor_parallel_size=2), cases(name))


def _taps_off_by(offset):
    read = Published.read_taps
    return mock.patch.object(Published, "read_taps", lambda *a, **k: tuple(tap + offset for tap in read(*a, **k)))


def _d2t_as_ids():
    def read(kind, tensors, size):
        kind.vocabulary = tensors.integers("d2t", size)

    return mock.patch.object(Published, "read_vocabulary", read)


MISTAKES = {
    "layers one too late": ("eagle3-original", lambda: _taps_off_by(1)),
    "outputs of layers taken for inputs": ("dflash-original", lambda: _taps_off_by(-1)),
    "d2t read as ids": ("eagle3-speculators", _d2t_as_ids),
    "tokens not shifted": ("eagle3-speculators", lambda: mock.patch.object(StepwiseDrafter, "shifted", False)),
    "module's tokens not shifted": ("mtp-qwen3_5", lambda: mock.patch.object(StepwiseDrafter, "shifted", False)),
    "block one row early": (
        "dflash-original",
        lambda: mock.patch("forerun.drafters.published.dflash.DFlash.predicts_next", True),
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_convention_would_fail_these_tests(cases, mistake):
    name, mistaken = MISTAKES[mistake]
    with mistaken():
        logits = draft_logits(cases(name))
    with pytest.raises(AssertionError, match="not close"):
        assert_recorded(logits, cases(name), 0.1)
