"""Products with one matrix, and with a layer's experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.blocks import MatrixPart, QuantizedMatrix
from forerun.ops.quantize import to_blocks
from forerun.ops.types import Activation, Linear, LinearStack, Storage, is_gated

_ROWS_AT_ONCE = 1024  # of a matrix, widened to float32: bounds the memory of a matmul


@dataclass(frozen=True, eq=False)
class PlainMatrix(Linear):
    parts: tuple[MatrixPart, ...]
    bias: Tensor | None


def pack(
    parts: Sequence[MatrixPart], storage: Storage, bias: Tensor | None, activation: Activation, device: torch.device
) -> PlainMatrix:
    def kept(part: MatrixPart) -> MatrixPart:
        if isinstance(part, QuantizedMatrix):
            return part.copy(device)
        if storage in ("int8", "int4"):
            return to_blocks(part.to(device), storage)
        return part.to(device, getattr(torch, storage), copy=True)

    own, rows = tuple(kept(part) for part in parts if len(part)), sum(map(len, parts))
    outputs, nbytes = rows // 2 if is_gated(activation) else rows, sum(part.nbytes for part in own)
    bias = None if bias is None else bias.to(device, torch.float32, copy=True)
    return PlainMatrix(parts[0].shape[1], outputs, activation, storage, nbytes, own, bias)


def rows_of(matrix: Linear, which: Tensor) -> Tensor:
    assert isinstance(matrix, PlainMatrix), "another back end packed this matrix"
    first, *others = matrix.parts
    if not others:
        return _floats(first[which])
    rows, start = torch.empty(len(which), matrix.inputs, dtype=torch.float32, device=which.device), 0
    for part in matrix.parts:
        inside = (which >= start) & (which < start + len(part))
        rows[inside] = _floats(part[which[inside] - start])
        start += len(part)
    return rows


def linear(x: Tensor, matrix: Linear) -> Tensor:
    assert isinstance(matrix, PlainMatrix), "another back end packed this matrix"
    pieces = (part[row : row + _ROWS_AT_ONCE] for part in matrix.parts for row in range(0, len(part), _ROWS_AT_ONCE))
    y = torch.cat([x @ _floats(piece).T for piece in pieces], dim=1)
    return _activate(y if matrix.bias is None else y + matrix.bias, matrix.activation)


def route(logits: Tensor, count: int, renormalize: bool, scales: Tensor | None) -> Tensor:
    chosen = logits.sort(dim=1, descending=True, stable=True).indices[:, :count]
    weights = logits.gather(1, chosen).softmax(1) if renormalize else logits.softmax(1).gather(1, chosen)
    return torch.cat([chosen.float(), weights if scales is None else weights * scales[chosen]], dim=1)


def route_by_sigmoid(logits: Tensor, count: int, renormalize: bool, bias: Tensor | None, eps: float) -> Tensor:
    scores = logits.sigmoid()
    chosen = (scores if bias is None else scores + bias).sort(dim=1, descending=True, stable=True).indices[:, :count]
    weights = scores.gather(1, chosen)
    return torch.cat([chosen.float(), weights / (weights.sum(1, True) + eps) if renormalize else weights], dim=1)


def experts(x: Tensor, routing: Tensor, up: Linear, down: Linear) -> Tensor:
    assert isinstance(up, LinearStack) and isinstance(down, LinearStack)
    chosen, weights = routing.chunk(2, dim=1)
    results = x.new_empty(*chosen.shape, down.outputs)
    for expert in chosen.unique().long().tolist():
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        results[rows, places] = linear(linear(x[rows], up.experts[expert]), down.experts[expert])
    return (results * weights[..., None]).sum(1)


def _floats(part: MatrixPart) -> Tensor:
    return part.dequantize() if isinstance(part, QuantizedMatrix) else part.float()


def _activate(y: Tensor, activation: Activation) -> Tensor:
    if activation == "none":
        return y
    if activation == "gelu_tanh":
        return functional.gelu(y, approximate="tanh")
    if activation == "relu2":
        return y.relu().square()
    gate, up = y.chunk(2, dim=1)
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
    return (functional.silu(gate) if activation == "swiglu" else functional.gelu(gate, approximate="tanh")) * up
