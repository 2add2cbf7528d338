"""Products with matrices that are already quantized."""

from dataclasses import replace

import pytest
import torch

from forerun.errors import ModelError
from forerun.ops.blocks import BlockFormat, widened
from forerun.ops.cpu import CpuOps
from forerun.ops.reference import ReferenceOps
from tests.ops.conftest import BACK_ENDS
from tests.ops.formats import FORMATS, random_matrix
from tests.ops.programs import Bound, parameters_of, tensor_of
from tests.ops.test_linear import product

reference = ReferenceOps()


@pytest.fixture(params=BACK_ENDS)
def ops(request):
    """The CUDA back end widens these matrices, and so rounds them."""
    return BACK_ENDS[request.param]()


def whole_steps(rows, inputs, order=None):
    """Activations that lose nothing when they are rounded to bytes."""
    x = torch.randint(-127, 128, (rows, inputs)).float()
    x[:, slice(None, None, 32) if order is None else order[::32]] = 127
    return x


def assert_exact_product(ops, matrix, x):
    packed, values = ops.pack([matrix], "bfloat16"), matrix.dequantize()
    assert torch.equal(ops.embed(packed, torch.arange(len(matrix))), values)
    expected = x @ values.T
    torch.testing.assert_close(ops.linear(x, packed), expected, rtol=0, atol=1e-4 * expected.abs().max())


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_keeps_its_values_and_multiplies_by_them(ops, name):
    for outputs, inputs in [(37, 512), (5, 587), (1, 7)]:
        assert_exact_product(ops, random_matrix(FORMATS[name], outputs, inputs), whole_steps(13, inputs))
    share = random_matrix(FORMATS[name], 9, 768)[2:].columns(384, 768)
    assert_exact_product(ops, share, whole_steps(2, 384))


@pytest.mark.parametrize("name", FORMATS)
def test_sums_do_not_overflow_at_the_extremes(ops, name):
    matrix = random_matrix(FORMATS[name], 16, 256)
    matrix.codes[:] = torch.linspace(0, 2**matrix.format.bits - 1 - matrix.format.fp8, 16).round()[:, None]
    if matrix.group_scales is not None:
        matrix.group_scales[:] = -128 if matrix.minimums is None else 2**matrix.format.group_bits - 1
    assert_exact_product(ops, matrix, torch.tensor([[127.0], [-127.0]]).repeat(1, 256))


@pytest.mark.parametrize("name", FORMATS)
def test_rows_are_independent_of_each_other_and_of_the_threads(ops, name):
    matrix, x = random_matrix(FORMATS[name], 70, 288), torch.randn(14, 288)
    x[3, 5], x[4] = torch.nan, 0
    serial = CpuOps(ops.isa, threads=1)
    packed, packed_alone = ops.pack([matrix], "float32"), serial.pack([matrix], "float32")
    alone = torch.cat([serial.linear(row[None], packed_alone) for row in x])
    assert alone[3].isnan().all()
    assert not alone[4].any()
    assert (alone[5:] - x[5:] @ matrix.dequantize().T).norm() < 0.02 * alone[5:].norm()
    for rows in (2, 3, 4, 5, 6, 14):
        torch.testing.assert_close(ops.linear(x[:rows], packed), alone[:rows], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_knows_its_size(ops, name):
    matrix = random_matrix(FORMATS[name], 32, 2048)
    assert ops.pack([matrix], "float32").nbytes == pytest.approx(matrix.nbytes, rel=0.002)


def test_ggufs_types_take_about_their_size_in_the_file():
    in_file = {"Q8_0": 34, "Q4_0": 18, "Q4_1": 20, "Q5_0": 22, "Q5_1": 24, "IQ4_NL": 18}
    in_file |= {"Q2_K": 84, "Q3_K": 110, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210, "IQ4_XS": 136, "MXFP4": 17}
    extra = {name: FORMATS[name].weight_bytes * FORMATS[name].block - size for name, size in in_file.items()}
    assert {name: size for name, size in extra.items() if size} == {"Q3_K": 4, "IQ4_XS": 2, "MXFP4": 1}


def test_scattered_columns_meet_their_own_inputs(ops):
    matrix = random_matrix(FORMATS["AWQ"], 20, 300, scattered=True)
    assert_exact_product(ops, matrix, whole_steps(7, 300, matrix.order))


def test_a_format_without_a_layout_is_widened_exactly(ops):
    assert_exact_product(ops, random_matrix(BlockFormat(6, 64, zero=20), 4, 128), torch.randn(3, 128))


@pytest.mark.parametrize("activation", ["none", "gelu_tanh", "swiglu", "clamped_swiglu"])
@pytest.mark.parametrize("heights", [(37, 0, 0, 37), (20, 30, 3, 21), (0, 74, 0, 0)])
def test_parts_may_differ_in_format(ops, activation, heights):
    scattered = random_matrix(FORMATS["AWQ"], heights[1], 256, scattered=True)
    parts = [random_matrix(FORMATS["Q4_K"], heights[0], 256), scattered, torch.randn(heights[2], 256) / 16]
    parts.append(random_matrix(FORMATS["Q6_K"], heights[3], 256))
    program, bias = product(256, 37, activation, "rms"), torch.randn(74)

    def bound(on):
        parameters = parameters_of(program, on, tensor=tensor_of)
        (matrix,) = parameters.matrices
        packed = on.pack(parts, "float32", bias, activation)
        return Bound(on, program, parameters=replace(parameters, matrices={matrix: packed}))

    ours, exact = bound(ops), bound(reference)
    x = ours.random_rows(9)
    assert (ours(x) - exact(x)).norm() < 0.02 * exact(x).norm()
    assert torch.equal(ours(x[4:5]), ours(x)[4:5])
    assert torch.equal(
        ops.embed(ops.pack(parts, "float32"), torch.arange(74)), torch.cat(widened(parts, torch.float32))
    )


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("Q4_0", "scales", torch.inf),
        ("Q4_K", "minimums", torch.nan),
        ("Q4_K", "group_scales", 64),
        ("Q2_K", "group_minimums", 16),
        ("FP8", "codes", 255),
    ],
)
def test_a_damaged_block_is_refused(name, field, value):
    matrix = random_matrix(FORMATS[name], 40, 512)
    getattr(matrix, field)[39, -1] = value
    with pytest.raises(ModelError, match="may be damaged"):
        CpuOps().pack([matrix], "float32")


def test_parts_that_do_not_fit_each_other_are_refused():
    ops, matrix = CpuOps(), random_matrix(FORMATS["Q4_0"], 4, 64)
    for parts in ([matrix, matrix.columns(0, 32)], [matrix, torch.ones(4, 32)]):
        with pytest.raises(ValueError, match="width"):
            ops.pack(parts, "float32")
    with pytest.raises(ValueError, match="each input once"):
        ops.pack([replace(matrix, order=torch.full((64,), 64))], "float32")
    with pytest.raises(ValueError, match="as many rows"):
        ops.pack([matrix, torch.ones(3, 64)], "float32", activation="swiglu")
