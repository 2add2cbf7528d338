"""What is particular to the C++ core: its threads, and its checks on whatever indexes memory."""

import dataclasses
import multiprocessing
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from forerun.errors import InputError, ModelError
from forerun.ops import create_ops
from forerun.ops.cpu import CpuOps, _core
from forerun.ops.cpu.threads import cgroup_quotas, default_threads, keep_torch_serial
from forerun.ops.types import QUANTIZATION_GROUP, Attention, Block, Draw, Norm
from forerun.runtime.batch import Segment, build_batch
from forerun.step import PAGE_SLOTS

ATTENTION = Attention(heads=4, kv_heads=2, head_dim=16, scale=0.25)


def make_block(ops):
    generator = torch.Generator().manual_seed(0)

    def matrix(outputs, inputs):
        return ops.pack([torch.randn(outputs, inputs, generator=generator) * 0.1], "bfloat16")

    norm = Norm(torch.ones(64), 1e-5)
    return Block(norm, matrix(128, 64), ATTENTION, matrix(64, 64), norm, matrix(300, 64), matrix(64, 300))


def make_pass(ops):
    run, pages = ops.stack([make_block(ops)]), ops.new_pages(1, 9, 2, 16, torch.float16)
    start, batch = torch.arange(130 * 64.0).sin().view(130, 64), build_batch([Segment(range(9), 0, [0] * 130)])

    def one_pass():
        run(x := start.clone(), pages, batch, range(1))
        return x.numpy().tobytes()

    return one_pass


def test_the_core_shares_the_contracts_constants():
    assert (_core.GROUP, _core.PAGE_SLOTS) == (QUANTIZATION_GROUP, PAGE_SLOTS)


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_the_thread_count_does_not_change_the_bits(threads):
    expected, one_pass = make_pass(CpuOps(threads=1))(), make_pass(CpuOps(threads=threads))
    assert all(one_pass() == expected for _ in range(20))
    time.sleep(0.05)  # the threads fall asleep
    assert one_pass() == expected


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").is_dir(), reason="needs transparent huge pages")
def test_the_cache_is_kept_out_of_huge_pages_whatever_the_hosts_setting():
    pages = CpuOps().new_pages(2, 4096, 2, 16, torch.float16)
    mappings = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    for address in (pages.keys.data_ptr(), pages.values.data_ptr()):
        [flags] = [flags for start, end, flags in mappings if int(start, 16) <= address < int(end, 16)]
        assert "nh" in flags.split()


def test_a_cache_that_the_system_will_not_reserve_is_refused():
    with pytest.raises(ModelError, match="gpu_memory_utilization"):
        CpuOps().new_pages(2**10, 2**40, 1, 16, torch.float16)


def test_python_threads_may_call_at_once():
    passes = [make_pass(CpuOps(threads=2)) for _ in range(3)]
    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(lambda one_pass: {one_pass() for _ in range(30)}, passes))
    assert results == [{passes[0]()}] * 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_pass_can_run_its_own():
    ops = CpuOps(threads=2)
    ours, theirs, stop = make_pass(ops), make_pass(ops), threading.Event()
    expected = ours()

    def keep_busy():
        while not stop.is_set():
            theirs()

    busy = threading.Thread(target=keep_busy)
    busy.start()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(ours() != expected), daemon=True)
    child.start()
    stop.set()
    busy.join()
    child.join(600)
    assert child.exitcode == 0


def test_pytorch_turns_serial_on_the_calling_thread_only():
    def on_a_new_thread(*calls):
        with ThreadPoolExecutor(1) as executor:
            return [executor.submit(call).result() for call in calls][-1]

    usual = on_a_new_thread(torch.get_num_threads)
    on_a_new_thread(lambda: torch.set_num_threads(3))
    try:
        assert on_a_new_thread(keep_torch_serial, torch.get_num_threads) == 1
        assert on_a_new_thread(torch.get_num_threads) == 3
    finally:
        on_a_new_thread(lambda: torch.set_num_threads(usual))


def test_the_environment_sets_the_thread_count(monkeypatch):
    monkeypatch.setenv("FORERUN_NUM_THREADS", "5")
    assert default_threads() == 5
    for bad in ("0", "-1", "many"):
        monkeypatch.setenv("FORERUN_NUM_THREADS", bad)
        with pytest.raises(InputError, match="FORERUN_NUM_THREADS"):
            default_threads()


def test_quotas_are_found_in_both_cgroup_versions_and_in_ancestors(tmp_path):
    files = {
        "membership": "4:memory:/a\n3:cpu,cpuacct:/a\n0::/a/b",
        "cpu/a/cpu.cfs_quota_us": "300000",
        "cpu/a/cpu.cfs_period_us": "100000",
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "a/b/cpu.max": "max 100000",
        "a/cpu.max": "250000 100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_quotas(tmp_path, tmp_path / "membership")) == [3, 2.5]


def test_without_the_core_auto_warns_once_and_cpu_is_refused(monkeypatch, caplog):
    assert (create_ops().name, create_ops("reference").name) == ("cpu", "reference")
    monkeypatch.setitem(sys.modules, "forerun.ops.cpu", None)
    assert [create_ops().name, create_ops().name] == ["reference", "reference"]
    assert caplog.text.count("much slower") == 1
    with pytest.raises(InputError, match="Install GCC or Clang"):
        create_ops("cpu")


def test_an_unknown_instruction_set_is_refused_with_the_choices():
    with pytest.raises(InputError, match="generic"):
        CpuOps("mmx")


@pytest.mark.parametrize(
    ("storage", "weight"), [("float16", 1e5), ("int8", 1e8), ("int4", 1e30), ("int8", torch.nan), ("int4", torch.inf)]
)
def test_a_weight_that_the_storage_cannot_hold_is_refused(storage, weight):
    matrix = torch.randn(40, 40)
    matrix[39, 35] = weight
    with pytest.raises(ModelError, match=f"{storage} cannot hold"):
        CpuOps().pack([matrix], storage)


def test_a_float16_cache_saturates():
    ops = CpuOps()
    pages, batch = ops.new_pages(1, 1, 2, 16, torch.float16), build_batch([Segment([0], 0, [0])])
    assert ops.attend(torch.full((1, 128), 1e6), ATTENTION, pages, 0, batch).unique().tolist() == [65504]


def test_int4_keeps_each_groups_largest_weight_exact():
    ops, matrix = CpuOps(), torch.randn(64, 32).bfloat16()
    kept = ops.embed(ops.pack([matrix], "int4"), torch.arange(64))
    largest = matrix.abs().argmax(1, keepdim=True)
    assert torch.equal(kept.gather(1, largest), matrix.gather(1, largest).float())


@pytest.mark.parametrize(
    "change",
    [
        {"page_table": [[2]]},
        {"page_table": [[-1]]},
        {"slots": [0, 16]},
        {"slots": [-1, 1]},
        {"slots": [0]},
        {"prefixes": [1, 17]},
        {"prefixes": [0, 2]},
        {"masks": [0, 1 << 20]},
        {"starts": [0, 3]},
        {"starts": [0, 1, 2]},
    ],
    ids=str,
)
def test_a_batch_that_points_outside_its_memory_is_refused(change):
    ops = CpuOps()
    pages, batch = ops.new_pages(1, 2, 2, 16, torch.float32), build_batch([Segment([1], 0, [0, 0])])
    batch = dataclasses.replace(batch, **{name: torch.tensor(value) for name, value in change.items()})
    with pytest.raises(ValueError):
        ops.attend(torch.zeros(2, 128), ATTENTION, pages, 0, batch)
    with pytest.raises(ValueError):
        ops.stack([make_block(ops)])(torch.zeros(2, 64), pages, batch, range(1))


def test_wrong_shapes_indices_and_dtypes_are_refused():
    ops = CpuOps()
    block, x = make_block(ops), torch.zeros(1, 64)
    pages, batch = ops.new_pages(1, 2, 2, 16, torch.float32), build_batch([Segment([1], 0, [0])])
    calls = [
        lambda: ops.embed(block.out, torch.tensor([64])),
        lambda: ops.embed(block.out, torch.tensor([-1])),
        lambda: ops.linear(torch.zeros(1, 63), block.out),
        lambda: ops.linear(x, block.out, Norm(torch.ones(3), 1e-5)),
        lambda: ops.linear(x, block.out, add_to=torch.zeros(2, 64)),
        lambda: ops.pack([torch.zeros(2, 8), torch.zeros(2, 9)], "int8"),
        lambda: ops.pack([torch.zeros(2, 8)], "int8", bias=torch.zeros(3)),
        lambda: ops.attend(x, ATTENTION, pages, 0, batch),
        lambda: ops.attend(torch.zeros(1, 128), ATTENTION, pages, 1, batch),
        lambda: ops.attend(torch.zeros(1, 128), ATTENTION, ops.new_pages(1, 2, 1, 16, torch.float32), 0, batch),
        lambda: ops.move(pages, [32], [0]),
        lambda: ops.move(pages, [0, 1], [2]),
        lambda: ops.choose(x, []),
        lambda: ops.choose(x, [Draw()], count=0),
        lambda: ops.choose(x, [Draw(torch.nan)]),
        lambda: ops.stack([block])(x, pages, batch, range(2)),
        lambda: ops.stack([block])(torch.zeros(1, 32), pages, batch, range(1)),
        lambda: ops.stack([dataclasses.replace(block, down=block.out)])(x, pages, batch, range(1)),
    ]
    for call in calls:
        with pytest.raises(ValueError):
            call()
    with pytest.raises(TypeError):
        ops.linear(x, block.out, add_to=x.double())


def test_strided_and_empty_rows_work():
    ops = CpuOps()
    weights, x, total = make_block(ops).out, torch.randn(3, 128)[:, ::2], torch.zeros(3, 128)
    ops.linear(x, weights, add_to=total[:, 64:])
    assert torch.equal(total[:, 64:], ops.linear(x.clone(), weights))
    assert ops.linear(torch.zeros(0, 64), weights).shape == (0, 64)
    assert ops.choose(torch.zeros(0, 64), []) == []
