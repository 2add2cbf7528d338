"""A back end on which a head's program can be differentiated."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops import operations as op
from forerun.ops.base import Executable
from forerun.ops.blocks import MatrixPart
from forerun.ops.parameters import Parameters
from forerun.ops.program import Program
from forerun.ops.reference import ReferenceOps
from forerun.ops.reference.frame import ReferenceFrame
from forerun.ops.reference.matrix import PlainMatrix
from forerun.ops.state import NO_STATE
from forerun.ops.types import Activation, Linear, Storage

Multiply = Callable[[str, Tensor, Tensor], Tensor]
"""Given a matrix's name, an input and the matrix, returns `input @ matrix.T`."""


class DifferentiableOps(ReferenceOps):
    """The reference's operations on the very tensors that it is given, so that gradients reach those.

    The products with a layer's weights go through `multiply`, where training adds dropout and mixed precision.
    """

    def __init__(self, device: torch.device, multiply: Multiply) -> None:
        super().__init__(device)
        self._multiply = multiply

    def pack(
        self, parts: Sequence[MatrixPart], storage: Storage, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        (part,) = parts
        return PlainMatrix(part.shape[1], len(part), activation, storage, part.nbytes, (part,), bias)

    def bind(self, program: Program, parameters: Parameters) -> Executable:
        return lambda rows, batch, state: _Frame(program, parameters, self._multiply)


class _Frame(ReferenceFrame):
    """It spares the reference's copies, each of which the backward pass would pay for again."""

    def __init__(self, program: Program, parameters: Parameters, multiply: Multiply) -> None:
        super().__init__(program, parameters, None, NO_STATE)
        self._multiply = multiply

    def compute(self, operation: op.Kernel) -> Tensor | None:
        match operation:
            case op.MatMul():
                return self._product(operation)
            case op.Map(x=x, function="identity", scale=scale, weight=weight) if weight:
                given = self.read(x)
                rows = given[:1] if given.stride(0) == 0 else given  # equal rows are computed once, and broadcast
                return rows * (self.parameters.vectors[weight] * scale)
            case op.Map(x=x, function="silu", scale=1.0, weight=None):
                return functional.silu(self.read(x))
        return super().compute(operation)

    def _product(self, operation: op.MatMul) -> Tensor:
        matrix, (part,) = self.parameters.matrices[operation.matrix], operation.matrix.parts
        assert isinstance(matrix, PlainMatrix) and matrix.activation == "none" and not operation.norm
        (weights,), x = matrix.parts, self.read(operation.x)
        assert isinstance(weights, Tensor)
        y = x @ weights.T if part.layout == "transposed" else self._multiply(part.name, x, weights)
        y = y if matrix.bias is None else y + matrix.bias
        return y if operation.residual is None else self.read(operation.residual) + y
