"""Random weights, for timing a shape that is not at hand and for checking a back end."""

import zlib

import torch
from torch import Tensor

from forerun.ops.base import Ops
from forerun.ops.types import Activation, Attention, Block, Linear, Norm, Rotary, Storage
from forerun.runtime.spec import ModelSpec, table_storage
from forerun.runtime.transformer import Transformer


def random_tensor(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same for one name on one kind of device. A matrix keeps its input's spread, so activations stay finite."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    middle = 1.0 if len(shape) == 1 and name.endswith("weight") else 0.0  # a norm's gain
    reach = (3 / shape[1]) ** 0.5 if len(shape) == 2 else 0.1
    return torch.empty(shape, dtype=dtype, device=device).uniform_(middle - reach, middle + reach, generator=generator)


def stand_in(spec: ModelSpec, ops: Ops, storage: Storage, source: torch.device) -> Transformer:
    """A model of these sizes that needs no files. Its layers share their weights, which are drawn on `source`."""

    def matrix(
        name: str, rows: int, inputs: int, storage: Storage = storage, activation: Activation = "none"
    ) -> Linear:
        weights = random_tensor(name, (rows, inputs), getattr(torch, spec.dtype), source)
        return ops.pack(weights.chunk(2) if activation == "swiglu" else [weights], storage, activation=activation)

    hidden, inner, dim = spec.hidden_size, spec.intermediate_size, spec.head_dim
    table = matrix("table", spec.vocab_size, hidden, table_storage(storage))
    norm = Norm(random_tensor("norm.weight", (hidden,), torch.float32, source).to(ops.device), 1e-5)
    frequencies = 10_000 ** -torch.linspace(0, 1, dim // 2, dtype=torch.float32)
    rotary = None if spec.learned_positions else Rotary(frequencies.to(ops.device))
    block = Block(
        attention_norm=norm,
        qkv=matrix("qkv", (spec.heads + 2 * spec.kv_heads) * dim, hidden),
        attention=Attention(spec.heads, spec.kv_heads, dim, dim**-0.5, rotary),
        out=matrix("out", hidden, spec.heads * dim),
        mlp_norm=norm,
        up=matrix("up", inner * (1 + spec.gated_mlp), hidden, activation="swiglu" if spec.gated_mlp else "gelu_tanh"),
        down=matrix("down", hidden, inner),
    )
    return Transformer(spec, ops, table, [block] * spec.layers, norm, table)
