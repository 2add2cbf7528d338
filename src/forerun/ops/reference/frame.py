"""Each operation in plain PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops import operations as op
from forerun.ops.reference import attention, matrix, recurrent
from forerun.ops.tensor_frame import TensorFrame

_FUNCTIONS: dict[op.Function, Callable[[Tensor], Tensor]] = {
    "identity": torch.positive,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "signed_sqrt": lambda x: x.sign() * x.abs().clamp(min=1e-6).sqrt(),
}


class ReferenceFrame(TensorFrame):
    def compute(self, operation: op.Kernel) -> Tensor | None:
        read, state = self.read, self.state
        matrices, vectors, optional = self.parameters.matrices, self.parameters.vectors, self.parameters.optional
        match operation:
            case op.Embed(table=table, index=index, first=first):
                rows = getattr(self.batch, index) - first
                own = rows.clamp(0, table.rows - 1)
                return torch.where((own == rows)[:, None], matrix.rows_of(matrices[table], own), 0)
            case op.Normalize(x=x, norm=norm, size=size, mean_square=mean_square):
                given = None if mean_square is None else read(mean_square)[:, None]
                return self._normalize(read(x).unflatten(1, (-1, size)), norm, given).flatten(1)
            case op.Dot(first=left, second=right, scale=scale):
                return (read(left) * read(right)).sum(1, keepdim=True) * scale
            case op.Join(parts=parts):
                return torch.cat([read(part) for part in parts], dim=1)
            case op.MatMul(x=x, norm=norm, residual=residual):
                y = matrix.linear(self._normalize(read(x), norm) if norm else read(x), matrices[operation.matrix])
                return y if residual is None else read(residual) + y
            case op.RoPE(x=x, head_dim=head_dim, rotary=rotary):
                return attention.rotate(read(x), head_dim, rotary, self.batch.positions + operation.shift)
            case op.PositionGain():
                return self.position_gain(operation)
            case op.Store(keys=keys, values=values, kind=kind):
                attention.store(operation, read(keys), read(values), state.pages[kind], self.batch)
                return None
            case op.Attend(queries=queries, kind=kind, sinks=sinks, selection=selection):
                chosen, pages = None if selection is None else read(selection), state.pages[kind]
                return attention.attend(operation, read(queries), optional(sinks), chosen, pages, self.batch)
            case op.Select(queries=queries, kind=kind):
                return attention.select(operation, read(queries), state.pages[kind], self.batch)
            case op.Route(logits=logits, count=count, renormalize=renormalize, scales=scales):
                return matrix.route(read(logits), count, renormalize, optional(scales))
            case op.SigmoidRoute(logits=logits, count=count, renormalize=renormalize, bias=bias, eps=eps):
                return matrix.route_by_sigmoid(read(logits), count, renormalize, optional(bias), eps)
            case op.Experts(x=x, routing=routing, up=up, down=down, residual=residual):
                y = matrix.experts(read(x), read(routing), matrices[up], matrices[down])
                return y if residual is None else read(residual) + y
            case op.Convolve(x=x, weight=weight, bias=bias):
                states = state.recurrent[operation.kind]
                return recurrent.convolve(operation, read(x), vectors[weight], optional(bias), states, self.batch)
            case op.GatedDeltaRule(log_rate=log_rate, step_bias=step_bias):
                inputs, states = [read(value) for value in op.operands(operation)], state.recurrent[operation.kind]
                return recurrent.recur(operation, inputs, vectors[log_rate], vectors[step_bias], states, self.batch)
            case op.SelectiveScan(log_rate=log_rate, step_bias=step_bias, skip=skip):
                inputs, states = [read(value) for value in op.operands(operation)], state.recurrent[operation.kind]
                of_heads = [vectors[each] for each in (log_rate, step_bias, skip)]
                return recurrent.selective_scan(operation, inputs, of_heads, states, self.batch)
            case op.Map(x=x, function=function, scale=scale):
                y = _FUNCTIONS[function](read(x)) * scale
                return y if operation.weight is None else y * vectors[operation.weight]
            case op.Combine(first=left, second=right, operator=operator):
                runs = read(left).unflatten(1, (right.width, -1))
                return (torch.add if operator == "add" else torch.mul)(runs, read(right)[..., None]).flatten(1)

    def _normalize(self, x: Tensor, norm: op.Norm, mean_square: Tensor | None = None) -> Tensor:
        weight, bias = self.parameters.optional(norm.weight), self.parameters.optional(norm.bias)
        if bias is not None:
            return functional.layer_norm(x, x.shape[-1:], weight, bias, norm.eps)
        x = x * ((x.square().mean(-1, keepdim=True) if mean_square is None else mean_square) + norm.eps).rsqrt()
        return x if weight is None else x * weight
