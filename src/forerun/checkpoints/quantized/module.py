"""The tensors that together hold one quantized matrix, or one stack of experts."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.checkpoints.safetensors import StoredTensor
from forerun.errors import ModelError

FLOATS = ("F16", "BF16", "F32")

_DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F8_E4M3": torch.uint8,
    "I8": torch.uint8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
"""Single bytes are read as their bits."""


@dataclass(frozen=True)
class Module:
    name: str
    """As the checkpoint spells it."""
    tensors: Mapping[str, StoredTensor]
    """By their roles: codes, scales, zeros and groups."""
    expert: int | None = None
    """Which one to read, if they are stacked."""
    transposed: bool = False

    def read(self, role: str, shape: tuple[int, ...], *dtypes: str) -> Tensor:
        """Refuses a tensor that is missing, or is not what the config calls for."""
        if role not in self.tensors:
            raise ModelError(f"{self.tensors['codes'].path} lacks the {role} of {self.name}. Download the model again.")
        stored, shape = self.tensors[role], shape[::-1] if self.transposed else shape
        expected = shape if self.expert is None else (max((self.expert + 1, *stored.shape[:1])), *shape)
        if stored.dtype not in dtypes or _squeezed(stored.shape) != _squeezed(expected):
            raise ModelError(
                f"{stored.name} in {stored.path} is {stored.dtype} {list(stored.shape)}, but the config calls for "
                f"{' or '.join(dtypes)} {list(expected)}. Check that config.json belongs to these weights."
            )
        tensor = stored.map(_DTYPES[stored.dtype]).view(expected)
        tensor = tensor if self.expert is None else tensor[self.expert]
        return tensor.T.contiguous() if self.transposed else tensor


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Writers differ in which axes of length 1 they keep."""
    return [length for length in shape if length != 1]
