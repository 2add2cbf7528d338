"""The prefix cache on disk. Each `answer` is a new engine, and the expected bits are those of one without a folder."""

import errno
import logging
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from xxhash import xxh3_128_digest

from forerun import LLM, SamplingParams
from forerun.checkpoints.cache.keys import SHAPING_CODE, code_digest
from forerun.checkpoints.cache.prefixes import PrefixFolder
from forerun.config import EngineConfig
from forerun.drafters.context import DraftContext
from forerun.errors import InputError
from forerun.runtime import disk_cache
from tests.checkpoints.test_lora import QUERY, random, write_adapter
from tests.drafters.published import cases as published
from tests.drafters.published.probe import PARAMS, probed
from tests.engines import worker_of
from tests.families.cases import build, config_of
from tests.tiny import write_tiny_model, write_tiny_tokenizer

PROMPT, OTHER = np.random.RandomState(0).randint(3, 320, (2, 100)).tolist()
SCORED = SamplingParams(temperature=1, seed=5, max_tokens=20, logprobs=3, ignore_eos=True)
PLAIN = {"speculative_model": None, "max_num_seqs": 4}


def ask(llm, prompt=PROMPT, params=SCORED, **options):
    """How many tokens came from the cache, and the answer with its log-probabilities."""
    (output,) = llm.generate([prompt], params, **options)
    return output.num_cached_tokens, (output.outputs[0].token_ids, output.outputs[0].logprobs)


def answer(model, folder, prompt=PROMPT, **settings):
    with LLM(model, prefix_cache_dir=folder, **PLAIN | settings) as llm:
        return ask(llm, prompt)


def entries(folder):
    return sorted(folder.glob("*/*.kv1"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.fixture(scope="module")
def expected(tiny_target):
    return answer(tiny_target, None)[1]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return cache(lambda name: build(tmp_path_factory.mktemp(name), config_of(name)).folder)


@pytest.mark.parametrize(
    ("name", "settings", "hit"),
    [
        ("llama", {"dtype": "bfloat16"}, 96),
        ("llama", {"kv_cache_dtype": "int8"}, 96),
        ("llama", {"backend": "reference", "max_num_batched_tokens": 96}, 96),
        ("mistral", {}, 96),
        ("gemma4", {}, 96),
        ("qwen3_5", {}, 80),
        ("lfm2", {}, 80),
        ("qwen4_exp", {}, 80),
        ("lfm3", {}, 80),
        ("nemotron_h", {}, 80),
    ],
)
def test_a_prompt_and_the_next_turn_are_restored_with_the_same_bits(family, tmp_path, name, settings, hit):
    _, first = answer(family(name), tmp_path, **settings)
    assert answer(family(name), tmp_path, **settings) == (hit, first)
    if "backend" not in settings:  # whose bits depend on the other rows of a pass
        turn = [*PROMPT, *first[0], 5, 6, 7]
        assert answer(family(name), tmp_path, turn, **settings) == (
            112,
            answer(family(name), None, turn, **settings)[1],
        )


def test_under_longrope_short_and_long_texts_are_restored_apart(tmp_path):
    rope = {"type": "longrope", "short_factor": [1] * 6, "long_factor": [2, 3, 4, 5, 6, 7]}
    config = config_of("llama", rope_scaling=rope | {"original_max_position_embeddings": 64})
    model, hits = build(tmp_path / "model", config).folder, []
    for length in (40, 100, 60):  # The last outgrows the short context as it is answered.
        hit, found = answer(model, tmp_path, PROMPT[:length])
        assert found == answer(model, None, PROMPT[:length])[1]
        hits.append(hit)
    assert hits == [0, 0, 32]


def test_a_recurrent_model_finds_where_prompts_part_across_restarts(family, tmp_path):
    prompts = [PROMPT[:70] + OTHER[start:][:50] for start in range(3)]
    found = [answer(family("qwen3_5"), tmp_path, prompt) for prompt in prompts]
    assert [hit for hit, _ in found] == [0, 0, 64]
    assert found[2][1] == answer(family("qwen3_5"), None, prompts[2])[1]


@pytest.mark.parametrize("words", [None, "zebra quick brown jumps these"])
def test_a_draft_model_of_any_vocabulary_does_not_read_the_prompt_again(tiny_target, tiny_drafter, tmp_path, words):
    drafter = shutil.copytree(tiny_drafter, tmp_path / "drafter")
    if words:
        write_tiny_tokenizer(drafter, words=words)
    settings = {"speculative_config": {"model": str(drafter), "shape": [2, 1]}, "prefix_cache_dir": tmp_path / "kept"}
    runs = []
    for _ in range(2):
        unread, reserve = [], DraftContext.reserve
        with (
            mock.patch.object(DraftContext, "reserve", lambda self: unread.append(self.unread) or reserve(self)),  # noqa: B023
            LLM(tiny_target, **settings) as llm,
        ):
            updates = list(llm.stream("the quick zebra is on it " * 8, SCORED))
        runs.append((unread[0], [source for update in updates for source in update.sources]))
    assert runs[0][0] > 64 and runs[1][0] <= 16
    assert runs[0][1] == runs[1][1]


@pytest.mark.parametrize("name", ["eagle3-original", "dflash-sliding", "assistant"])
def test_a_published_drafter_guesses_from_a_restored_prompt_as_from_one_that_it_read(tmp_path, name):
    case, logits = published.Case(tmp_path, name), []
    for hit in (0, 32):
        # Chunks this short would wait in the drafter's queue while the disk takes their page.
        with probed(case, prefix_cache_dir=tmp_path / "kept", max_num_batched_tokens=11) as (llm, found):
            worker, run = worker_of(llm), worker_of(llm).run
            worker.run = lambda plan: worker.disk._writer.wait() or run(plan)  # noqa: B023
            assert ask(llm, published.PROMPT, PARAMS)[0] == hit
        logits += found
    assert torch.equal(*logits)


@pytest.mark.parametrize(
    "change",
    [{"quantization": "int8"}, {"dtype": "float16"}, {"kv_cache_dtype": "int8"}, {"backend": "reference"},
     {"hf_overrides": {"rope_theta": 500.0}}],
)  # fmt: skip
def test_settings_that_change_the_bits_share_the_folder_but_no_entry(tiny_target, tmp_path, change, caplog):
    hits = [answer(tiny_target, tmp_path, **settings)[0] for settings in ({}, change, {}, change)]
    assert (hits, caplog.text) == ([0, 0, 96, 96], "")


def test_other_weights_kernels_or_source_find_nothing(tmp_path, monkeypatch):
    model, folder = write_tiny_model(tmp_path / "model"), tmp_path / "kept"

    def adapter(scale, **config):
        tensors = {f"{QUERY}.lora_A.weight": scale * random(4, 64), f"{QUERY}.lora_B.weight": random(64, 4)}
        return write_adapter(tmp_path / "adapter", model, tensors, **config)

    hits = [answer(model, folder)[0], answer(write_tiny_model(model, seed=1), folder)[0]]
    hits += [answer(adapter(scale), folder)[0] for scale in (1, 2)]
    monkeypatch.setattr("forerun.ops.cpu.backend._BUILD", "another")
    hits.append(answer(model, folder)[0])
    monkeypatch.setattr(disk_cache, "code_digest", lambda _: "the next release")
    hits += [answer(model, folder)[0], answer(model, folder, max_model_len=200, threads=2)[0]]
    assert hits == [0, 0, 0, 0, 0, 0, 96]


@pytest.mark.parametrize("backend", ["cuda", "reference"])
def test_the_source_that_is_hashed_at_import_has_every_back_ends(tmp_path, backend):
    """A server may load a model after an upgrade, and still run the kernels that it imported."""
    before = code_digest(*SHAPING_CODE, package=tmp_path)
    (folder := tmp_path / "ops" / backend).mkdir(parents=True)
    (folder / "attention.py").write_text("upgraded")
    assert code_digest(*SHAPING_CODE, package=tmp_path) != before


def test_a_prefix_is_found_only_in_its_scope_and_only_the_owner_can_read_it(tiny_target, tmp_path):
    folder, hits = tmp_path / "new", []
    for salt in ("a", "b", None, "a"):
        with LLM(tiny_target, prefix_cache_dir=folder, **PLAIN) as llm:
            hits.append(ask(llm, {"prompt_token_ids": PROMPT, "cache_salt": salt})[0])
    assert hits == [0, 0, 0, 96]
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*"))} == {0}


def test_what_memory_has_evicted_comes_back_from_disk(tiny_target, tmp_path, expected):
    with LLM(tiny_target, prefix_cache_dir=tmp_path, num_gpu_blocks_override=8, **PLAIN) as llm:
        for prompt in (PROMPT, OTHER):
            ask(llm, prompt)
            worker_of(llm).disk._writer.wait()
        assert ask(llm) == (96, expected)


def test_reset_deletes_this_models_entries_and_no_others(tiny_target, tiny_drafter, tmp_path):
    other = write_tiny_model(tmp_path / "other", seed=3)
    answer(other, tmp_path)
    others = set(entries(tmp_path))
    drafting = {"model": str(tiny_drafter), "shape": [1]}
    with LLM(tiny_target, prefix_cache_dir=tmp_path, speculative_config=drafting) as llm:
        ask(llm)
        llm.reset_prefix_cache()
        assert set(entries(tmp_path)) == others and ask(llm)[0] == 0
        # At a request's last update, the drafter has yet to let go of its text.
        done = threading.Event()
        llm.engine.submit(
            PROMPT, SCORED, lambda update: update.finish_reason and (llm.reset_prefix_cache(), done.set())
        )
        assert done.wait(60)
    assert set(entries(tmp_path)) == others


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:100] + bytes([data[100] ^ 1]) + data[101:],
        lambda data, other: data[:-1],
        lambda data, other: data + b"\0",
        lambda data, other: b"",
        lambda data, other: other,
    ],
)
def test_damaged_entries_cost_one_reading_and_one_warning(tiny_target, tmp_path, expected, damage, caplog):
    answer(tiny_target, tmp_path)
    first, *rest = entries(tmp_path)
    for path in rest[1:]:
        path.write_bytes(damage(path.read_bytes(), first.read_bytes()))
    (first.parent / "total").write_bytes(b"\xff")
    assert [answer(tiny_target, tmp_path) for _ in range(2)] == [(32, expected), (96, expected)]
    assert caplog.text.count("is damaged") == 1


def test_a_full_folder_keeps_the_beginnings_of_the_latest_texts(tiny_target, tmp_path, tmp_path_factory, expected):
    answer(tiny_target, sample := tmp_path_factory.mktemp("sample"))
    page_gb = entries(sample)[0].stat().st_blocks * 512 / 1e9  # it depends on the width of the machine's vectors
    answer(tiny_target, tmp_path, prefix_cache_gb=4.5 * page_gb)
    assert answer(tiny_target, tmp_path, prefix_cache_gb=4.5 * page_gb) == (64, expected)
    other, limit = write_tiny_model(tmp_path / "other", seed=3), 10.5 * page_gb
    answer(tiny_target, tmp_path, prefix_cache_gb=limit)
    answer(other, tmp_path, prefix_cache_gb=limit)
    assert len(entries(tmp_path)) <= 10
    assert answer(other, tmp_path, prefix_cache_gb=limit)[0] == 96
    assert 0 < answer(tiny_target, tmp_path, prefix_cache_gb=limit)[0] <= 48


def test_writers_of_one_folder_share_its_limit_and_leave_other_files(tmp_path):
    (tmp_path / "notes.kv1").write_text("mine")
    sizes = []

    def fill(folder, name):
        for number in range(40):
            folder.write(f"{name}{number}", memoryview(bytes(4080)), number + 1)
            sizes.append(len(list(folder.path.glob("*.kv1"))))

    threads = [threading.Thread(target=fill, args=(PrefixFolder(tmp_path, 20 * 4096), name)) for name in "ab"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert (len(sizes), max(sizes), (tmp_path / "notes.kv1").read_text()) == (80, 20, "mine")


def test_links_in_the_folder_lead_no_text_elsewhere(tmp_path):
    folder, notes = PrefixFolder(tmp_path / "kept", 10**6), tmp_path / "notes"
    notes.write_text("mine")
    for name in ("partial", "total"):
        (folder.path / name).symlink_to(notes)
    folder.write("name", memoryview(b"keys"), 1)
    assert "name" in folder and notes.read_text() == "mine"
    (tmp_path / "forerun-prefixes").symlink_to(folder.path)
    with pytest.raises(InputError, match="is a link"):
        PrefixFolder(tmp_path, 1)


def test_a_file_system_that_ignores_modes_is_refused(tmp_path):
    PrefixFolder(tmp_path, 1).path.chmod(0o755)
    with mock.patch.object(Path, "chmod"), pytest.raises(InputError, match="cannot keep other users out"):
        PrefixFolder(tmp_path, 1)


def test_an_entry_is_its_bytes_and_a_checksum_of_its_name_and_those(tmp_path):
    folder, data = PrefixFolder(tmp_path, 1), memoryview(bytearray(4))
    (tmp_path / "forerun-prefixes/name.kv1").write_bytes(b"keys" + xxh3_128_digest(b"namekeys"))
    assert folder.read("name", data) and data == b"keys"


def test_a_full_disk_and_a_deleted_folder_cost_only_time(tiny_target, tmp_path, expected, caplog):
    with LLM(tiny_target, prefix_cache_dir=tmp_path / "kept", **PLAIN) as llm:
        with mock.patch.object(Path, "replace", side_effect=OSError(errno.ENOSPC, "No space left on device")):
            assert ask(llm) == (0, expected)
            worker_of(llm).disk._writer.wait()
        shutil.rmtree(tmp_path / "kept")
        assert ask(llm) == (96, expected)
    assert [record.levelno for record in caplog.records] == [logging.WARNING] and "No space left" in caplog.text
    assert answer(tiny_target, tmp_path / "kept") == (96, expected)


def test_a_stalled_writer_delays_nobody_and_drops_a_page_that_was_reused_under_it(tiny_target, tmp_path, expected):
    stalled, go, staged = threading.Event(), threading.Event(), disk_cache._staged

    def stall(*arguments):
        stalled.set()
        assert go.wait(60)
        return staged(*arguments)

    with (
        mock.patch.object(disk_cache, "_staged", stall),
        LLM(tiny_target, prefix_cache_dir=tmp_path, num_gpu_blocks_override=8, **PLAIN) as llm,
    ):
        assert ask(llm) == (0, expected) and stalled.wait(60)
        ask(llm, OTHER)
        assert not entries(tmp_path)
        go.set()
    assert answer(tiny_target, tmp_path) == (0, expected)
    assert answer(tiny_target, tmp_path, OTHER)[0] == 96
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("forerun-disk")]


def test_the_writer_rests_while_a_request_runs_and_catches_up_after_it(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_WRITING_SHARE", 1e-9)
    resting, seen, sleep = threading.Event(), queue.SimpleQueue(), time.sleep
    monkeypatch.setattr(
        disk_cache, "time", mock.Mock(wraps=time, sleep=lambda seconds: resting.set() or sleep(seconds))
    )
    with LLM(tiny_target, prefix_cache_dir=tmp_path, **PLAIN) as llm:
        llm.engine.submit(PROMPT, SCORED, lambda _: seen.put(resting.wait(60) and len(entries(tmp_path))))
        assert [seen.get() for _ in range(SCORED.max_tokens)][:-1] == [1] * 19
    assert len(entries(tmp_path)) == 7


def test_others_start_and_decode_while_a_long_prefix_is_restored(tiny_target, tmp_path, expected, monkeypatch):
    answer(tiny_target, tmp_path)
    clock = mock.Mock(monotonic=iter(np.arange(0, 1000, 0.03)).__next__, time_ns=lambda: 1)  # a page in each step
    monkeypatch.setattr("forerun.scheduler.scheduler.time", clock)
    monkeypatch.setattr("forerun.paging.disk.time", clock)
    monkeypatch.setattr("forerun.paging.disk._AT_ONCE", 1)
    with LLM(tiny_target, prefix_cache_dir=tmp_path, **PLAIN) as llm:
        run = worker_of(llm).run = mock.Mock(wraps=worker_of(llm).run)
        restored, _ = llm.generate([PROMPT, OTHER], SCORED)
    batches = [len(call.args[0].chunks) for call in run.call_args_list]
    assert batches[:6] == [1, 1, 1, 1, 1, 2]
    assert (restored.num_cached_tokens, restored.outputs[0].logprobs) == (96, expected[1])


_KILLED = """
import os, signal, sys, time
from forerun import LLM, SamplingParams
from forerun.checkpoints.cache import prefixes

def write(path, *pieces, whole=prefixes._write_privately):
    if path.name == "partial" and len(list(path.parent.glob("*.kv1"))) == 3:
        whole(path, pieces[0][:1000])
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.1)  # so that it is Python's exit that waits for the writer
    whole(path, *pieces)

prefixes._write_privately = write
llm = LLM(sys.argv[1], prefix_cache_dir=sys.argv[2], speculative_model=None)
llm.generate([%s], SamplingParams(max_tokens=1))
"""


@pytest.mark.slow
def test_a_kill_while_writing_loses_only_the_unwritten_pages(tiny_target, tmp_path, expected, caplog):
    ended = subprocess.run([sys.executable, "-c", _KILLED % PROMPT, tiny_target, tmp_path], check=False)
    assert ended.returncode == -signal.SIGKILL
    assert [answer(tiny_target, tmp_path) for _ in range(2)] == [(48, expected), (96, expected)]
    assert not list(tmp_path.glob("*/partial")) and not caplog.text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prefix_cache_dir": " "}, "prefix_cache_dir is empty"),
        ({"prefix_cache_dir": None, "prefix_cache_gb": 1}, "Name one in prefix_cache_dir"),
        ({"prefix_cache_gb": 0}, "prefix_cache_gb"),
        ({"prefix_cache_gb": float("nan")}, "prefix_cache_gb"),
        ({"enable_prefix_caching": False}, "enable_prefix_caching is false"),
        ({"tensor_parallel_size": 2}, "Drop that or tensor_parallel_size"),
        ({"speculative_async": True}, "Drop that or speculative_async"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(settings, cause):
    with pytest.raises(InputError, match=cause):
        EngineConfig(**{"model": "m", "prefix_cache_dir": "kept"} | settings)


def test_a_file_and_another_users_folder_are_refused(tiny_target, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"prefix_cache_dir is .*config.json, which cannot be used"):
        answer(tiny_target, tiny_target / "config.json")
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(InputError, match="belongs to another user"):
        PrefixFolder(tmp_path, 1)
