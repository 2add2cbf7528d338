"""Learning while serving, on tiny models with short rounds."""

import errno
import json
import logging
import os
import queue
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.config import EngineConfig
from forerun.config.scope import Scope
from forerun.drafters.head.model import head_spec
from forerun.errors import InputError
from forerun.paging.layout import StateSlots
from forerun.runtime.batch import Segment
from forerun.server.metrics import Metrics
from forerun.training import early_stopping, fit, online
from forerun.training.dataset import Dataset
from forerun.training.pausing import NO_PAUSE, PausingModel, ServingPauser
from forerun.training.recorder import Recorder, text_bytes
from forerun.training.requests import RequestExamples
from forerun.training.token_table import TokenTable
from forerun.training.trainable_head import TrainableHead
from tests.engines import worker_of
from tests.families.conftest import cases as cases
from tests.heads import load_runner, write_exact_model
from tests.observers import PARAMS, PROMPTS, trees_and_readers
from tests.scripted import SteadyCost, llm_with

pytestmark = pytest.mark.slow

GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
TREES = {"shape": [3, 1], "lookup": False}  # a controller would find no tiny model worth guessing for
SECRET = [301, 17, 299, 5, 303, 11]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, caplog):
    """The model's own text ends after a few rounds."""
    caplog.set_level(logging.INFO, "forerun")
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(early_stopping, "_LEAST_TOKENS", 2500)
    monkeypatch.setattr(online.OnlineTraining, "_most_own_tokens", 5000)
    monkeypatch.setattr(online, "_OWN_EPOCHS", 1)
    monkeypatch.setattr(online, "_WAIT", 0.01)
    return tmp_path / "cache" / "heads"


@pytest.fixture
def released_run(tmp_path, cache, monkeypatch):
    """A target, and the first release's folder for it in the cache. One more round is to come, and will gain."""
    monkeypatch.setattr(online, "_OWN_EPOCHS", 3)
    monkeypatch.setattr(online.OnlineTraining, "_most_own_tokens", 1500)
    target = write_exact_model(tmp_path / "target")
    folder = shutil.copytree(Path(__file__).with_name("run_v1"), cache / fingerprint(Checkpoint.open(target)))
    return target, folder


def learning(target, **arguments):
    return LLM(target, **{"learn": True, "speculative_config": TREES} | arguments)


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def stats(llm):
    return llm.engine.stats().learning


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*")}


def ask(llm, numbers):
    return llm.generate([[*SECRET, 20 + number] for number in numbers], GREEDY)


def accepted(outputs):
    return sum(output.speculation.accepted for output in outputs)


def requests_in(folder, target):
    dataset = Dataset(folder / "requests", fingerprint(Checkpoint.open(target)), (1, 2))
    return [example for shard in dataset.shards for example in dataset.examples(shard)]


def assert_rows_are_the_targets(examples, target):
    """Of rejected guesses too, each after the text that a head is told of."""
    table, runner = TokenTable(examples), load_runner(target)
    for row in table.usable[::7]:
        (text,) = table.texts(row[None]).tolist()
        assert [text[:-1]] == table.texts(table.previous[row[None]]).tolist()
        logits = runner.run([Segment(range(32), 0, text)], [len(text) - 1]).logits.log_softmax(1)[0]
        torch.testing.assert_close(table.logprobs[row].float(), logits.topk(32).values, atol=0.05, rtol=0)


def test_no_head_is_learnt_where_rows_are_too_dear_for_it_to_pay(tiny_target, cache, caplog, monkeypatch):
    monkeypatch.setattr("forerun.runtime.runner.Runner.measure", lambda runner: SteadyCost({1: 1.0, 2: 1.4, 8: 3.0}))
    with LLM(tiny_target, learn=True) as llm:
        wait_for(lambda: not stats(llm).active)
        assert ask(llm, [0])[0].outputs[0].finish_reason == "length"
    assert any("no head could pay here" in line and "1.4 plain" in line for line in warnings(caplog))
    assert not files(cache)


@pytest.mark.slow
def test_an_idle_engine_learns_from_its_own_text_and_then_from_requests_which_stay_off_the_disk(
    tiny_target, cache, caplog, monkeypatch
):
    monkeypatch.setattr(early_stopping, "_LEAST_JUDGED", 0)
    with LLM(tiny_target, speculative_model=None) as plain:
        expected = [output.outputs for output in ask(plain, range(200, 210))]
    with learning(tiny_target) as llm:
        wait_for(lambda: "converged on the model's own text" in caplog.text)
        on_disk, swaps = files(cache), stats(llm).swaps
        assert swaps and stats(llm).own_tokens >= 5000
        general = ask(llm, range(200, 210))
        monkeypatch.setattr(early_stopping, "_PATIENCE", 1)
        ask(llm, range(60))
        wait_for(lambda: stats(llm).swaps > swaps)
        private = ask(llm, range(200, 210))
        assert accepted(private) > 1.15 * accepted(general) > 0
        assert [output.outputs for output in general] == [output.outputs for output in private] == expected
        metrics = Metrics()
        metrics.add_model("m").follow(llm.engine)
        assert b'forerun:learning_active{engine="0",model_name="m"} 1.0' in metrics.render()

        monkeypatch.setattr(early_stopping, "_LEAST_GAIN", 1.0)
        ask(llm, range(60, 120))
        wait_for(lambda: not stats(llm).active)
        assert accepted(ask(llm, range(200, 210))) > accepted(general)
    assert files(cache) == on_disk and "learning has ended" in caplog.text and not warnings(caplog)
    with LLM(tiny_target, speculative_model="[self]", speculative_config=TREES) as llm:
        assert stats(llm) is None and accepted(ask(llm, range(200, 210))) == pytest.approx(accepted(general), rel=0.1)


@pytest.mark.slow
def test_a_named_folder_keeps_what_requests_taught_for_the_next_start(
    tiny_target, tmp_path, cache, caplog, monkeypatch
):
    monkeypatch.setattr(online.OnlineTraining, "_most_own_tokens", 0)
    folder = tmp_path / "private"
    with learning(tiny_target, learn_dir=folder) as llm:
        with pytest.raises(InputError, match="an engine that learns"):
            learning(tiny_target, learn_dir=folder)
        llm.generate([[7, 8, 9]], SamplingParams(max_tokens=20, ignore_eos=True, speculate=False))
        ask(llm, range(64))
        wait_for(lambda: stats(llm).swaps)
        before = accepted(ask(llm, range(200, 204)))
    assert not files(cache) and folder.stat().st_mode & 0o077 == 0
    examples = requests_in(folder, tiny_target)
    assert len(examples) >= 50 and all(example.tokens[:6] == SECRET for example in examples)
    caplog.clear()
    with learning(tiny_target, learn_dir=folder) as llm:
        wait_for(lambda: "Learning while idle" in caplog.text)
        assert accepted(ask(llm, range(200, 204))) > 0.8 * before > 0
    with learning(tiny_target, learn_dir=folder, speculative_config={"exit_layer": 1}):  # as after `forerun train`
        wait_for(lambda: json.loads((folder / "config.json").read_text()).get("exit_layer") == 1)


def test_recorded_rows_are_the_targets_and_the_oldest_go_when_memory_is_full(cases, tmp_path):
    target = cases("llama").folder
    model, identity = load_runner(target).model, fingerprint(Checkpoint.open(target))
    spec, folder = head_spec(model.spec), tmp_path / "requests"
    folder.mkdir()
    requests = RequestExamples(spec, text_bytes(spec, 300, 0))
    requests.keep_in(Dataset(folder, identity, spec.taps))
    with LLM(target, speculative_model=None) as plain, llm_with(trees_and_readers(plain), target) as llm:
        worker_of(llm).observers.append(requests.recorder)
        for _ in range(6):
            llm.reset_prefix_cache()
            llm.generate(PROMPTS, PARAMS)
    requests.score(model, NO_PAUSE)
    requests.save()
    assert 150 < requests.tokens <= 225 < requests.taken <= 300
    examples = requests_in(tmp_path, target)
    assert sum(len(example.branches) for example in examples) > 20
    assert_rows_are_the_targets(examples, target)


def test_stored_requests_of_version_2_are_read(tmp_path):
    """If this fails, a format has changed under users' folders: raise its version."""
    target, pinned = write_exact_model(tmp_path), Path(__file__).with_name("learnt_v2")
    examples = requests_in(pinned, target)
    assert any(example.branches for example in examples)
    assert_rows_are_the_targets(examples, target)
    rounds = early_stopping.EarlyStopping.read(pinned / "rounds.json")
    assert (rounds.tokens, rounds.stalls) == (3000, 1)


def test_it_goes_on_from_a_training_folder_of_version_1(released_run, cache, caplog):
    target, folder = released_run
    shard = folder / "training" / "shard-000000.safetensors"
    before, weights = shard.read_bytes(), (folder / "model.safetensors").read_bytes()
    with learning(target):
        wait_for(lambda: "converged on the model's own text" in caplog.text)
    assert shard.read_bytes() == before and (folder / "model.safetensors").read_bytes() != weights
    caplog.clear()
    on_disk = files(cache)
    with learning(target):
        wait_for(lambda: "converged on the model's own text" in caplog.text)
    assert files(cache) == on_disk and "Fitted" not in caplog.text


@pytest.mark.parametrize("fault", ["full disk", "diverges", "worse"])
def test_a_failure_or_a_worse_fit_leaves_the_last_head_in_use(released_run, caplog, monkeypatch, fault):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    target, folder = released_run
    weights = (folder / "model.safetensors").read_bytes()
    if fault == "full disk":
        monkeypatch.setattr(os, "fsync", full)
    elif fault == "diverges":
        monkeypatch.setattr(fit, "_RATE", 1e30)
    else:
        loss = TrainableHead.loss
        monkeypatch.setattr(TrainableHead, "loss", lambda *arguments: -loss(*arguments))
    with learning(target) as llm:
        wait_for(lambda: not stats(llm).active or "converged on" in caplog.text)
        (output,) = ask(llm, [0])
        assert output.speculation.drafted and len(output.outputs[0].token_ids) == 40 and not stats(llm).swaps
    assert (folder / "model.safetensors").read_bytes() == weights
    causes = {"full disk": ["The disk is full"], "diverges": ["has diverged"], "worse": []}[fault]
    assert all(cause in warning for cause, warning in zip(causes, warnings(caplog), strict=True))


def test_learning_stands_still_while_a_request_runs_and_stops_with_the_engine(tiny_target, monkeypatch):
    resumed, pause = [], ServingPauser.__call__
    monkeypatch.setattr(ServingPauser, "__call__", lambda *arguments: pause(*arguments) or resumed.append(None))
    counts, ended = [], threading.Event()

    def on_update(update):
        time.sleep(0.01)
        counts.append(len(resumed))
        if update.finish_reason:
            ended.set()

    with learning(tiny_target) as llm:
        wait_for(lambda: len(resumed) > 20)
        llm.engine.submit(SECRET, GREEDY, on_update)
        ended.wait()
        assert len(counts) == 40 and counts[-1] - counts[0] <= 1
        wait_for(lambda: len(resumed) > counts[-1] + 20)
    assert not stats(llm).active


def test_requests_are_answered_while_learning_waits_for_the_disk(tiny_target, monkeypatch):
    writing, answered, fsync = threading.Event(), threading.Event(), os.fsync

    def slow(descriptor):
        writing.set()
        answered.wait(60)
        writing.clear()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", slow)
    with learning(tiny_target) as llm:
        assert writing.wait(300)
        (output,) = ask(llm, [0])
        assert writing.is_set() and len(output.outputs[0].token_ids) == 40
        answered.set()


def test_a_request_is_served_inside_the_backward_pass_of_a_fit(released_run, monkeypatch):
    target, _ = released_run
    with LLM(target, speculative_model=None) as plain:
        (expected,) = ask(plain, [0])
    engines, tokens, in_backward, backward = queue.Queue(), [], [], torch.Tensor.backward

    def interrupted(loss):
        if not in_backward:
            engines.get().submit([*SECRET, 20], GREEDY, lambda update: tokens.extend(update.token_ids))
        backward(loss)
        in_backward.append(len(tokens))

    monkeypatch.setattr(torch.Tensor, "backward", interrupted)
    with learning(target) as llm:
        engines.put(llm.engine)
        wait_for(lambda: stats(llm).swaps)
    assert in_backward[0] == 40 and tokens == list(expected.outputs[0].token_ids)


@pytest.mark.parametrize("family", ["gemma4-experts", "qwen3_5"])
def test_a_pass_that_is_paused_for_others_gives_the_same_bits(cases, family):
    runner, other = load_runner(cases(family).folder), load_runner(cases(family).folder)
    text, model = [Segment(range(4), 0, range(30, 60), state=StateSlots(0))], runner.model
    expected = runner.run(text, range(30)).logits
    other.model = model
    runner.model = PausingModel(model, lambda: other.run([text[0]._replace(text=[9, 8])], [1]))
    assert torch.equal(runner.run(text, range(30)).logits, expected)


@pytest.mark.parametrize(("gigabytes", "cause"), [(0.01, "needs at least 0.3"), (1e6, "no room to learn")])
def test_without_the_memory_for_it_serving_goes_on_with_a_warning(tiny_target, caplog, gigabytes, cause):
    with LLM(tiny_target, learn_memory_gb=gigabytes) as llm:
        assert len(ask(llm, [0])[0].outputs[0].token_ids) == 40
    (warning,) = warnings(caplog)
    assert cause in warning


def test_a_folder_that_is_not_for_users_text_is_refused(tiny_target, cache):
    for folder, cause in ((tiny_target, "holds a model"), (cache / "mine", "stay out of the cache")):
        with pytest.raises(InputError, match=cause):
            LLM(tiny_target, learn_dir=folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"learn": True, "speculative_model": "[ngram]"}, "only the head"),
        ({"learn_dir": "x", "speculative_model": None}, "learn_dir is set, but only the head"),
        ({"learn": False, "learn_memory_gb": 1}, "learn is false"),
        ({"learn": True, "tensor_parallel_size": 2}, "one device"),
        ({"learn_dir": " "}, "is empty"),
    ],
)
def test_settings_that_cannot_learn_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        EngineConfig(model="m", **settings)


def test_serve_and_chat_learn_only_for_self_on_one_device_and_unless_told_not_to():
    def learns(**settings):
        return EngineConfig(model="m", **{"speculative_model": "[self]"} | settings).learning_by_default().learns

    assert learns() and not (learns(learn=False) or learns(speculative_model="auto") or learns(tensor_parallel_size=2))


@pytest.mark.parametrize(
    ("arguments", "shared", "from_requests"),
    [
        ({}, False, None),
        ({}, True, False),
        ({"learn_memory_gb": 1}, True, False),
        ({"learn": True}, True, None),
        ({"learn_dir": "kept"}, True, None),
        ({"learn_from_requests": True}, True, True),
    ],
)
def test_a_server_with_several_keys_learns_from_requests_only_if_asked(arguments, shared, from_requests):
    config = EngineConfig(model="m", speculative_model="[self]", **arguments).learning_by_default(shared)
    assert config.learns and config.learn_from_requests is from_requests


@pytest.mark.parametrize(
    ("from_requests", "salt", "recorded"),
    [(None, None, True), (None, "a", False), (True, "a", True), (False, None, False)],
)
def test_which_requests_are_recorded(tiny_target, monkeypatch, from_requests, salt, recorded):
    rows, done = [], threading.Event()
    monkeypatch.setattr(Recorder, "observe", lambda self, sequence, seen: rows.append(seen.text_rows))
    monkeypatch.setattr(Recorder, "wants_rejected", False)
    with learning(tiny_target, learn_from_requests=from_requests) as llm:
        llm.engine.submit(SECRET, GREEDY, lambda each: each.finish_reason and done.set(), scope=Scope().within(salt))
        assert done.wait(300)
    assert bool(rows) == recorded


@pytest.mark.slow
def test_without_requests_to_await_learning_ends_with_the_models_own_text(tiny_target, caplog):
    with learning(tiny_target, learn_from_requests=False) as llm:
        wait_for(lambda: not stats(llm).active)
        assert stats(llm).swaps and not warnings(caplog)


@pytest.mark.parametrize("member", ["observe", "release"])
def test_a_recorder_that_runs_out_of_memory_stops_learning_and_not_the_engine(tiny_target, monkeypatch, caplog, member):
    def out_of_memory(*arguments):
        raise MemoryError("no room")

    monkeypatch.setattr(Recorder, member, out_of_memory)
    with learning(tiny_target) as llm:
        (first,) = ask(llm, [0])
        wait_for(lambda: not stats(llm).active)
        assert ask(llm, [0])[0].outputs == first.outputs and len(first.outputs[0].token_ids) == 40
    (warning,) = warnings(caplog)
    assert "Learning has stopped" in warning and "MemoryError: no room" in warning
