"""Drafting with a head: what it is given, what it changes, and how it is found or refused."""

import dataclasses
import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM, SamplingParams
from forerun.checkpoints.cache.folder import heads_folder
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.drafters.head.drafter import HeadDrafter
from forerun.drafters.head.folder import VOCABULARY, Head, read_head
from forerun.drafters.head.model import HeadModel, head_spec
from forerun.drafters.head.network import unit_scale
from forerun.errors import InputError, ModelError
from forerun.ops import create_ops
from forerun.runtime.batch import Segment
from forerun.runtime.loader import load_model
from forerun.startup import budget
from forerun.training.frozen_target import FrozenTarget
from tests.checkpoints.test_source import REPO, unplugged
from tests.checkpoints.test_source import hub as hub
from tests.families.conftest import cases as cases
from tests.heads import load_runner, padded, train_head, write_exact_model, write_random_head
from tests.scripted import guessing_pays
from tests.tiny import write_tiny_model

TREES = {"shape": [3, 2], "lookup": False}
OPENING = list(range(40, 80))
PROMPTS = [OPENING + [5, 9, 200], OPENING + [7], [31, 77, 5, 9], [8]]  # noqa: RUF005


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "forerun")
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def head(tiny_target, tmp_path_factory):
    return train_head(tiny_target, tmp_path_factory.mktemp("head"))


@pytest.fixture
def cached(tiny_target):
    return write_random_head(heads_folder() / fingerprint(Checkpoint.open(tiny_target)), tiny_target)


def texts(outputs):
    return [output.outputs[0].token_ids for output in outputs]


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_head_saves_passes_and_changes_no_token(tiny_target, head, temperature):
    params = SamplingParams(temperature=temperature, seed=1, max_tokens=60, ignore_eos=True, presence_penalty=0.3)
    plain = LLM(tiny_target, speculative_model=None).generate(PROMPTS, params)
    drafted = LLM(tiny_target, speculative_model=head, speculative_config=TREES).generate(PROMPTS, params)
    assert texts(drafted) == texts(plain)
    assert sum(output.speculation.passes for output in drafted) < 0.8 * 4 * 60
    assert texts(LLM(tiny_target, speculative_model=head).generate(PROMPTS, params)) == texts(plain)


def test_it_gets_the_states_of_the_last_token_read_after_any_path_cache_hit_or_preemption(
    tiny_target, head, monkeypatch
):
    given, grow = {}, HeadDrafter.grow

    def recording(self, tips):
        given.update({tuple(sequence.tokens): self._hidden[sequence] for sequence in tips})
        return grow(self, tips)

    monkeypatch.setattr(HeadDrafter, "grow", recording)
    llm = LLM(tiny_target, speculative_model=head, speculative_config=TREES, num_gpu_blocks_override=12)
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
    llm.generate(PROMPTS[0], params)
    outputs = llm.generate(PROMPTS, [params, params, SamplingParams(max_tokens=60, seed=1, prompt_logprobs=0), params])
    assert outputs[1].num_cached_tokens and llm.engine.stats().preemptions
    assert sum(output.speculation.accepted for output in outputs) > 20
    runner = load_runner(tiny_target)
    for tokens, hidden in given.items():
        _, (expected,) = runner.run([Segment(range(32), 0, tokens[:-1])], [], (1, 2), [len(tokens) - 2])
        torch.testing.assert_close(hidden, expected, atol=1e-3, rtol=1e-3)


def test_its_guesses_are_accepted_under_the_rejection_rule(tiny_target, head, caplog):
    llm = LLM(tiny_target, speculative_model=head, speculative_config=TREES | {"verification": "rejection"})
    outputs = llm.generate(PROMPTS, SamplingParams(temperature=0.8, seed=1, max_tokens=30, ignore_eos=True))
    assert sum(output.speculation.accepted for output in outputs) > 10 and "failed" not in caplog.text


def test_it_rests_past_speculative_max_model_len(tiny_target, head):
    llm = LLM(tiny_target, speculative_model=head, speculative_config=TREES, speculative_max_model_len=30)
    long, short = llm.generate([OPENING, [8]], SamplingParams(temperature=0, max_tokens=20, ignore_eos=True))
    assert long.speculation.drafted == 0 < short.speculation.drafted


@pytest.mark.ranks
def test_it_works_beside_a_target_that_is_split_among_ranks(tiny_target, head):
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    with LLM(tiny_target, speculative_model=head, speculative_config=TREES, tensor_parallel_size=2) as llm:
        drafted = llm.generate(PROMPTS, params)
        plain = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, speculate=False))
    assert texts(drafted) == texts(plain)
    assert sum(output.speculation.accepted for output in drafted) > 10


def test_self_without_a_head_uses_lookup_and_says_how_to_get_one(tiny_target, caplog):
    drafters = LLM(tiny_target, speculative_model="[self]").engine.info.drafters
    assert "lookup" in drafters and "head" not in drafters
    assert f"`forerun train {tiny_target}`" in caplog.text and "GB and a second cache" in caplog.text


@pytest.mark.parametrize("choice", ["[self]", "auto"])
def test_the_cached_head_is_found_for_its_own_target_only(tiny_target, tiny_drafter, cached, choice):
    assert {"lookup", "head"} <= set(LLM(tiny_target, speculative_model=choice).engine.info.drafters)
    assert "head" not in LLM(tiny_drafter, speculative_model=choice).engine.info.drafters


def test_auto_prefers_a_sibling_that_fits_to_the_head(tiny_target, cached, tmp_path, monkeypatch):
    sibling = write_tiny_model(tmp_path / "sibling", intermediate_size=8192)
    monkeypatch.setattr("forerun.drafters.model_spec.sibling_of", lambda spec: str(sibling))
    assert LLM(tiny_target).engine.info.drafters[-1] == "model"
    monkeypatch.setattr("forerun.ops.platform.memory_limit", lambda: (1 << 40, budget._WORKSPACE + 1_000_000))
    assert LLM(tiny_target).engine.info.drafters[-1] == "head"


def test_auto_lets_the_head_and_the_sibling_guess_together(tiny_target, tiny_drafter, head, monkeypatch):
    shutil.copytree(head, heads_folder() / fingerprint(Checkpoint.open(tiny_target)))
    monkeypatch.setattr("forerun.drafters.model_spec.sibling_of", lambda spec: str(tiny_drafter))
    params = SamplingParams(temperature=0.8, seed=1, max_tokens=40, ignore_eos=True)
    with guessing_pays():
        llm = LLM(tiny_target)
    outputs = llm.generate(PROMPTS, params)
    assert texts(outputs) == texts(llm.generate(PROMPTS, dataclasses.replace(params, speculate=False)))
    for name in ("head", "model"):
        assert sum(output.speculation.accepted_by_drafter.get(name, 0) for output in outputs) > 0
    alone = LLM(tiny_target, speculative_config={"verification": "rejection"}).engine.info
    assert "head" not in alone.drafters and alone.draft_weight_bytes < llm.engine.info.draft_weight_bytes


def test_auto_keeps_the_sibling_beside_a_damaged_head(tiny_target, tiny_drafter, cached, monkeypatch, caplog):
    monkeypatch.setattr("forerun.drafters.model_spec.sibling_of", lambda spec: str(tiny_drafter))
    (cached / "model.safetensors").write_bytes(b"")
    assert LLM(tiny_target).engine.info.drafters[-2:] == ("lookup", "model")
    assert "damaged" in caplog.text


def test_auto_goes_on_without_a_damaged_head_that_self_refuses(tiny_target, cached, caplog):
    (cached / "model.safetensors").write_bytes(b"")
    assert "head" not in LLM(tiny_target).engine.info.drafters
    assert "damaged" in caplog.text
    with pytest.raises(ModelError, match="damaged"):
        LLM(tiny_target, speculative_model="[self]")


def test_a_head_is_refused_for_a_fine_tune_but_not_for_a_moved_copy(tiny_target, tiny_drafter, cached, tmp_path):
    with pytest.raises(ModelError, match="was trained for"):
        LLM(tiny_drafter, speculative_model=cached)
    moved = shutil.copytree(tiny_target, tmp_path / "moved")
    save_file(load_file(moved / "model.safetensors"), moved / "model.safetensors", {"saved": "again"})
    assert "head" in LLM(moved, speculative_model=cached).engine.info.drafters


def test_a_head_on_the_hub_is_fetched_for_its_own_target_only_and_then_works_offline(
    tiny_target, tiny_drafter, cached, hub
):
    hub.files = {path.name: path.read_bytes() for path in cached.iterdir()} | {"training/fit.safetensors": b"private"}
    shutil.rmtree(cached)
    with pytest.raises(ModelError, match=f"The head {REPO} was trained for"):
        LLM(tiny_drafter, speculative_model=REPO)
    assert hub.downloads == {"config.json"}
    assert "head" in LLM(tiny_target, speculative_model=REPO).engine.info.drafters
    assert hub.downloads == {"config.json", "model.safetensors"}
    hub.fault = unplugged
    assert "head" in LLM(tiny_target, speculative_model=REPO).engine.info.drafters


def test_the_targets_own_int4_copy_drafts_with_no_training(tiny_target):
    llm = LLM(
        tiny_target, speculative_model=tiny_target, speculative_model_quantization="int4", speculative_config=TREES
    )
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    drafted = llm.generate(PROMPTS, params)
    assert texts(drafted) == texts(LLM(tiny_target, speculative_model=None).generate(PROMPTS, params))
    assert sum(output.speculation.accepted for output in drafted) > 20
    assert llm.engine.info.draft_weight_bytes < llm.engine.info.weight_bytes / 4


def test_a_head_cannot_be_split_among_ranks(tiny_target):
    with pytest.raises(InputError, match="has no draft model"):
        LLM(tiny_target, speculative_model="[self]", tensor_parallel_size=2, speculative_draft_tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "version 3 of the format"),
        ({"width": 16}, "tensors are not those"),
        ({"taps": [1, 7]}, "taps in"),
        ({"blocks": "1"}, "blocks in"),
        (lambda data: data[:-100], "truncated"),
        (lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:], "checksum"),
    ],
)
def test_a_damaged_head_is_refused_with_the_cause(tiny_target, cached, change, cause):
    config, weights = cached / "config.json", cached / "model.safetensors"
    if callable(change):
        weights.write_bytes(change(weights.read_bytes()))
    else:
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ModelError, match=cause):
        LLM(tiny_target, speculative_model=cached)


@pytest.mark.parametrize("family", ["gpt2", "granitemoe", "gemma4"])
def test_the_feature_that_training_aims_at_gives_the_targets_logits_with_any_scale_or_cap(cases, family):
    case, text = cases(family), [4, 5, 9, 200, 4]
    runner = load_runner(case.folder)
    spec, vocabulary = head_spec(runner.model.spec), [token for token in range(333) if token != 5]  # 5 is an echo
    spec = dataclasses.replace(spec, vocabulary=len(vocabulary))
    hidden = runner.run([Segment([0], 0, text)], [], spec.taps, [4]).hidden
    tensors = {name: torch.zeros(shape) for name, shape in (spec.matrices | spec.vectors).items()}
    tensors["feature.mean"] = FrozenTarget(runner.model).feature(unit_scale(hidden[:, -1]))[0]
    head = HeadModel(Head(spec, tensors | {VOCABULARY: torch.tensor(vocabulary)}), runner.model, "float32")
    logits = head.logits(hidden, np.array([0]), padded([text]))
    torch.testing.assert_close(logits[0], case.logits(tuple(text))[-1], atol=0.01, rtol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_head_still_loads_and_gives_the_logits_that_it_gave(tmp_path, version):
    """If this fails, the format or the fingerprint has changed under users' heads: raise the version."""
    assert_gives_the_pinned_logits(tmp_path, version, create_ops(device="cpu"))


@pytest.mark.triton
def test_a_saved_head_gives_those_logits_on_the_cuda_back_end(tmp_path, triton_ops):
    assert_gives_the_pinned_logits(tmp_path, 2, triton_ops)


def assert_gives_the_pinned_logits(tmp_path, version, ops):
    target = load_model(Checkpoint.open(write_exact_model(tmp_path / "target")), ops, "float32")
    pinned = Path(__file__).with_name(f"head_v{version}")
    head = read_head(Checkpoint.open(pinned), Checkpoint.open(tmp_path / "target"), target.spec)
    hidden = torch.arange(64.0, device=ops.device).view(2, 2, 16) % 7 - 3
    texts, exits = padded([[4, 5, 9, 4], [6, 8]]), hidden[:, 0].flip(1) if version == 2 else None
    logits = HeadModel(head, target, "float32").logits(hidden, np.array([0, 2]), texts, exits)
    expected = json.loads((pinned / "logits.json").read_text())
    found = [{str(token): float(row[token]) for token in row.isfinite().nonzero()[:, 0].tolist()} for row in logits]
    assert found == [pytest.approx(row, abs=1e-3) for row in expected]
