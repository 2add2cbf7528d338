"""Packing a matrix a few bands at a time, and the memory that starting takes."""

import json
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.dummy import random_blocks
from forerun.runtime.loader import blank_stand_in
from forerun.runtime.spec import Storages, read_spec
from tests.ops.formats import FORMATS

pytestmark = pytest.mark.triton
GIB = 1 << 30
GEMMA_4_E2B = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
}


class Peak(TorchDispatchMode):
    """The most bytes that tensors on the device "meta" would have held at once."""

    held = most = 0

    def __init__(self):
        super().__init__()
        self._counted = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.is_meta and leaf.untyped_storage() not in self._counted:
                storage = leaf.untyped_storage()
                self._counted.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, count):
        self.held += count
        self.most = max(self.most, self.held)


@pytest.mark.parametrize("activation", ["none", "swiglu"])
@pytest.mark.parametrize("kind", ["float16", "int4", "Q6_K", "AWQ"])
def test_a_matrix_is_the_same_however_many_bands_are_packed_at_once(triton_ops, monkeypatch, kind, activation):
    def part(rows):
        return random_blocks(FORMATS[kind], rows, 256) if kind in FORMATS else torch.randn(rows, 256)

    parts, storage = [part(rows) for rows in (70, 3, 129)], "float16" if kind in FORMATS else kind
    (whole,) = triton_ops.pack(parts, storage, activation=activation).pieces
    monkeypatch.setattr("forerun.ops.cuda.matrix._WEIGHTS_AT_ONCE", 1)
    (banded,) = triton_ops.pack(parts, storage, activation=activation).pieces
    assert banded.rows == 202
    torch.testing.assert_close(banded.fields._asdict(), whole.fields._asdict(), rtol=0, atol=0)


def test_packing_gemma_4_e2bs_largest_table_takes_little_more_than_the_result(triton_ops):
    table = torch.zeros((), dtype=torch.bfloat16).expand(262_144, 35 * 256)
    with Peak() as peak:
        packed = type(triton_ops)("meta").pack([table], "int8")
    assert table.numel() < packed.nbytes < peak.most < packed.nbytes + GIB / 4


@pytest.mark.parametrize("quantization", ["int4", None])
def test_gemma_4_e2bs_stand_in_is_far_smaller_than_the_model_in_four_bits(triton_ops, tmp_path, quantization):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_4_E2B))
    spec = read_spec(Checkpoint.open_dummy(str(tmp_path)))
    with Peak() as peak:
        blank_stand_in(spec, type(triton_ops)("meta"), Storages.of("bfloat16", quantization))
    assert spec.output.size < peak.most < 1.25 * GIB < 3.6 * GIB < spec.weight_bytes("int4")
