import pytest
import torch

from forerun.ops.operations import Route, SigmoidRoute
from forerun.ops.parameters import Part, Vector
from forerun.ops.recording import Routing, Span
from forerun.ops.reference import ReferenceOps
from tests.ops.programs import Bound, parameters_of, record, tensor_of

reference = ReferenceOps()


def routing(experts, count, renormalize):
    return record(lambda w, x: w.recording.add(Span.of(2 * count), Route, x.columns, count, renormalize), experts)


def mixture(activation="swiglu", bias=False, renormalize=True, scales=None):
    def forward(weights, x):
        return x + weights.experts(x, weights.route(x, "router", 5, 2, renormalize, bias, scales), 43, activation, bias)

    return record(forward, 38)


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(("experts", "count"), [(1, 1), (7, 3), (8, 8), (130, 8)])
def test_routing_matches_the_reference(ops, experts, count, renormalize):
    logits, program = torch.randn(9, experts) * 3, routing(experts, count, renormalize)
    logits[1], logits[2] = 0, logits[2].round()  # ties
    torch.testing.assert_close(Bound(ops, program)(logits), Bound(reference, program)(logits))


def sigmoid_routing(experts, count, renormalize, bias=None):
    def forward(weights, x):
        vector = bias and Vector(Part(bias, (experts,), (range(experts),)))
        return weights.recording.add(Span.of(2 * count), SigmoidRoute, x.columns, count, renormalize, vector, 1e-6)

    return record(forward, experts)


@pytest.mark.parametrize(("renormalize", "bias"), [(True, "bias"), (False, None)])
def test_sigmoid_routing_matches_the_reference(ops, renormalize, bias):
    logits, program = torch.randn(9, 130), sigmoid_routing(130, 8, renormalize, bias)
    logits[1], logits[2], logits[3] = 0, logits[2].round(), logits[3] - 16  # ties, and weights that eps outweighs
    torch.testing.assert_close(Bound(ops, program)(logits), Bound(reference, program)(logits))


@pytest.mark.parametrize("routing", [routing, sigmoid_routing])
def test_a_row_with_nan_names_real_experts_and_spoils_only_itself(ops, routing):
    logits = torch.randn(3, 6)
    logits[0], logits[1, 4] = torch.nan, torch.nan
    chosen, weights = Bound(ops, routing(6, 2, True))(logits).chunk(2, dim=1)
    assert set(chosen.flatten().tolist()) <= set(range(6))
    assert weights[:2].isnan().all() and weights[2].isfinite().all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "geglu", "scales": "gain"},
        {"activation": "clamped_swiglu", "bias": True, "renormalize": False},
    ],
    ids=["swiglu", "geglu", "clamped"],
)
def test_experts_match_the_reference(ops, options):
    x, program = torch.randn(35, 38) * 6, mixture(**options)  # wide enough to be clamped
    torch.testing.assert_close(Bound(ops, program)(x), Bound(reference, program)(x), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "int8", "int4"])
def test_a_rows_mixture_does_not_depend_on_who_else_chose_its_experts(ops, storage):
    layer = Bound(ops, mixture(), storage)
    x = layer.random_rows(40 if ops.name == "cuda" else 300)
    together = layer(x)
    assert together.isfinite().all()
    for rows in (1, 2, 17):
        assert torch.equal(layer(x[-rows:]), together[-rows:])


def test_experts_that_nobody_chose_do_not_reach_the_result(ops):
    program = record(lambda w, x, chosen: w.experts(x, Routing(chosen.columns, 4), 20, "swiglu"), 16, 4)
    x = torch.cat([torch.randn(2, 16), torch.tensor([[3, 0, 0.75, 0.25], [0, 3, 0.5, 0.5]])], dim=1)

    def spoilt(part, expert):
        return tensor_of(part, expert) * (1 if expert in (0, 3) else torch.nan)

    result = Bound(ops, program, parameters=parameters_of(program, ops, tensor=spoilt))(x)
    assert torch.equal(result, Bound(ops, program)(x))
