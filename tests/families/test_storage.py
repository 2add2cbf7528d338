"""Whole models in fewer bits."""

import pytest

from forerun.ops import create_ops
from tests.oracle import load, load_oracle, oracle_logits, our_logits
from tests.tiny import write_tiny_model


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("dtype", "quantization", "error"),
    [("float16", None, 0.003), ("bfloat16", None, 0.02), ("float32", "int8", 0.05), ("float32", "int4", 0.3)],
)
def test_smaller_storage_stays_near_the_float32_logits(tmp_path, backend, family, dtype, quantization, error):
    folder = write_tiny_model(tmp_path, family)
    expected = oracle_logits(load_oracle(folder))
    logits = our_logits(load(folder, create_ops(backend), dtype, quantization=quantization))
    assert 1e-5 < (logits - expected).norm() / expected.norm() < error
