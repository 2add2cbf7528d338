"""What can be checked of a large machine on a small one: counts of items and of cache lines, and made-up topologies."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from forerun.ops import topology
from forerun.ops.cpu import CpuOps, _core, backend
from forerun.ops.cpu.seats import Seat, seats_for
from forerun.ops.cpu.thread_count import candidate_counts, fastest_count, time_counts
from forerun.ops.topology import Core, linux_cores
from forerun.ops.types import RowSamplingParams
from tests.core_jobs import record_jobs
from tests.ops.programs import Bound, record

MB = 1 << 20
LAPTOP = [Core(frozenset([2 * i, 2 * i + 1])) for i in range(6)] + [
    Core(frozenset([cpu]), efficiency=True) for cpu in range(12, 20)
]
SERVER = [Core(frozenset([i, i + 64]), node=i // 32) for i in range(64)]


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_intels_efficiency_cores_and_hardware_threads_are_told_apart(tmp_path):
    lists = {cpu: f"{cpu & ~1}-{cpu | 1}" if cpu < 12 else cpu for cpu in range(20)}
    files = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in lists.items()}
    write_tree(tmp_path, files | {"cpu_atom/cpus": "12-15,16,17-19"})
    assert linux_cores(range(20), tmp_path) == LAPTOP
    assert linux_cores({1, 2, 3}, tmp_path) == [Core(frozenset([1])), Core(frozenset([2, 3]))]


def test_arms_little_cores_are_known_by_their_capacity_and_nodes_by_their_links(tmp_path):
    for cpu, capacity in enumerate([400, 400, 870, 1024]):
        write_tree(tmp_path / f"system/cpu/cpu{cpu}", {"cpu_capacity": capacity, f"node{cpu % 2}/cpulist": ""})
    found = linux_cores(range(4), tmp_path)
    assert [(core.node, core.efficiency) for core in found] == [(0, True), (1, True), (0, False), (1, False)]


def test_a_mac_is_asked_for_its_performance_cores_and_no_thread_is_pinned(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.setattr(subprocess, "run", lambda words, **_: subprocess.CompletedProcess(words, 0, "6\n"))
    cores = topology.allowed_cores()
    assert candidate_counts(10, cores) == [10, 6]
    assert seats_for(10, cores) == [Seat()] * 10


def test_with_a_thread_for_every_core_the_first_are_pinned_to_the_performance_cores():
    assert seats_for(14, LAPTOP) == [Seat(tuple(range(12)))] * 6 + [Seat(tuple(range(12, 20)))] * 8


@pytest.mark.parametrize("threads", [1, 6, 13, 15])
def test_with_cores_to_spare_or_too_few_no_thread_is_pinned(threads):
    assert seats_for(threads, LAPTOP) == [Seat()] * threads


def test_fewer_threads_than_cores_use_every_node_and_may_run_on_all_of_its_cores():
    first, second = (tuple([*range(start, start + 32), *range(start + 64, start + 96)]) for start in (0, 32))
    assert seats_for(8, SERVER) == [Seat(first, 0)] * 4 + [Seat(second, 1)] * 4


def test_no_thread_is_held_on_one_core_while_its_equals_may_be_free():
    assert seats_for(32, SERVER[:32]) == [Seat()] * 32
    assert all(len(seat.cpus) == 64 for threads in range(1, 65) for seat in seats_for(threads, SERVER))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or len(topology.allowed_cores()) < 2, reason="needs two cores and Linux")
def test_the_workers_take_their_seats_and_the_caller_is_left_as_it_was():
    script = """
import os, time, torch
from forerun.ops.cpu import CpuOps, backend
first, second, *_ = backend.allowed_cores()
before = os.sched_getaffinity(0)
backend.allowed_cores = lambda: [first._replace(efficiency=False), second._replace(node=first.node, efficiency=True)]
CpuOps(threads=2).pack([torch.zeros(128, 1024)], "int4")
def is_seated():
    return any(os.sched_getaffinity(int(task)) == second.cpus for task in os.listdir("/proc/self/task"))
deadline = time.monotonic() + 120
while not is_seated() and time.monotonic() < deadline:
    time.sleep(0.01)
assert is_seated() and os.sched_getaffinity(0) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_matrix_is_divided_among_the_nodes_of_its_readers_at_the_borders_of_huge_pages():
    seats = [Seat(node=0)] * 3 + [Seat(node=1)]
    assert _core.node_offsets(64 * MB, 32 * MB, 0, 32 * MB, seats) == [(0, 24 * MB, 0), (24 * MB, 32 * MB, 1)]
    assert _core.node_offsets(65 * MB, 32 * MB, 0, 32 * MB, seats) == [(MB, 25 * MB, 0), (25 * MB, 33 * MB, 1)]
    assert _core.node_offsets(64 * MB, 8 * MB, 24 * MB, 32 * MB, seats) == [(0, 8 * MB, 1)]  # the end of its job
    assert _core.node_offsets(64 * MB + 4096, MB, 0, MB, seats) == []  # its huge page goes with an earlier matrix
    assert _core.node_offsets(64 * MB, 32 * MB, 0, 32 * MB, [Seat()] * 4) == []


def test_a_node_or_a_core_that_the_system_refuses_changes_no_result(monkeypatch):
    def product(ops):
        bound = Bound(ops, record(lambda weights, x: weights.linear(x, "matrix", 2048), 1024))
        return bound(torch.ones(2, 1024))

    expected = product(CpuOps(threads=1))
    monkeypatch.setattr(backend, "allowed_cores", lambda: [Core(frozenset([900 + i]), node=i) for i in range(2)])
    assert torch.equal(product(CpuOps(threads=2)), expected)


@pytest.mark.parametrize(
    ("most", "cores", "counts"),
    [(14, LAPTOP, [14, 6]), (4, LAPTOP, [4]), (64, SERVER, [64, 32]), (8, SERVER, [8]), (8, LAPTOP[6:], [8])],
)
def test_only_counts_that_might_win_are_timed(most, cores, counts):
    assert candidate_counts(most, cores) == counts


def test_fewer_threads_are_chosen_only_for_a_clear_gain():
    assert fastest_count({14: 1.0, 6: 0.95}) == 14
    assert fastest_count({64: 1.0, 32: 0.8}) == 32


def test_each_candidate_is_timed():
    seconds = time_counts(CpuOps().isa, [2, 1], topology.allowed_cores())
    assert list(seconds) == [2, 1] and min(seconds.values()) > 0


def test_a_small_job_wakes_few_threads_and_each_looks_at_few_others():
    ops = CpuOps(threads=64)
    small, large = (ops.pack([torch.zeros(outputs, 576)], "int4") for outputs in (576, 8192))
    x = torch.ones(1, 576)
    [job], _ = record_jobs(ops, lambda: ops.linear(x, small))
    assert job.threads <= 8
    [job], looks = record_jobs(ops, lambda: ops.linear(x, large))
    assert job.threads == 64 and looks <= 64 * 8  # a scan of all by all would take 64 * 63


@pytest.mark.parametrize(
    "draw",
    [
        RowSamplingParams(),
        RowSamplingParams(0.8),
        RowSamplingParams(0.8, top_p=0.9),
        RowSamplingParams(0.8, top_k=20, min_p=0.01),
    ],
)
def test_one_row_of_logits_is_sampled_by_many_threads_with_one_result(draw):
    logits, ops = 3 * torch.randn(1, 128256, generator=torch.Generator().manual_seed(0)), CpuOps(threads=16)
    jobs, _ = record_jobs(ops, lambda: ops.sample(logits, [draw], 5))
    np.testing.assert_equal(ops.sample(logits, [draw], 5), CpuOps(threads=1).sample(logits, [draw], 5))
    assert jobs[0].threads == 16
    assert (jobs[-1].threads == 16) == (draw.temperature > 0 and not draw.top_k)  # where many logits can win


def test_packing_takes_no_turn_on_the_threads_that_run_passes():
    ops = CpuOps(threads=2)
    jobs, _ = record_jobs(ops, lambda: ops.pack([torch.zeros(512, 512)], "int4"))
    assert jobs == []
