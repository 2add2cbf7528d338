from dataclasses import replace

import pytest
import torch

from forerun.ops.blocks import BlockFormat, QuantizedMatrix
from forerun.ops.reference import ReferenceOps
from tests.ops.formats import FORMATS, random_matrix


def test_each_term_of_a_weight_has_its_place():
    codes = torch.full((1, 64), 5, dtype=torch.uint8)
    half, pair = torch.tensor([[0.5]]).half(), torch.tensor([[3, -2]], dtype=torch.int8)
    grouped = QuantizedMatrix(BlockFormat(4, 64, 32, offset="minimum"), codes, half, half / 2, None, pair, pair + 1)
    assert grouped.dequantize()[0, ::32].tolist() == [0.5 * 3 * 5 - 0.25 * 4, 0.5 * -2 * 5 - 0.25 * -1]
    shifted = QuantizedMatrix(BlockFormat(4, 64, offset="zero_point"), codes, half, zero_points=codes[:, :1] + 2)
    assert shifted.dequantize().unique().tolist() == [0.5 * (5 - 7)]
    assert QuantizedMatrix(BlockFormat(4, 64, zero=8), codes, half).dequantize().unique().tolist() == [-1.5]
    assert QuantizedMatrix(BlockFormat(4, 64, table=(*range(0, 32, 2),)), codes, half).dequantize()[0, 0] == 5
    assert QuantizedMatrix(BlockFormat(8, 64, fp8=True), codes, half).dequantize()[0, 0] == 0.5 * 5 / 512


@pytest.mark.parametrize("name", FORMATS)
def test_cutting_and_dequantizing_commute(name):
    matrix, rows = random_matrix(FORMATS[name], 6, 768), torch.tensor([4, 0, 5])
    whole = matrix.dequantize()
    assert torch.equal(matrix[rows].dequantize(), whole[rows])
    for start, stop in [(0, 384), (256, 768), (384, 768), (96, 200)]:
        assert torch.equal(matrix[1:4].columns(start, stop).dequantize(), whole[1:4, start:stop])


def test_scattered_columns_return_to_their_inputs_and_cannot_be_cut():
    matrix = random_matrix(FORMATS["AWQ"], 3, 256, scattered=True)
    assert torch.equal(matrix.dequantize()[:, matrix.order], replace(matrix, order=None).dequantize())
    with pytest.raises(ValueError, match="cannot be cut"):
        matrix.columns(128, 256)


def test_tensors_that_do_not_fit_the_format_are_refused():
    matrix = random_matrix(FORMATS["Q4_K"], 3, 512)
    for change in ({"scales": matrix.scales.float()}, {"minimums": None}, {"codes": matrix.codes[:, :256]}):
        with pytest.raises(ValueError, match="should be"):
            replace(matrix, **change)


def test_the_reference_multiplies_parts_of_different_formats():
    parts = [random_matrix(FORMATS["Q4_K"], 5, 256), torch.randn(3, 256), random_matrix(FORMATS["Q6_K"], 4, 256)]
    whole, x, ops = (
        torch.cat([parts[0].dequantize(), parts[1], parts[2].dequantize()]),
        torch.randn(2, 256),
        ReferenceOps(),
    )
    packed, tokens = ops.pack(parts, "float32"), torch.tensor([11, 0, 6, 4, 8])
    torch.testing.assert_close(ops.linear(x, packed), x @ whole.T)
    assert torch.equal(ops.embed(packed, tokens), whole[tokens])
