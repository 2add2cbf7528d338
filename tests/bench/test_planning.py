import json
import math
from dataclasses import replace

import pytest
from pytest import approx

from forerun.bench.costs import Gains, StepCosts
from forerun.bench.planning.capacity import Demand, size_fleet
from forerun.bench.planning.roofline import Guessing, Hardware, estimate
from forerun.bench.planning.simulation import Arrival, Lengths, simulate
from forerun.bench.report import Replica
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.errors import InputError, ModelError
from forerun.runtime.spec import read_spec
from tests.families.cases import config_of

# Ten rows are free, and each takes 10 ms after that.
REPLICA = Replica(
    backend="cpu",
    pages=1000,
    max_model_len=2000,
    max_num_seqs=8,
    max_num_batched_tokens=256,
    prefix_caching=True,
    costs=StepCosts([10], [0.1]),
    gains=Gains([1, 8], [3, 3], [1.5, 1.5]),
)
DEMAND = Demand(tokens_per_day=1e7, peak_factor=2, lengths=Lengths(4, 12), first_token_limit=1, price_per_hour=2)


@pytest.mark.parametrize(("speculate", "seconds"), [(False, 3 + 30 * 0.1), (True, 3 + 10 * 0.15)])
def test_a_lone_request_takes_the_sum_of_its_steps(speculate, seconds):
    outcome = simulate(REPLICA, speculate, [Arrival(5, [1] * 300, 31)])
    assert (outcome.first_token.median, outcome.seconds) == (approx(3), approx(seconds))


def test_a_queue_of_one_server_waits_as_pollaczek_and_khinchine_say():
    replica = replace(REPLICA, max_num_seqs=1)
    arrivals = [each._replace(prompt=[1], answer_tokens=1) for each in Lengths(1, 1).arrivals(rate=8, count=20_000)]
    # For constant service at a load of 0.8, 1% wait for more than about 10.4 times it.
    assert simulate(replica, False, arrivals).first_token.p99 == approx(0.1 + 1.04, rel=0.2)


@pytest.mark.parametrize(("backend", "steps"), [("cpu", 11), ("cuda", 2)])
def test_beside_a_stream_a_gpu_reads_a_prompt_in_larger_chunks(backend, steps):
    replica = replace(REPLICA, backend=backend, costs=StepCosts([256], [1]))
    outcome = simulate(replica, False, [Arrival(0, [1], 50), Arrival(1, [2] * 500, 1)])
    assert outcome.first_token.median == (1 + steps) / 2


def test_a_shared_opening_is_read_once():
    arrivals = Lengths(prompt=1000, answer=2, shared=992).arrivals(math.inf, 20)
    cached, cold = (simulate(replace(REPLICA, prefix_caching=on), False, arrivals).seconds for on in (True, False))
    assert (cached, cold) == (approx(12, rel=0.1), approx(200, rel=0.05))


def test_no_more_requests_run_at_once_than_there_are_slots_of_state():
    arrivals = [Arrival(0, [number], 10) for number in range(8)]
    assert simulate(REPLICA, False, arrivals).seconds == approx(1)
    assert simulate(replace(REPLICA, states=2, saved_states=6), False, arrivals).seconds == approx(4)


def test_sliding_layers_give_their_pages_back():
    arrivals = [Arrival(0, [number], 400) for number in range(4)]
    sliding = replace(REPLICA, costs=StepCosts([10], [0.1], window=32), window_pages=20)
    assert simulate(sliding, False, arrivals).seconds == approx(40)
    assert simulate(replace(sliding, window_pages=6), False, arrivals).seconds > 70


def test_the_fleet_is_the_smallest_that_keeps_the_limit():
    fleet = size_fleet(REPLICA, False, DEMAND)
    assert fleet.yearly_cost == fleet.replicas * 2 * 24 * 365
    assert fleet.at_peak.first_token.p99 <= 1
    with_one_less = DEMAND.lengths.arrivals(DEMAND.peak_rate / (fleet.replicas - 1), 300)
    assert simulate(REPLICA, False, with_one_less).first_token.p99 > 1
    assert size_fleet(REPLICA, True, DEMAND).replicas < fleet.replicas


def test_a_limit_that_only_speculation_can_keep():
    demand = replace(DEMAND, token_limit=0.09)
    assert size_fleet(REPLICA, False, demand) == "even on an idle replica each later token takes 0.1 s"
    assert size_fleet(REPLICA, True, demand).replicas > 0


def test_requests_that_a_replica_cannot_hold_are_refused():
    with pytest.raises(InputError, match="3,015 tokens, but a replica holds 2,000"):
        size_fleet(REPLICA, False, replace(DEMAND, lengths=Lengths(2000, 10)))


def llama_70b(**settings):
    spec = read_spec(Checkpoint.open_dummy("llama-3-70b"))
    return estimate(EngineConfig(model="llama-3-70b", **settings), spec, Hardware.parse("H100"), Guessing(0.8, 0), 500)


def test_the_roofline_reads_the_weights_once_and_speculation_fades_with_the_batch():
    replica = llama_70b(tensor_parallel_size=4, max_num_seqs=256)
    assert replica.costs.step([(1, 0)]) == approx(139e9 / (4 * 3350e9 * 0.75), rel=0.01)
    assert replica.costs.step([(1000, 0)]) == approx(1000 * 139e9 / (4 * 989e12 * 0.5), rel=0.02)
    assert replica.gains.at(1) == (approx((1 - 0.8**9) / 0.2), approx(1, rel=0.01))
    assert replica.gains.at(256) == (1, 1)


def test_weights_that_do_not_fit_are_named_with_the_way_out():
    with pytest.raises(ModelError, match=r"141\.1 GB.*72\.0 GB.*at least 2"):
        llama_70b()
    assert llama_70b(quantization="int4").pages > 0


@pytest.fixture
def estimated(tmp_path):
    """On a device that reads a byte a second, and whose arithmetic is all but free."""

    def replica(family, memory=1e9, **changes):
        (tmp_path / "config.json").write_text(json.dumps(config_of(family, dtype="float32", **changes)))
        spec, config = read_spec(Checkpoint.open_dummy(str(tmp_path))), EngineConfig(model=family)
        return estimate(config, spec, Hardware("device", memory, 1, 1e6), Guessing(), 100)

    return replica


def test_the_roofline_charges_more_rows_for_more_experts(estimated):
    costs = estimated("granitemoe").costs
    expert = 2 * 3 * 72 * 44 * 4  # in both layers; each row chooses two of five
    assert costs.step([(2, 0)]) - costs.step([(1, 0)]) == approx(expert * 2 * 3 / 5, rel=1e-3)
    assert costs.step([(64, 0)]) - costs.step([(1, 0)]) == approx(expert * 3, rel=1e-3)


def test_the_roofline_reads_only_the_keys_in_a_window(estimated):
    costs = estimated("mistral", sliding_window=50).costs
    token = 2 * 2 * 2 * 12 * 4  # layers, keys and values, heads
    assert [costs.step([(1, n)]) - costs.step([(1, 0)]) for n in (20, 400)] == approx(
        [20 * token, 50 * token], rel=1e-3
    )


def test_the_roofline_counts_the_memory_and_the_traffic_of_recurrent_state(estimated):
    replica = estimated("qwen3_5", linear_key_head_dim=512, linear_value_head_dim=512)
    state = 4 * 6 * 512 * 512
    assert 1 < replica.most_running == replica.states < 1e9 / (4 * state) < replica.max_num_seqs
    assert replica.costs.step([(1, 0)] * 2) - replica.costs.step([(2, 0)]) == approx(2 * state, rel=0.02)
