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
from forerun.ops.recording import Routing
from forerun.ops.state import Convolution, KeyValues, State
from forerun.ops.threads import available_threads, cgroup_quotas
from forerun.ops.torch_threads import set_own_torch_threads
from forerun.ops.types import QUANTIZATION_GROUP, RowSamplingParams
from forerun.paging.layout import PAGE_SLOTS, StateSlots
from forerun.runtime.batch import Guess, Segment, build_batch
from tests.ops.programs import Bound, parameters_of, record

KIND = KeyValues(kv_heads=2, head_dim=16)


def attend(weights, x):
    q, k, v = x.split(64, 32, 32)
    return weights.attend(q, weights.store(k, v, 16), 0.25)


def layer(weights, x):
    """It has every operation that is shared among threads in a way of its own."""
    x += attend(weights, weights.linear(weights.norm(x, "norm", 1e-5), "qkv", 128))
    mixed = weights.convolve(x, "convolution", 3).split(12, 12, 32, 4, 4)
    x += weights.linear(weights.recur(*mixed, 6, ("rate_bias", "step_bias")), "out", 64)
    return x + weights.experts(x, weights.route(x, "router", 4, 2), 100, "swiglu")


def make_pass(ops):
    bound, start = (
        Bound(ops, record(layer, 64), "bfloat16", torch.float16),
        torch.randn(130, 64, generator=torch.Generator().manual_seed(0)),
    )
    return lambda: bound(start, Segment(range(9), 0, [0] * 130, state=StateSlots(0))).numpy().tobytes()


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
    pages = CpuOps().new_pages(KIND, 2, 4096, torch.float16)
    mappings = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    for address in (pages.keys.data_ptr(), pages.values.data_ptr()):
        [flags] = [flags for start, end, flags in mappings if int(start, 16) <= address < int(end, 16)]
        assert "nh" in flags.split()


def test_a_cache_that_the_system_will_not_reserve_is_refused():
    with pytest.raises(ModelError, match="gpu_memory_utilization"):
        CpuOps().new_pages(KeyValues(1, 16), 2**10, 2**40, torch.float16)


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
        assert on_a_new_thread(lambda: set_own_torch_threads(1), torch.get_num_threads) == 1
        assert on_a_new_thread(torch.get_num_threads) == 3
    finally:
        on_a_new_thread(lambda: torch.set_num_threads(usual))


def test_the_environment_sets_the_thread_count(monkeypatch):
    monkeypatch.setenv("FORERUN_NUM_THREADS", "5")
    assert available_threads() == 5
    for bad in ("0", "-1", "many"):
        monkeypatch.setenv("FORERUN_NUM_THREADS", bad)
        with pytest.raises(InputError, match="FORERUN_NUM_THREADS"):
            available_threads()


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
    ("storage", "weight"),
    [("float16", 1e5), ("int8", 1e8), ("int4", torch.nan), ("int8", torch.nan), ("int4", torch.inf)],
)
def test_a_weight_that_the_storage_cannot_hold_is_refused(storage, weight):
    matrix = torch.randn(40, 40)
    matrix[39, 35] = weight
    with pytest.raises(ModelError, match=f"{storage} cannot hold"):
        CpuOps().pack([matrix], storage)


def test_a_float16_cache_saturates():
    bound = Bound(CpuOps(), record(attend, 128), dtype=torch.float16)
    assert bound(torch.full((1, 128), 1e6), Segment([0], 0, [0])).unique().tolist() == [65504]


def test_int4_keeps_each_groups_largest_weight_exact():
    ops, matrix = CpuOps(), torch.randn(64, 32).bfloat16()
    kept = ops.embed(ops.pack([matrix], "int4"), torch.arange(64))
    largest = matrix.abs().argmax(1, keepdim=True)
    assert torch.equal(kept.gather(1, largest), matrix.gather(1, largest).float())


@pytest.mark.parametrize(
    "change",
    [
        {"page_table": [[12]]},
        {"page_table": [[-1]]},
        {"slots": [0, 16]},
        {"slots": [-1, 1]},
        {"slots": [0]},
        {"prefixes": [1, 17]},
        {"prefixes": [0, 2]},
        {"masks": [0, 1 << 20]},
        {"starts": [0, 3]},
        {"starts": [0, 1, 2]},
        {"states": [[3, -1, -1, -1]]},
        {"states": [[0, 5, -1, -1]]},
        {"states": [[0, -1, 5, 1]]},
        {"states": [[0, -1, -1, 1]]},
        {"states": [[0]]},
        {"masks": [1, 0]},
    ],
    ids=str,
)
def test_a_batch_that_points_outside_its_memory_is_refused(change):
    bound, x = Bound(CpuOps(), record(layer, 64)), [torch.zeros(2, 64)]
    batch = build_batch([Segment([1], 0, [0, 0], state=StateSlots(0))])
    bound.replay.run(x, batch, bound.state)
    batch = batch.replace(**{name: torch.tensor(value) for name, value in change.items()})
    with pytest.raises(ValueError):
        bound.replay.run(x, batch, bound.state)


def test_wrong_shapes_indices_and_dtypes_are_refused():
    ops, x, segment = CpuOps(), torch.zeros(1, 64), Segment([1], 0, [0], state=StateSlots(0))
    matrix, bound, kind = ops.pack([torch.zeros(64, 64)], "float32"), Bound(ops, record(layer, 64)), Convolution(64, 3)
    pages, states = bound.state.pages[KIND], bound.state.recurrent[kind]

    def run_with(pages=pages, states=states):
        bound.replay.run([x], build_batch([segment]), State({KIND: pages}, bound.state.recurrent | {kind: states}))

    def bind_misfit():
        program = record(lambda weights, x: weights.linear(x, "matrix", 8), 64)
        parameters = parameters_of(program, ops)
        ops.bind(program, dataclasses.replace(parameters, matrices=dict.fromkeys(parameters.matrices, matrix)))

    experts = Bound(ops, record(lambda w, x, chosen: w.experts(x, Routing(chosen.columns, 2), 4, "swiglu"), 1, 2))
    calls = [
        lambda: ops.embed(matrix, torch.tensor([64])),
        lambda: ops.embed(matrix, torch.tensor([-1])),
        lambda: Bound(ops, record(lambda w, x: w.embed("table", 5, 1), 1))(x[:, :1], Segment([0], 0, [5])),
        lambda: ops.linear(torch.zeros(1, 63), matrix),
        lambda: ops.pack([torch.zeros(2, 8), torch.zeros(2, 9)], "int8"),
        lambda: ops.pack([torch.zeros(2, 8)], "int8", bias=torch.zeros(3)),
        bind_misfit,
        lambda: bound(x),
        lambda: bound(x, segment._replace(text=[], guesses=[Guess(0, -(1 << 63))])),
        lambda: run_with(pages=ops.new_pages(KeyValues(1, 16), 1, 2, torch.float32)),
        lambda: run_with(pages=ops.new_pages(KIND, 0, 2, torch.float32)),
        lambda: run_with(states=ops.new_states(Convolution(64, 2), 1, 1, 0)),
        lambda: experts(torch.tensor([[0, 2, 1.0]])),
        lambda: ops.move(pages, [192], [0]),
        lambda: ops.move(pages, [0, 1], [2]),
        lambda: ops.advance(kind, states, StateSlots(3), 0, [0]),
        lambda: ops.advance(kind, states, StateSlots(0), 0, [63]),
        lambda: ops.sample(x, []),
        lambda: ops.sample(x, [RowSamplingParams()], count=0),
        lambda: ops.sample(x, [RowSamplingParams(torch.nan)]),
    ]
    run_with()
    for call in calls:
        with pytest.raises(ValueError):
            call()
    with pytest.raises(TypeError):
        ops.linear(x.double(), matrix)


def test_strided_and_empty_rows_work():
    ops = CpuOps()
    weights, x = ops.pack([torch.randn(64, 64)], "float32"), torch.randn(3, 128)[:, ::2]
    assert torch.equal(ops.linear(x, weights), ops.linear(x.contiguous(), weights))
    assert ops.linear(torch.zeros(0, 64), weights).shape == (0, 64)
    assert ops.sample(torch.zeros(0, 64), []).tokens.shape == (0, 1)
