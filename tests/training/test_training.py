import errno
import itertools
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from forerun import LLM, SamplingParams
from forerun.chat.template import ChatTemplate
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.config import EngineConfig
from forerun.drafters.head.folder import Head, read_head
from forerun.drafters.head.model import HeadModel, head_spec
from forerun.errors import ForerunError, InputError
from forerun.files.samples import Sample
from forerun.ops.platform import HostPlatform
from forerun.runtime.batch import Segment
from forerun.text.tokenizer import Tokenizer
from forerun.training import fit, split
from forerun.training.dataset import Dataset
from forerun.training.folders import dataset_folder
from forerun.training.frozen_target import FrozenTarget
from forerun.training.offline import train
from forerun.training.settings import TrainingSettings
from forerun.training.token_table import TokenTable
from tests.families.conftest import cases as cases
from tests.heads import load_runner, train_head, write_exact_model
from tests.tiny import write_tiny_model

pytestmark = pytest.mark.slow

PINNED = Path(__file__).with_name("run_v1")
KILLED_RUN = """
import os, signal, sys
from pathlib import Path
from forerun.config import EngineConfig
from forerun.training import fit, offline, settings

def die_half_way(doing, share):
    if doing.startswith(sys.argv[3]) and share > 0.6:
        os.kill(os.getpid(), signal.SIGKILL)

fit._SAVE_SECONDS = 0
plan = settings.TrainingSettings(output=Path(sys.argv[2]), tokens=12_000, epochs=1, teacher_quantization="none")
offline.train(EngineConfig(model=sys.argv[1]), plan, die_half_way)
"""


@pytest.fixture(autouse=True)
def notices(caplog):
    caplog.set_level(logging.INFO, "forerun")


def dataset_in(folder, target):
    return Dataset(dataset_folder(folder), fingerprint(Checkpoint.open(target)), (1, 2))


def examples_in(folder, target):
    dataset = dataset_in(folder, target)
    return [example for shard in dataset.shards for example in dataset.examples(shard)]


def assert_is_the_targets(example, runner):
    rows = range(len(example.tokens))[-len(example.hidden) :]
    logits, hidden = runner.run([Segment(range(32), 0, example.tokens)], rows, (1, 2), rows)
    torch.testing.assert_close(example.logprobs.float(), logits.log_softmax(1).topk(32).values, atol=0.02, rtol=0)
    assert torch.cosine_similarity(example.hidden.float(), hidden, dim=2).min() > 0.999


def notes_of(folder):
    return json.loads((folder / "config.json").read_text())["training"]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_held_out_acceptance_rises_and_the_saved_head_drafts_as_it_was_scored(family, tmp_path, caplog):
    target = write_tiny_model(tmp_path / "target", family)
    folder = train_head(target, tmp_path / "head")
    first_guesses = [float(share) for share in re.findall(r"first guess is right for ([\d.]+)%", caplog.text)]
    assert first_guesses[-1] > first_guesses[0] + 10

    model = load_runner(target).model
    head = HeadModel(read_head(Checkpoint.open(folder), Checkpoint.open(target), model.spec), model, "float32")
    plan = split.split_of(dataset_in(folder, target))
    assert not {x.number for x in plan.held_out} & {x.number for read in plan.windows for x in read()}
    table = TokenTable(plan.held_out)
    rows = table.answers
    logits = head.logits(table.hidden(rows - 1).float(), np.zeros(len(rows), int), table.texts(rows))
    right = (logits.argmax(1) == table.alternatives[rows, 0]).float().mean()
    assert float(right) == pytest.approx(notes_of(folder)["held_out"]["first"], abs=0.02)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe"])
def test_a_head_drafts_for_a_target_with_windows_a_cap_experts_or_recurrent_state(cases, family, tmp_path):
    target = cases(family).folder
    settings = {"model": str(train_head(target, tmp_path, tokens=6000)), "shape": [4, 2], "lookup": False}
    params = [SamplingParams(temperature=0, max_tokens=300, ignore_eos=True, speculate=flag) for flag in (True, False)]
    with LLM(target, speculative_config=settings) as llm:
        drafted, plain = llm.generate(["what is that"] * 2, params)
    assert drafted.outputs == plain.outputs and drafted.speculation.accepted > 12  # by chance it would be 4


def test_a_run_of_version_1_is_taken_as_finished_and_can_be_resumed(tmp_path, caplog):
    """The first release wrote `run_v1`. If this fails, a format has changed under users' folders: raise its version."""
    target, folder = write_exact_model(tmp_path / "target"), shutil.copytree(PINNED, tmp_path / "head")
    assert "head" in LLM(target, speculative_model=folder).engine.info.drafters
    stored, runner = examples_in(folder, target), load_runner(target)
    for example in stored:
        assert_is_the_targets(example, runner)
    train_head(target, folder, tokens=120, epochs=2)
    assert "Resuming the fit at 100%" in caplog.text
    assert (folder / "model.safetensors").read_bytes() == (PINNED / "model.safetensors").read_bytes()
    train_head(target, folder, tokens=1000, epochs=2)
    examples = examples_in(folder, target)
    assert [x.tokens for x in examples[:3]] == [x.tokens for x in stored] and notes_of(folder)["tokens"] >= 1000


def test_examples_hold_what_the_target_gives_each_text_alone(tiny_target, tmp_path):
    runner = load_runner(tiny_target)
    examples = examples_in(train_head(tiny_target, tmp_path, epochs=1), tiny_target)
    assert any(len(example.hidden) < len(example.tokens) for example in examples)  # some shared an opening
    for example in examples:
        assert_is_the_targets(example, runner)


@pytest.mark.parametrize("stage", ["The target", "Fitting"])
def test_a_killed_run_resumes_without_doing_its_work_again(tiny_target, tmp_path, stage, caplog):
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, tiny_target, tmp_path, stage], check=False)
    assert killed.returncode == -9 and not (tmp_path / "config.json").exists()
    shards = {path: path.stat().st_mtime_ns for path in tmp_path.glob("training/shard-*.safetensors")}
    assert shards

    train_head(tiny_target, tmp_path, epochs=1)
    assert all(path.stat().st_mtime_ns == written for path, written in shards.items())
    numbers = [example.number for example in examples_in(tmp_path, tiny_target)]
    assert len(numbers) == len(set(numbers))
    assert 12_000 <= notes_of(tmp_path)["tokens"] < 13_100
    assert bool(re.search(r"Resuming the fit at 6\d%", caplog.text)) == (stage == "Fitting")


def test_a_finished_run_is_not_repeated_and_a_higher_limit_goes_on_from_it(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr(split, "_WINDOW_TOKENS", 4000)
    weights = train_head(tiny_target, tmp_path, tokens=6000, epochs=1) / "model.safetensors"
    before, examples = weights.read_bytes(), examples_in(tmp_path, tiny_target)
    train_head(tiny_target, tmp_path, tokens=6000, epochs=1)
    assert weights.read_bytes() == before
    train_head(tiny_target, tmp_path, tokens=12_000, epochs=1)
    assert weights.read_bytes() != before and notes_of(tmp_path)["tokens"] >= 12_000
    assert [x.tokens for x in examples_in(tmp_path, tiny_target)][: len(examples)] == [x.tokens for x in examples]


@pytest.fixture(scope="module")
def new_fit(tiny_target, tmp_path_factory):
    folder = train_head(tiny_target, tmp_path_factory.mktemp("taught"), tokens=6000, epochs=1)
    model = load_runner(tiny_target).model
    plan = split.split_of(dataset_in(folder, tiny_target))
    spec = head_spec(model.spec)
    return lambda path, seconds=1e9, start=spec: fit.Fit(start, FrozenTarget(model), plan, 1, seconds, path)


def test_a_restored_fit_takes_the_step_that_the_saved_one_would_have(new_fit, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "_SAVE_SECONDS", 0)
    saved = new_fit(tmp_path / "state")
    list(itertools.islice(saved.run(), 3))
    restored = new_fit(tmp_path / "state")
    next(saved.run())
    next(restored.run())
    assert restored.steps == 4
    torch.testing.assert_close(restored.trainable.tensors, saved.trainable.tensors, atol=1e-6, rtol=0)


def test_a_fit_that_began_from_a_head_in_memory_resumes_from_that_head_on_disk(new_fit, tmp_path, monkeypatch):
    """A file lists its tensors in another order, and the optimizer's state is saved by number."""
    monkeypatch.setattr(fit, "_SAVE_SECONDS", 0)
    head = new_fit(None).trainable.head()
    saved = new_fit(tmp_path / "state", start=head)
    list(itertools.islice(saved.run(), 3))
    restored = new_fit(tmp_path / "state", start=Head(head.spec, dict(sorted(head.tensors.items()))))
    next(saved.run())
    next(restored.run())
    torch.testing.assert_close(restored.trainable.tensors, saved.trainable.tensors, atol=1e-6, rtol=0)


def test_a_fit_starts_over_if_it_ran_out_of_time_and_has_more_or_its_state_is_damaged(new_fit, tmp_path, caplog):
    state = tmp_path / "state"
    list(new_fit(state, seconds=1e-9).run())
    assert new_fit(state, seconds=1e-9).progress == 1
    assert new_fit(state).progress == 0
    state.write_bytes(state.read_bytes()[:-9])
    assert new_fit(state, seconds=1e-9).progress == 0 and "is damaged" in caplog.text


def test_ctrl_c_keeps_every_token_that_was_scored(tiny_target, tmp_path):
    heard = []

    def interrupt(doing, share):
        heard.append(doing)
        if len(heard) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(EngineConfig(model=str(tiny_target)), TrainingSettings(output=tmp_path), interrupt)
    kept = sum(len(example.hidden) for example in examples_in(tmp_path, tiny_target))
    assert kept and heard[-1] == f"The target has scored {kept:,} tokens"


def test_a_full_disk_is_named_and_spoils_neither_the_old_head_nor_the_next_run(tiny_target, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    train_head(tiny_target, tmp_path, tokens=6000, epochs=1)
    before = files()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(ForerunError, match=f"holds {re.escape(str(tmp_path))} is full"):
            train_head(tiny_target, tmp_path, tokens=7000, epochs=1)
    assert files() == before
    assert notes_of(train_head(tiny_target, tmp_path, tokens=7000, epochs=1))["tokens"] >= 7000


def test_training_again_mends_a_damaged_head_in_the_cache(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path))
    (train_head(tiny_target, None, tokens=6000, epochs=1) / "config.json").write_text("{")
    train_head(tiny_target, None, tokens=6000, epochs=1)
    assert "head" in LLM(tiny_target, speculative_model="[self]").engine.info.drafters


def test_prompts_are_answered_and_logs_and_texts_are_read_as_they_are(tiny_target, tmp_path, caplog):
    asked = [{"role": "user", "content": "Where is the cat?"}]
    log = [*asked, {"role": "assistant", "content": "On the mat."}]
    essay = " ".join(map(str, range(200)))
    samples = [Sample("", asked), Sample("", log), Sample("", essay), Sample("", [{"role": "user", "content": essay}])]
    train_head(tiny_target, tmp_path, samples=samples, epochs=1)
    tokenizer = Tokenizer(tiny_target)
    texts = [example.tokens for example in examples_in(tmp_path, tiny_target)]
    prompt, essay_tokens = ChatTemplate(tokenizer).encode(asked), tokenizer.encode(essay)
    assert sum(text[: len(prompt)] == prompt and len(text) > len(prompt) for text in texts) == 2
    assert tokenizer.encode(tokenizer.hf.apply_chat_template(log, tokenize=False)) in texts
    assert essay_tokens[:512] in texts and essay_tokens[512:] in texts
    assert "1 of the prompts" in caplog.text and "used up" in caplog.text


def assert_examples_are_private(folder):
    assert {path.name for path in folder.rglob("*.safetensors")} == {"model.safetensors"}
    private = dataset_folder(folder)
    shards = list(private.glob("shard-*"))
    assert shards and not private.is_relative_to(folder)
    assert not any(path.stat().st_mode & 0o077 for path in (private, *shards))


def test_the_users_tokens_are_private_and_outside_the_heads_folder_and_a_run_resumes_from_them(tiny_target, tmp_path):
    samples = [Sample("", "my secret is 1234")]
    folder = train_head(tiny_target, tmp_path / "head", samples=samples, tokens=3000, epochs=1)
    assert_examples_are_private(folder)
    before = [example.tokens for example in examples_in(folder, tiny_target)]
    assert Tokenizer(tiny_target).encode("my secret is 1234") in before

    moved = train_head(tiny_target, folder.rename(tmp_path / "moved"), tokens=6000, epochs=1)
    assert_examples_are_private(moved)
    assert [example.tokens for example in examples_in(moved, tiny_target)][: len(before)] == before


def test_an_earlier_releases_run_on_users_data_resumes_and_its_tokens_are_moved_out(tmp_path, caplog):
    target, folder = write_exact_model(tmp_path / "target"), shutil.copytree(PINNED, tmp_path / "head")
    stored = examples_in(folder, target)
    dataset_in(folder, target).add([stored[0]._replace(number=2**55 + 7)], 1.0)  # numbered by a hash, as --data's are
    train_head(target, folder, tokens=1000, epochs=1)
    assert_examples_are_private(folder)
    assert [x.tokens for x in examples_in(folder, target)[:4]] == [x.tokens for x in (*stored, stored[0])]


def test_a_folder_with_something_else_in_it_is_left_alone(tiny_target, tiny_drafter, tmp_path):
    before = (tiny_target / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="holds a model"):
        train_head(tiny_target, tiny_target)
    assert (tiny_target / "model.safetensors").read_bytes() == before
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        train_head(tiny_target, tmp_path)


def test_too_little_is_kept_for_the_same_target_and_one_run_at_a_time(tiny_target, tiny_drafter, tmp_path):
    with pytest.raises(InputError, match="too few"):
        train_head(tiny_target, tmp_path, tokens=1)
    with pytest.raises(InputError, match="another model"):
        train_head(tiny_drafter, tmp_path)
    with FileLock(tmp_path / "training" / "lock"), pytest.raises(InputError, match="Another `forerun train`"):
        train_head(tiny_target, tmp_path)
    (shard,) = tmp_path.glob("training/shard-*")
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{shard.name} is damaged"):
        train_head(tiny_target, tmp_path)


def test_a_head_is_fitted_in_bfloat16_as_on_a_cpu_that_has_it(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr(HostPlatform, "autocast", lambda _: torch.autocast("cpu", torch.bfloat16))
    assert notes_of(train_head(tiny_target, tmp_path, tokens=6000, exit_layer=0))["held_out"]["first"] > 0.2
