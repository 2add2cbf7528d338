"""The graph runner without a GPU. A "graph" here is the captured work itself, which sees only the static buffers."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.ops.cpu import CpuOps
from forerun.runtime.batch import Guess, Segment
from forerun.runtime.cache import Cache
from forerun.runtime.graphs import GraphRecorder, GraphRunner
from forerun.runtime.loader import load_model
from forerun.runtime.runner import Runner
from tests.tiny import write_tiny_model

PAGES = 9
TREE = [Guess(5, 0b1), Guess(6, 0b10), Guess(7, 0b101)]


class Replays:
    """A recorder that notes which graph each replay was of, the largest being 0."""

    def __init__(self):
        self.graphs, self.replayed = 0, []

    def __call__(self, work):
        index, self.graphs = self.graphs, self.graphs + 1
        return lambda: (self.replayed.append(index), work())


@pytest.fixture(scope="module")
def model(tiny_target):
    return load_model(Checkpoint.open(tiny_target), CpuOps(), "float32")


def cache_of(model):
    cache = Cache(model.ops, model.spec, PAGES + 1, model.spec.dtype)
    cache.pages.keys.fill_(torch.nan), cache.pages.values.fill_(torch.nan)
    return cache


def same_bits(first, second):
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))


def test_padded_passes_give_the_bits_of_eager_ones_and_write_no_other_page(model):
    replays = Replays()
    graphs, eager = GraphRunner(model, cache_of(model), replays, 4, (1, 4, 32)), Runner(model, cache_of(model))
    replays.replayed.clear()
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
        assert torch.equal(graphs.run(segments, outputs), eager.run([each for each in segments if each.rows], outputs))
        assert same_bits(graphs.cache.pages.keys[:, :PAGES], eager.cache.pages.keys[:, :PAGES])
        assert same_bits(graphs.cache.pages.values[:, :PAGES], eager.cache.pages.values[:, :PAGES])
    assert replays.replayed == [graph for _, _, graph in passes if graph is not None]


def test_logits_outlive_the_next_pass(model):
    runner = GraphRunner(model, cache_of(model), Replays(), 1, (1,))
    logits = runner.run([Segment([0], 0, [3])], [0])
    before = logits.clone()
    runner.run([Segment([1], 0, [4])], [0])
    assert torch.equal(logits, before)


def test_costs_come_from_whole_replays_that_touch_no_sequences_page(model, monkeypatch):
    replays = Replays()
    runner = GraphRunner(model, cache_of(model), replays, 1, (32, 64, 96, 128))
    clock = mock.Mock(perf_counter=lambda: sum(4 - graph for graph in replays.replayed))  # a second for each 32 rows
    monkeypatch.setattr("forerun.runtime.graphs.time", clock)
    cost = runner.measure()
    assert [cost.rows(rows) for rows in (1, 32, 33, 64, 128)] == pytest.approx([1, 1, 2, 2, 4])
    assert runner.cache.pages.keys[:, :PAGES].isnan().all()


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
@pytest.mark.parametrize(("family", "quantization"), [("qwen3", None), ("gpt2", "int4")])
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
        assert launches.count("_attend_far") == launches.count("_attend_near") == 2
        for forbidden in (lambda: torch.ones(1, device=device).item(), lambda: torch.arange(3)):
            with guard, pytest.raises((AssertionError, RuntimeError)):
                forbidden()
        recorded.append(work)
        return work

    monkeypatch.setattr(type(_multiply), "run", launch)
    checkpoint, recorded = Checkpoint.open_dummy(str(write_tiny_model(tmp_path, family))), []
    monkeypatch.setattr(
        "forerun.runtime.loader.random_tensor",
        lambda _, shape, dtype, device: torch.empty(shape, dtype=dtype, device=device),
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = load_model(checkpoint, type(triton_ops)(device), "bfloat16", quantization)
        GraphRunner(model, Cache(model.ops, model.spec, PAGES, "bfloat16"), record, 20, (1, 40))
    assert len(recorded) == 2


@pytest.mark.gpu
def test_real_graphs_give_the_bits_of_eager_passes(triton_ops, tiny_target):
    model = load_model(Checkpoint.open(tiny_target), triton_ops, "bfloat16")
    model.spec = replace(model.spec, dtype="bfloat16")
    graphs = GraphRunner(model, cache_of(model), GraphRecorder(triton_ops.device), PAGES)
    eager = Runner(model, cache_of(model))
    for segment in [Segment(range(PAGES), 0, range(130)), Segment(range(PAGES), 130, [1], TREE)] * 2:
        assert torch.equal(graphs.run([segment], range(segment.rows)), eager.run([segment], range(segment.rows)))
