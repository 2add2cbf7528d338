import pytest

from forerun import InputError, ModelError
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.parallel.placement import divide_cores, divide_gpus, numa_nodes
from forerun.runtime.spec import read_spec
from forerun.startup import budget


def machine(*nodes):
    return [[frozenset([cpu]) for cpu in node] for node in nodes]


def layout(placements):
    return [(placement.threads, sorted(placement.cpus)) for placement in placements]


def test_ranks_get_disjoint_cores_and_equal_threads():
    assert layout(divide_cores(2, False, machine(range(5)), 5)) == [(2, [0, 1]), (2, [2, 3, 4])]


def test_no_rank_straddles_numa_nodes():
    nodes = machine([0, 2, 4, 6], [1, 3, 5, 7])
    assert layout(divide_cores(2, True, nodes, 8)) == [(2, [0, 2, 4, 6]), (2, [1, 3]), (2, [5, 7])]


def test_a_quota_limits_the_threads_of_all_ranks_together():
    assert [placement.threads for placement in divide_cores(2, False, machine(range(64)), 4)] == [2, 2]


def test_with_too_few_cores_ranks_share_them_with_a_warning(caplog):
    assert layout(divide_cores(4, False, machine([0, 1]), 2)) == [(1, [])] * 4
    assert "4 processes share 2 cores" in caplog.text


def test_a_system_without_affinity_still_divides_its_threads():
    assert layout(divide_cores(2, True, [], 8)) == [(3, []), (3, []), (2, [])]


def test_hardware_threads_of_one_core_stay_together(tmp_path):
    for cpu in range(4):
        (tmp_path / f"cpu{cpu}/node{cpu % 2}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology").mkdir()
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 2},{cpu % 2 + 2}\n")
    assert numa_nodes({0, 1, 2, 3}, tmp_path) == [[{0, 2}], [{1, 3}]]


def test_each_rank_and_the_drafter_get_a_gpu_or_are_refused():
    assert [placement.device for placement in divide_gpus(2, True, 4)] == ["cuda:0", "cuda:1", "cuda:2"]
    with pytest.raises(InputError, match="needs 4 GPUs, but this machine shows 2"):
        divide_gpus(4, False, 2)


def test_ranks_in_one_memory_share_one_budget(tiny_target):
    spec = read_spec(Checkpoint.open(tiny_target))
    config = EngineConfig(model="tiny", tensor_parallel_size=2, num_gpu_blocks_override=1)
    memory = budget.Memory(1 << 40, budget._WORKSPACE + spec.weight_bytes("float32") * 3 // 4)
    budget.Budget(config, spec, "float32", memory)
    with pytest.raises(ModelError, match="does not fit"):
        budget.Budget(config, spec, "float32", memory._replace(ranks=2))
