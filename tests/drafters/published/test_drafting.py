"""Published drafters under the controller and in fixed trees: the same text, and guesses that count."""

import dataclasses
import logging
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from forerun import LLM, SamplingParams
from forerun.checkpoints.cache.folder import heads_folder
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.drafters.published.network import Network
from forerun.drafters.published.tapped import TappedDrafter
from forerun.runtime.runner import Runner
from tests.checkpoints.gguf.convert import FOLDER, TOKENS, VOCAB_SIZE
from tests.drafters.published.cases import FORCED, PROMPT, Case
from tests.heads import write_random_head
from tests.scripted import SteadyCost

SOURCES = {
    "eagle3-original": "eagle3",
    "mtp-qwen3_5_moe": "mtp",
    "dflash-sliding": "dflash",
    "dflash2-original": "dflash",
    "dspark-speculators": "dspark",
    "assistant": "assistant",
}
FEW = dict.fromkeys([FORCED, 78, 79, 80, 81, 82], 9.0)
"""With this bias even a random drafter is often right."""


@contextmanager
def engine(case, drafter_seconds=0.01, **settings):
    """On a machine where rows are nearly free, and a plain pass takes a second."""
    cost = SteadyCost({1: drafter_seconds, 32: 2 * drafter_seconds})
    with (
        mock.patch.object(Runner, "measure", lambda _: SteadyCost({1: 1.0, 32: 1.1})),
        mock.patch.object(TappedDrafter, "_measure", lambda _: cost),
        LLM(case.target, max_num_seqs=4, speculative_config={"model": str(case.drafter), **settings}) as llm,
    ):
        yield llm


def sources(llm, params):
    llm.reset_prefix_cache()  # or lookup would guess from its earlier answers
    return [source for update in llm.stream(PROMPT, params) for source in update.sources]


@pytest.mark.parametrize("name", SOURCES)
def test_text_is_that_of_plain_decoding_and_the_drafter_foresees_some_of_it(cases, name, caplog):
    prompts = [PROMPT, PROMPT[:3], PROMPT[:1], PROMPT[:33]]
    params = [SamplingParams(temperature=seed % 2, seed=seed, max_tokens=12, logit_bias=FEW) for seed in range(4)]
    with LLM(cases(name).target, speculative_model=None, max_num_seqs=4) as llm:
        expected = [output.outputs[0].token_ids for output in llm.generate(prompts, params)]
    with engine(cases(name), max_children=2) as llm:
        assert [output.outputs[0].token_ids for output in llm.generate(prompts, params)] == expected
        sampled = (SamplingParams(temperature=1, seed=seed, max_tokens=12, logit_bias=FEW) for seed in range(1, 5))
        assert any(SOURCES[name] in sources(llm, each) for each in sampled)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("name", ["eagle3-original", "dflash2-original", "dspark-speculators", "assistant"])
def test_drafter_times_itself_and_fills_a_fixed_tree_in_a_cache_with_few_spare_slots(cases, name):
    settings = {"model": str(cases(name).drafter), "shape": [3, 3, 2]}
    params = SamplingParams(temperature=0, max_tokens=24, logit_bias=FEW)
    with LLM(cases(name).target, num_gpu_blocks_override=4, speculative_config=settings) as llm:
        (ours,) = llm.generate([PROMPT], params)
        (plain,) = llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=24, logit_bias=FEW, speculate=False))
    assert ours.outputs[0].token_ids == plain.outputs[0].token_ids
    assert ours.speculation.passes < plain.speculation.passes


def test_auto_drafts_with_the_module_in_a_gguf_file(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(VOCAB_SIZE)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    params = SamplingParams(temperature=1, seed=0, max_tokens=12, logit_bias=dict.fromkeys([5, 6, 7], 30.0))
    settings = {"tokenizer": str(tmp_path), "max_num_seqs": 2, "speculative_config": {"shape": [2, 2]}}
    with LLM(str(FOLDER / "qwen3_5.gguf"), **settings) as llm:
        updates = list(llm.stream(TOKENS, params))
        (plain,) = llm.generate([TOKENS], dataclasses.replace(params, speculate=False))
    assert [token for update in updates for token in update.token_ids] == plain.outputs[0].token_ids
    assert "mtp" in [source for update in updates for source in update.sources]


@pytest.mark.parametrize("verification", ["match", "rejection"])
def test_one_pass_gives_a_block_that_pays_where_one_level_would_not(cases, verification):
    params = SamplingParams(temperature=0.5, seed=0, max_tokens=31, logit_bias={FORCED: 100})
    with (
        engine(cases("dspark-deepspec"), drafter_seconds=0.8, lookup=False, verification=verification) as llm,
        mock.patch.object(Network, "run_layers", autospec=True, side_effect=Network.run_layers) as passes,
    ):
        steps = [len(update.token_ids) for update in llm.stream(PROMPT, params, trace=True) if update.token_ids]
    assert max(steps) == 6  # the block's five guesses, and the target's own token
    assert passes.call_count == len(steps) - 1 - (steps[-1] == 1) < 10


def test_drafter_that_is_hardly_ever_right_gets_one_warning(cases, caplog):
    with engine(cases("eagle3-speculators"), shape=[1]) as llm:
        llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=80, ignore_eos=True))
    (warning,) = (record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
    assert "may belong to another model" in warning


def test_drafter_that_is_often_right_gets_none(cases, caplog):
    with engine(cases("eagle3-norm-each"), shape=[1]) as llm:
        llm.generate([PROMPT], SamplingParams(temperature=1, seed=0, max_tokens=110, logit_bias=FEW))
    assert "another model" not in caplog.text


def test_request_goes_on_plainly_when_the_drafter_gives_nan(tmp_path, caplog):
    case = Case(tmp_path, "eagle3-original")
    tensors = load_file(case.drafter / "model.safetensors")
    save_file(tensors | {"norm.weight": torch.full((32,), torch.nan)}, case.drafter / "model.safetensors")
    with engine(case, shape=[2, 1], quantization="none") as llm:
        assert sources(llm, SamplingParams(temperature=0, max_tokens=6, logit_bias=FEW)) == [None] * 6
    assert caplog.text.count("gave NaN") == 1


def test_drafter_rests_once_the_text_is_as_long_as_its_limit(cases):
    with engine(cases("eagle3-norm-each"), shape=[1], max_model_len=len(PROMPT) + 5) as llm:
        found = sources(llm, SamplingParams(temperature=0, max_tokens=12, logit_bias={FORCED: 100}))
    assert found == [None, "eagle3", None, "eagle3"] + [None] * 8


def test_auto_lets_a_trained_head_guess_beside_the_models_own_module(cases, tmp_path, monkeypatch, caplog):
    target, params = cases("mtp-qwen3_5").target, SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path))
    write_random_head(heads_folder() / fingerprint(Checkpoint.open(target)), target)
    monkeypatch.setattr(Runner, "measure", lambda _: SteadyCost({1: 100.0, 32: 101.0}))
    with LLM(target, max_num_seqs=2) as llm:
        guessed, plain = llm.generate([[5, 6, 7]] * 2, [params, dataclasses.replace(params, speculate=False)])
    assert guessed.outputs == plain.outputs
    assert {"mtp", "head"} <= guessed.speculation.drafted_by_drafter.keys() and "failed" not in caplog.text
