"""Products with one matrix, and with a layer's experts."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.quantize import dequantize
from forerun.ops.types import Activation, Linear, LinearStack

_ROWS_AT_ONCE = 1024  # of a matrix, widened to float32: bounds the memory of a matmul


@dataclass(frozen=True, eq=False)
class PlainMatrix(Linear):
    values: Tensor
    scales: Tensor | None
    bias: Tensor | None


def rows_of(matrix: Linear, which: slice | Tensor) -> Tensor:
    assert isinstance(matrix, PlainMatrix), "another back end packed this matrix"
    if matrix.scales is None:
        return matrix.values[which].float()
    return dequantize(matrix.values[which], matrix.scales[which], matrix.storage)[:, : matrix.inputs]


def linear(x: Tensor, matrix: Linear) -> Tensor:
    assert isinstance(matrix, PlainMatrix), "another back end packed this matrix"
    starts = range(0, len(matrix.values), _ROWS_AT_ONCE)
    y = torch.cat([x @ rows_of(matrix, slice(start, start + _ROWS_AT_ONCE)).T for start in starts], dim=1)
    return _activate(y if matrix.bias is None else y + matrix.bias, matrix.activation)


def route(logits: Tensor, count: int, renormalize: bool, scales: Tensor | None) -> Tensor:
    chosen = logits.sort(dim=1, descending=True, stable=True).indices[:, :count]
    weights = logits.gather(1, chosen).softmax(1) if renormalize else logits.softmax(1).gather(1, chosen)
    return torch.cat([chosen.float(), weights if scales is None else weights * scales[chosen]], dim=1)


def experts(x: Tensor, routing: Tensor, up: Linear, down: Linear) -> Tensor:
    assert isinstance(up, LinearStack) and isinstance(down, LinearStack)
    chosen, weights = routing.chunk(2, dim=1)
    results = x.new_empty(*chosen.shape, down.outputs)
    for expert in chosen.unique().long().tolist():
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        results[rows, places] = linear(linear(x[rows], up.experts[expert]), down.experts[expert])
    return (results * weights[..., None]).sum(1)


def _activate(y: Tensor, activation: Activation) -> Tensor:
    if activation == "none":
        return y
    if activation == "gelu_tanh":
        return functional.gelu(y, approximate="tanh")
    gate, up = y.chunk(2, dim=1)
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
    return (functional.silu(gate) if activation == "swiglu" else functional.gelu(gate, approximate="tanh")) * up
