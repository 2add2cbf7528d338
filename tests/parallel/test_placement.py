import pytest

from forerun import InputError, ModelError
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.ops.topology import Core
from forerun.parallel.placement import divide_cores, divide_gpus
from forerun.runtime.spec import read_spec
from forerun.startup import budget


def machine(*nodes):
    return [Core(frozenset([cpu]), number) for number, node in enumerate(nodes) for cpu in node]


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
    assert layout(divide_cores(2, True, [Core(frozenset())] * 8, 8)) == [(3, []), (3, []), (2, [])]


def test_under_a_quota_the_drafter_is_not_pinned_to_a_core_that_another_engine_would_choose_too():
    placements = divide_cores(1, True, machine(range(64)), 4)
    assert layout(placements) == [(3, list(range(48))), (1, list(range(48, 64)))]


def test_each_rank_gets_its_share_of_the_performance_cores():
    cores = [Core(frozenset([cpu]), 0, efficiency=cpu >= 4) for cpu in range(12)]
    assert layout(divide_cores(2, False, cores, 12)) == [(6, [0, 1, 4, 5, 6, 7]), (6, [2, 3, 8, 9, 10, 11])]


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
