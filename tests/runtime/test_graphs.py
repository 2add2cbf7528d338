"""Passes through graphs, against eager ones."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.ops.cpu import CpuOps
from forerun.ops.cuda.graphs import CudaGraphs
from forerun.ops.operations import Attend
from forerun.ops.state import State
from forerun.paging.layout import CacheSizes, StateSlots
from forerun.runtime.batch import Guess, Segment, build_batch
from forerun.runtime.cache import KVCache
from forerun.runtime.loader import stand_in
from forerun.runtime.model import Model
from forerun.runtime.runner import Runner
from forerun.runtime.spec import Storages, read_spec
from forerun.startup.check_model import WINDOW, check_spec, usual_branches
from tests.graphs import QueueingPlatform, Replays
from tests.tiny import write_tiny_model

PAGES = 9
SIZES = CacheSizes(PAGES, WINDOW, PAGES, states=PAGES, saved_states=1)
TREE = [Guess(5, 0b1), Guess(6, 0b10), Guess(7, 0b101)]


def every_operation(dtype):
    """A model with experts and with each kind of state."""
    return check_spec([branch for some in usual_branches(16).values() for branch in some], dtype, 256)


def build(spec, ops, quantization=None):
    return stand_in(spec, ops, Storages.of(spec.dtype, quantization), ops.device)


@pytest.fixture(scope="module")
def model():
    return build(every_operation("float32"), CpuOps())


def cache_of(model):
    cache = KVCache(model.ops, model.spec, SIZES, model.spec.dtype)
    for stored in held(cache):
        stored.fill_(torch.nan)
    return cache


def graphed(model, record, buckets, most_pages=4):
    """A runner of the same weights whose passes go through graphs."""
    ops = model.ops.with_graphs(CudaGraphs(model.ops.device, record, buckets, most_pages))
    model = Model(model.spec, ops, model.parameters)
    return Runner(model, cache_of(model))


def held(cache):
    """The parts of the state that sequences can hold."""
    pages = [stored[:, :PAGES] for each in cache.state.pages.values() for stored in (each.keys, each.values)]
    states = cache.state.recurrent.values()
    return pages + [stored[:, : PAGES + 1] for each in states for stored in (each.committed, each.records)]


def with_state(segment):
    return segment._replace(state=StateSlots(segment.pages[0]))


def same_bits(first, second):
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))


def test_padded_passes_give_the_bits_of_eager_ones_and_write_no_other_state(model):
    replays = Replays()
    graphs, eager = graphed(model, replays, (1, 4, 32)), Runner(model, cache_of(model))
    graphs.warm_up()
    for stored in held(graphs.cache):
        stored.fill_(torch.nan)
    passes = [
        ([Segment([3, 1], 0, range(20)), Segment([0], 0, [4, 5]), Segment([8], 0, [9])], [19, 22], 0),
        ([Segment([0], 2, [7])], [0], 2),
        ([Segment([3, 1, 5, 6], 20, [2], TREE)], [0, 1, 2, 3], 1),
        ([Segment([8], 1, [1]), Segment([2], 0, []), Segment([0], 3, [1, 2])], [0, 2], 1),
        ([Segment([page], 0, [page]) for page in (2, 4, 5, 7)], [], 1),
        ([Segment([3, 1], 21, [2], TREE), Segment([8], 2, [3])], [1, 4], 0),
        ([Segment([3, 1, 5, 6], 22, range(33))], [32], None),  # too many rows
        ([Segment([3, 1, 5, 6, 7], 55, [1])], [0], None),  # too many pages
    ]
    for segments, outputs, _ in passes:
        segments = [with_state(segment) for segment in segments]
        expected = eager.run([segment for segment in segments if segment.rows], outputs).logits
        assert torch.equal(graphs.run(segments, outputs).logits, expected)
        assert all(map(same_bits, held(graphs.cache), held(eager.cache)))
    assert replays.replayed == [graph for _, _, graph in passes if graph is not None]


def test_each_choice_of_hidden_states_gets_a_graph_when_it_is_first_asked_for(model):
    """So drafters that share a target, as in a benchmark, all run on graphs."""
    replays = Replays()
    graphs, eager = graphed(model, replays, (8,)), Runner(model, cache_of(model))
    for token, taps in enumerate([[0, 1], [1], [1], [0, 1]]):
        request = [with_state(Segment([0], 0, [token, 9, 4], TREE))], [2], taps, [1, 2, 5]
        assert torch.equal(graphs.run(*request).hidden, eager.run(*request).hidden)
    assert replays.replayed == [1, 0]


def test_a_stretch_of_layers_replays_on_new_inputs_and_with_its_state_wrapped_anew(model):
    replays = Replays()
    runners = graphed(model, replays, (8,)), Runner(model, cache_of(model))
    for rows in (7, 5, 8):
        x, batch = torch.randn(rows, model.spec.hidden_size), build_batch([with_state(Segment([2], 0, range(rows)))])
        ours, theirs = (
            each.model.run_layers(x, batch, State(each.cache.state.pages, each.cache.state.recurrent), range(1))
            for each in runners
        )
        assert torch.equal(ours, theirs)
    assert replays.replayed == [0, 0]


def test_a_cache_without_a_spare_page_is_never_padded(model):
    replays = Replays()
    runner = Runner(graphed(model, replays, (8,)).model, cache_of(model))
    runner.run([with_state(Segment([0], 0, [3]))], [0])
    assert not replays.graphs


def test_after_a_failed_capture_the_same_kernels_run_eagerly(model, caplog):
    stale = mock.Mock()
    record = mock.Mock(side_effect=[stale, RuntimeError("operation not permitted when stream is capturing")])
    graphs, eager = graphed(model, record, (1, 4, 8)), Runner(model, cache_of(model))
    graphs.warm_up()
    request = [with_state(Segment([0], 0, [3, 9, 4], TREE))], range(6)
    assert torch.equal(graphs.run(*request).logits, eager.run(*request).logits)
    assert not stale.called and caplog.text.count("not permitted when stream is capturing") == 1


def test_results_outlive_the_next_replay(model):
    def in_place(work):
        """As on a GPU, where a replay writes to the tensors that the capture gave."""
        graph = work.func.__self__
        (kept,) = graph.results
        return lambda: (work(), setattr(graph, "results", [kept.copy_(*graph.results)]))

    runner = graphed(model, in_place, (1,))
    batches = (build_batch([with_state(Segment([token], 0, [token]))]) for token in range(3))
    outputs = [runner.model.run(batch, runner.cache.state).output for batch in batches]
    assert len({tuple(output[0].tolist()) for output in outputs}) == 3


def test_where_work_is_queued_costs_come_from_whole_replays_that_touch_no_sequences_state(model, monkeypatch):
    replays = Replays()
    runner = graphed(model, replays, (32, 64, 96, 128))
    runner.model.ops.platform = QueueingPlatform()
    runner.measure()
    clock = mock.Mock(perf_counter=lambda: sum(1 + graph for graph in replays.replayed))  # a second for each 32 rows
    monkeypatch.setattr("forerun.runtime.timing.time", clock)
    cost = runner.measure()
    assert [cost.rows(rows) for rows in (1, 32, 33, 64, 128)] == pytest.approx([1, 1, 2, 2, 4])
    assert all(stored.isnan().all() for stored in held(runner.cache))


class OnlyOn(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def check(self, what, *values):
        devices = {leaf.device for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}
        assert devices <= {self.device}, f"{what} touches {devices}"

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        self.check(operation, arguments, options, result)
        return result


@pytest.mark.triton
@pytest.mark.parametrize(("family", "quantization"), [("qwen3", None), ("gpt2", "int4"), (None, None)])
def test_captured_work_reads_nothing_back_and_stays_on_its_device(
    triton_ops, tmp_path, monkeypatch, family, quantization
):
    """A fake tensor has no values, so reading one raises; so does any operation whose shape depends on one.

    The device is "meta", because a PyTorch built without CUDA cannot index even a fake tensor on "cuda".
    """
    device, launches = torch.device("meta"), []
    guard = OnlyOn(device)
    from forerun.ops.cuda.multiply import _multiply

    def launch(kernel, *arguments, grid, **options):
        guard.check(kernel.__name__, arguments)
        assert all(type(size) is int for size in grid)
        launches.append(kernel.__name__)

    def record(work):
        launches.clear()
        with guard:
            work()
        attends = [each for each in spec.body.operations if isinstance(each, Attend)]
        assert launches.count("_attend_near") == len(attends) >= 2
        assert launches.count("_attend_far") == sum(not each.selection for each in attends)
        for forbidden in (lambda: torch.ones(1, device=device).item(), lambda: torch.arange(3)):
            with guard, pytest.raises((AssertionError, RuntimeError)):
                forbidden()
        recorded.append(work)
        return work

    monkeypatch.setattr(type(_multiply), "run", launch)
    monkeypatch.setattr(
        "forerun.checkpoints.dummy.random_tensor",
        lambda _, shape, dtype, device: torch.empty(shape, dtype=dtype, device=device),
    )
    ops, recorded = type(triton_ops)(device), []
    spec = read_spec(Checkpoint.open(write_tiny_model(tmp_path, family))) if family else every_operation("bfloat16")
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = build(spec, ops, quantization)
        ops.graphs = CudaGraphs(device, record, (1, 40), 20)
        Runner(model, KVCache(ops, model.spec, SIZES, "bfloat16")).warm_up()
    assert len(recorded) == 2


@pytest.mark.triton
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_layer_takes_nine_launches_and_its_pass_one_attention_plan(triton_ops, tmp_path, monkeypatch, family):
    from forerun.ops.cuda import frame
    from forerun.ops.cuda.multiply import _multiply

    launches, plans = [], mock.Mock(wraps=frame.find_reach)
    monkeypatch.setattr(type(_multiply), "run", lambda kernel, *_, **__: launches.append(kernel.__name__))
    monkeypatch.setattr(frame, "find_reach", plans)
    spec = read_spec(Checkpoint.open(write_tiny_model(tmp_path, family, dtype="float16")))
    model = build(spec, triton_ops)
    Runner(model, KVCache(triton_ops, spec, SIZES, "float16")).run([Segment(range(PAGES), 130, [1], TREE)], [])
    attention = ["_normalize", "_multiply", "_store", "_attend_far", "_attend_near", "_multiply"]
    assert launches == [*attention, "_normalize", "_multiply", "_multiply"] * 2
    assert plans.call_count == 1


@pytest.mark.gpu
def test_real_graphs_give_the_bits_of_eager_passes(triton_ops):
    model = build(every_operation("bfloat16"), triton_ops)
    twin = Model(model.spec, triton_ops.with_graphs(triton_ops.new_graphs(256, PAGES)), model.parameters)
    graphs = Runner(twin, cache_of(twin))
    eager = Runner(model, cache_of(model))
    for segment in [Segment(range(PAGES), 0, [*range(64)] * 2), Segment(range(PAGES), 128, [1], TREE)] * 2:
        ours, theirs = (runner.run([with_state(segment)], range(segment.rows)).logits for runner in (graphs, eager))
        assert torch.equal(ours, theirs)
