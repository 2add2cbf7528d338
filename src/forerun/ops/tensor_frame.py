"""The replay of the back ends that launch one operation at a time, and keep each buffer in a tensor."""

from abc import abstractmethod

from torch import Tensor

from forerun.ops.base import Frame
from forerun.ops.operations import Columns, Kernel, PositionGain, result
from forerun.ops.parameters import Parameters
from forerun.ops.program import Program
from forerun.ops.state import State
from forerun.ops.types import LONG_TEXT, Batch


class TensorFrame(Frame):
    def __init__(self, program: Program, parameters: Parameters, batch: Batch | None, state: State) -> None:
        self.program = program
        self.parameters = parameters
        self.state = state
        self._batch = batch
        self._buffers: dict[int, Tensor] = {}

    @property
    def batch(self) -> Batch:
        assert self._batch is not None, "this program needs a batch"
        return self._batch

    @abstractmethod
    def compute(self, operation: Kernel) -> Tensor | None:
        """The operation's result, in a new tensor."""

    def position_gain(self, operation: PositionGain) -> Tensor:
        periods = self.batch.positions[:, None] % LONG_TEXT // operation.period
        return 1 + operation.beta * periods.float().log1p()

    def run(self, first: int, end: int) -> None:
        for operation, dead in zip(self.program.operations[first:end], self.program.last_uses[first:end], strict=True):
            if isinstance(operation, Kernel):
                tensor, out = self.compute(operation), result(operation)
                if out is not None and tensor is not None:
                    self.write(out, tensor)
            for buffer in dead:
                self._buffers.pop(buffer, None)

    def read(self, value: Columns) -> Tensor:
        tensor = self._buffers[value.buffer]
        return tensor if value.width == tensor.shape[1] else tensor[:, value.start : value.start + value.width]

    def write(self, value: Columns, tensor: Tensor) -> None:
        self._buffers[value.buffer] = tensor
