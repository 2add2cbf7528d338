"""The operations that need neither a matrix nor state."""

import pytest
import torch

from forerun.ops.operations import Embed, Norm, Normalize
from forerun.ops.recording import Rotary
from forerun.ops.reference import ReferenceOps
from forerun.runtime.batch import Segment
from tests.ops.programs import Bound, record, tensor_of


def with_given_mean_square(weights, x, y):
    squares = y.dot(y, 0.01)
    return weights.recording.add(x.span, Normalize, x.columns, Norm(None, 1e-6), x.span.width, squares.columns)


FORWARDS = {
    "rms": lambda w, x, y: w.norm(x, "norm", 1e-5, offset=1.0),
    "layer-norm": lambda w, x, y: w.norm(x, "norm", 1e-5, bias=True),
    "heads": lambda w, x, y: w.norm(x, "norm", 1e-5, head_dim=22),
    "weightless": lambda w, x, y: w.norm(x, None, 1e-5, head_dim=6),
    "mean-square": with_given_mean_square,
    "rotate": lambda w, x, y: x.rotate(Rotary(tuple(0.9**i for i in range(33)), 1.2), 66),
    "partial-rotate": lambda w, x, y: x.rotate(Rotary((1.0, 0.3, 0.0)), 22),
    "silu": lambda w, x, y: x.apply("silu"),
    "sigmoid": lambda w, x, y: x.apply("sigmoid", 3.0),
    "gelu": lambda w, x, y: x.apply("gelu_tanh"),
    "tanh": lambda w, x, y: x.apply("tanh", 2.0),
    "scale": lambda w, x, y: w.scale(x, "gain", x.span, 0.5),
    "scalar": lambda w, x, y: w.scale(x, "gain", 1),
    "add": lambda w, x, y: x + y,
    "multiply": lambda w, x, y: x * y,
    "column": lambda w, x, y: x * y.split(1, 65)[0],
}


@pytest.mark.parametrize("name", FORWARDS)
def test_an_operation_on_rows_matches_the_reference_and_has_one_rows_bits(ops, name):
    """Its operands are columns in the middle of a buffer."""
    program = record(lambda w, wide: FORWARDS[name](w, *wide.split(3, 66, 66, 2)[1:3]), 137)
    rows = 5 if ops.name == "cuda" else 150  # enough to be shared among threads
    x, layer = torch.randn(rows, 137) * 4, Bound(ops, program)
    whole = layer(x, Segment(range(12), 9, [0] * rows))
    expected = Bound(ReferenceOps(), program)(x, Segment(range(12), 9, [0] * rows))
    torch.testing.assert_close(whole, expected, rtol=1e-5, atol=1e-5)
    assert torch.equal(layer(x[3:4], Segment([0], 12, [0]))[0], whole[3])


def test_embedding_gives_zeros_for_the_tokens_of_other_ranks(ops):
    def forward(weights, x):
        weights.embed("table", 10, 7)
        table = weights.recording.embeddings
        return weights.recording.add(x.span, Embed, table, "tokens", 4) + weights.embed("places", 6, 7, "positions")

    program = record(forward, 7)
    table, places = (tensor_of(matrix.parts[0]) for matrix in program.parameters)
    result = Bound(ops, program)(torch.zeros(3, 7), Segment([0], 2, [9, 3, 4]))
    assert torch.equal(result, torch.stack([table[5], torch.zeros(7), table[0]]) + places[2:5])
