from dataclasses import replace

import pytest
import torch

from forerun.ops.operations import MatMul
from forerun.ops.recording import Span
from forerun.ops.reference import ReferenceOps
from tests.ops.programs import Bound, parameters_of, record, tensor_of

FLOATS = ["float32", "float16", "bfloat16"]
STORAGES = [*FLOATS, "int8", "int4"]
# Of the result's spread. Quantized weights may be multiplied with quantized activations.
TOLERANCE = {"float32": 2e-5, "float16": 2e-5, "bfloat16": 2e-5, "int8": 1e-3, "int4": 0.15}
# A GPU rounds the activations to the 16 bits in which it multiplies.
CUDA_TOLERANCE = {"float32": 2e-5, "float16": 8e-3, "bfloat16": 6e-2, "int8": 1e-2, "int4": 1e-2}
# So do the CPU's dot-product instructions, to the weights' width.
ROUNDING = {isa: {"int8": 0.15} for isa in ("avx512_vnni", "avx_vnni", "neon_dot", "neon_i8mm")}
ROUNDING["avx512_bf16"] = {"int8": 0.15, "bfloat16": 6e-2}
reference = ReferenceOps()


def tolerance_of(ops, storage):
    return (CUDA_TOLERANCE if ops.name == "cuda" else TOLERANCE | ROUNDING.get(ops.isa, {}))[storage]


def stored(ops, matrix, storage):
    return ops.embed(ops.pack([matrix], storage), torch.arange(len(matrix), device=ops.device)).cpu()


def product(inputs, outputs, activation, norm=None):
    """With a `norm`, "rms" or "layer", it also has a bias and a residual, which follows the inputs in one buffer."""

    def forward(weights, wide):
        x, residual = wide.split(inputs, width)
        x = weights.norm(x, "norm", 1e-5, bias=norm == "layer") if norm else x
        matrix = replace(weights._matrix(x.span, {"a": outputs, "b": outputs}, bool(norm)), activation=activation)
        y = weights.recording.add(Span.of(width), MatMul, x.columns, matrix)
        return y + residual if norm else y

    width = 2 * outputs if activation in ("none", "gelu_tanh", "relu2") else outputs
    return record(forward, inputs + width)


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("storage", FLOATS)
def test_float_weights_are_rounded_as_pytorch_rounds_them(ops, source, storage):
    matrix = (torch.randn(37, 75) * 10 ** torch.linspace(-9, 3, 75)).to(getattr(torch, source))
    assert torch.equal(stored(ops, matrix, storage), matrix.to(getattr(torch, storage)).float())


@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_quantized_weights_are_as_close_as_the_references(ops, storage):
    matrix = torch.randn(70, 200) * 0.05
    matrix[3] = 0
    ours, theirs = (stored(each, matrix, storage) for each in (ops, reference))
    assert (ours - matrix).norm() <= 1.001 * (theirs - matrix).norm()
    assert not ours[3].any()


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("activation", ["none", "swiglu", "gelu_tanh", "relu2", "geglu", "clamped_swiglu"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 32), (5, 75, 37), (7, 3, 1), (101, 160, 50)])
def test_linear_matches_the_reference(ops, storage, activation, rows, inputs, outputs):
    def as_stored(part, _):
        return stored(ops, tensor_of(part), storage) if len(part.shape) == 2 else tensor_of(part)

    for norm in (None, "rms", "layer"):
        program = product(inputs, outputs, activation, norm)
        exact = Bound(reference, program, parameters=parameters_of(program, reference, tensor=as_stored))
        x = exact.random_rows(rows) + 0.3
        expected, tolerance = exact(x), tolerance_of(ops, storage)
        atol = tolerance * max(1, expected.std() if expected.numel() > 1 else 1)
        torch.testing.assert_close(Bound(ops, program, storage)(x), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("storage", ["bfloat16", "int8", "int4"])
def test_activations_that_need_no_rounding_give_the_exact_product(ops, storage):
    if ops.name == "cuda":
        pytest.skip("a GPU also rounds the dequantized weights")
    matrix, x = torch.randn(37, 96), torch.randint(-127, 128, (13, 96)).float()
    x[:, ::32] = 127  # each group's steps are then whole numbers
    expected = x @ stored(ops, matrix, storage).T
    result = ops.linear(x, ops.pack([matrix], storage))
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4 * expected.std())


@pytest.mark.parametrize("storage", ["int8", "int4"])
@pytest.mark.parametrize("sign", [1, -1])
def test_integer_sums_do_not_overflow_at_the_extremes(ops, storage, sign):
    matrix = torch.ones(2, 64)
    matrix[1] = -0.875
    matrix[1, ::32] = 1
    x = torch.full((1, 64), float(sign))
    result = ops.linear(x.to(ops.device), ops.pack([matrix], storage)).cpu()
    torch.testing.assert_close(result, x @ stored(ops, matrix, storage).T, rtol=1e-4, atol=0)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_rows_result_does_not_depend_on_the_other_rows(ops, storage):
    layer = Bound(ops, product(100, 45, "swiglu", "rms"), storage)
    x = layer.random_rows(200)
    alone = torch.cat([layer(row[None]) for row in x])
    for rows in [*range(2, 27), 97, 200]:
        assert torch.equal(layer(x[-rows:]), alone[-rows:])


@pytest.mark.parametrize("storage", STORAGES)
def test_nan_spoils_its_own_row_only_and_zeros_give_zeros(ops, storage):
    x = torch.randn(3, 64)
    x[0, 40], x[2] = torch.nan, 0
    result = ops.linear(x.to(ops.device), ops.pack([torch.randn(20, 64)], storage))
    assert result[0].isnan().all()
    assert result[1].isfinite().all()
    assert not result[2].any()


def test_packed_weights_are_a_copy(ops):
    matrix, bias = torch.ones(4, 8), torch.ones(4)
    packed = ops.pack([matrix], "float32", bias)
    matrix.zero_(), bias.zero_()
    assert ops.linear(torch.ones(1, 8, device=ops.device), packed).tolist() == [[9, 9, 9, 9]]
