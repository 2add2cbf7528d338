import pytest
import torch

from forerun.ops.reference import ReferenceOps
from forerun.ops.types import Norm

FLOATS = ["float32", "float16", "bfloat16"]
STORAGES = [*FLOATS, "int8", "int4"]
# Of the result's spread. Quantized weights may be multiplied with quantized activations.
TOLERANCE = {"float32": 2e-5, "float16": 2e-5, "bfloat16": 2e-5, "int8": 1e-3, "int4": 0.15}
# A GPU rounds the activations to the 16 bits in which it multiplies.
CUDA_TOLERANCE = {"float32": 2e-5, "float16": 8e-3, "bfloat16": 6e-2, "int8": 1e-2, "int4": 1e-2}
# So do the CPU's dot-product instructions, to the weights' width.
ROUNDING = {"avx512_vnni": {"int8": 0.15}, "avx512_bf16": {"int8": 0.15, "bfloat16": 6e-2}}
reference = ReferenceOps()


def tolerance_of(ops, storage):
    return (CUDA_TOLERANCE if ops.name == "cuda" else TOLERANCE | ROUNDING.get(ops.isa, {}))[storage]


def stored(ops, matrix, storage):
    return ops.embed(ops.pack([matrix], storage), torch.arange(len(matrix), device=ops.device)).cpu()


def norm_on(device, norm):
    return norm and Norm(norm.weight.to(device), norm.eps, None if norm.bias is None else norm.bias.to(device))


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
@pytest.mark.parametrize("activation", ["none", "swiglu", "gelu_tanh"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 32), (5, 75, 37), (7, 3, 1), (101, 160, 50)])
def test_linear_matches_the_reference(ops, storage, activation, rows, inputs, outputs):
    parts = [torch.randn(outputs, inputs) / inputs**0.5 for _ in range(2)]
    x, bias, weight = torch.randn(rows, inputs) + 0.3, torch.randn(2 * outputs), torch.rand(inputs) + 0.5
    for norm, with_bias in [(None, None), (Norm(weight, 1e-5), bias), (Norm(weight, 1e-5, torch.randn(inputs)), bias)]:
        exact = reference.pack([stored(ops, part, storage) for part in parts], "float32", with_bias, activation)
        expected = reference.linear(x, exact, norm)
        packed = ops.pack(parts, storage, with_bias, activation)
        assert (packed.inputs, packed.outputs) == (inputs, expected.shape[1])
        result = ops.linear(x.to(ops.device), packed, norm_on(ops.device, norm))
        tolerance = tolerance_of(ops, storage)
        torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=tolerance * max(1, expected.std()))

        residual = torch.randn_like(result)
        total = residual + result
        assert ops.linear(x.to(ops.device), packed, norm_on(ops.device, norm), add_to=residual) is residual
        torch.testing.assert_close(residual, total)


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
    packed = ops.pack([torch.randn(45, 100), torch.randn(45, 100)], storage, torch.randn(90), "swiglu")
    x, norm = torch.randn(200, 100).to(ops.device), norm_on(ops.device, Norm(torch.rand(100), 1e-6))
    alone = torch.cat([ops.linear(row[None], packed, norm) for row in x])
    for rows in [*range(2, 27), 97, 200]:
        assert torch.equal(ops.linear(x[-rows:], packed, norm), alone[-rows:])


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
