"""Fusion, taps and ranges of layers."""

import pytest
import torch

from forerun.ops.operations import Combine, MatMul, Normalize
from forerun.ops.recording import Rotary
from forerun.ops.replay import Taps
from forerun.runtime.batch import Segment, build_batch
from tests.ops.programs import PAGES, PARENTS, Bound, record, tree


def layer(weights, x, window=None, gain=1.0):
    q, k, v = weights.project(weights.norm(x, "first", 1e-5), {"q": 48, "k": 24, "v": 24})
    q, k = (each.rotate(Rotary((1.0, 0.5, 0.1, 0.03, 0.01, 0.001), gain), 12) for each in (q, k))
    x += weights.linear(weights.attend(q, weights.store(k, v, 12, window), 0.3), "out", 40)
    return weights.mlp(weights.norm(x, "second", 1e-5), 70, "swiglu") + x


def layers(weights, x):
    x = layer(weights["0"], (x * 2).tap()).tap()
    return layer(weights["2"], layer(weights["1"], x, 7, 1.5).tap()).tap()


def count(program, kind):
    return sum(isinstance(operation, kind) for operation in program.operations)


def test_norms_and_residual_sums_join_their_products():
    program = record(layer, 40)
    assert [count(program, kind) for kind in (Normalize, Combine, MatMul)] == [0, 0, 4]


def test_a_value_with_a_second_reader_is_not_fused_away():
    def forward(weights, x):
        normed = weights.norm(x, "norm", 1e-5)
        branch = weights.linear(normed, "matrix", 8)
        return (x + branch) * branch * normed

    program = record(forward, 8)
    assert (count(program, Normalize), count(program, Combine)) == (1, 3)


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "int8", "int4"])
def test_a_fused_program_gives_the_bits_of_its_operations_in_turn(ops, storage):
    length, nodes = (6, 3) if ops.name == "cuda" else (20, len(PARENTS))  # Triton's interpreter is slow
    segments = Segment(PAGES, 0, [0] * length, tree(PARENTS[:nodes])), Segment([1], 0, [0] * 3)
    x, dtype = torch.randn(length + nodes + 3, 40), torch.bfloat16 if storage == "bfloat16" else torch.float16
    fused, plain = (Bound(ops, record(layers, 40, fuse=fuse), storage, dtype)(x, *segments) for fuse in (True, False))
    assert torch.equal(fused, plain)


def test_taps_give_the_rows_from_which_later_layers_go_on(ops):
    def forward(weights, _):
        return layers(weights, weights.embed("table", 9, 40))

    bound, device = Bound(ops, record(forward, 1)), ops.device
    batch, unused = build_batch([Segment(PAGES, 0, [4, 8, 1])], device), [torch.zeros(3, 1, device=device)]
    output, hidden = bound.replay.run(unused, batch, bound.state, Taps([1, 3], torch.tensor([2, 0, 1], device=device)))
    assert torch.equal(hidden[[1, 2, 0], 1], output)
    assert torch.equal(bound.replay.run_layers(hidden[[1, 2, 0], 0], batch, bound.state, range(1, 3)), output)
    assert not torch.equal(hidden[:, 0], hidden[:, 1])
