import gguf
import numpy as np
import pytest
import torch

from forerun.checkpoints.gguf import blocks
from forerun.checkpoints.gguf.conversion import restore
from forerun.families.qwen3_5 import Qwen35
from tests.checkpoints.gguf.writing import Type

KEPT = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
GRIDS = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S"


def random_rows(kind, outputs, inputs):
    """Every bit is random, except the top of the exponent wherever some type has a float16 scale."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (outputs * inputs // weights, size), np.uint8)
    if kind == Type.MXFP4:
        data[:, 0] %= 250
    else:
        data[:, [1, 3, size - 3, size - 1]] &= 0xBF
    return data.reshape(outputs, -1)


@pytest.mark.parametrize("name", KEPT.split())
def test_listed_type_keeps_its_exact_values_in_about_its_size(name):
    rows = random_rows(Type[name], 1100, 512)  # more than is unpacked at once
    matrix = blocks.unpack(rows, Type[name], torch.float16)
    assert torch.equal(matrix.dequantize(), torch.from_numpy(gguf.dequantize(rows, Type[name])))
    assert rows.nbytes <= matrix.nbytes <= 1.06 * rows.nbytes


@pytest.mark.parametrize("name", GRIDS.split())
def test_type_with_a_grid_keeps_its_exact_values_in_few_bits(name):
    rows = random_rows(Type[name], 40, 512)
    matrix = blocks.unpack(rows, Type[name], torch.float16)
    assert torch.equal(matrix.dequantize(), torch.from_numpy(gguf.dequantize(rows, Type[name])))
    assert 8 * matrix.nbytes <= (4.4 if "IQ3" in name else 3.7) * 40 * 512


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0"])
def test_rarer_type_is_widened(name):
    rows = random_rows(Type[name], 4, 512)
    assert torch.equal(blocks.unpack(rows, Type[name], torch.float32), torch.tensor(gguf.dequantize(rows, Type[name])))


@pytest.mark.parametrize(
    ("name", "head_dim"), [("Q2_K", 128), ("Q4_K", 128), ("Q6_K", 128), ("Q5_1", 128), ("Q8_0", 16)]
)
def test_columns_of_a_delta_net_are_put_back_without_leaving_their_blocks(name, head_dim):
    config = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": head_dim}
    matrix = blocks.unpack(random_rows(Type[name], 4, 6 * head_dim), Type[name], torch.float32)
    quantized, floats = (
        restore("model.layers.0.linear_attn.out_proj.weight", each, Qwen35.gguf, config)
        for each in (matrix, matrix.dequantize())
    )
    assert torch.equal(quantized.dequantize(), floats)
    assert not torch.equal(floats, matrix.dequantize())
