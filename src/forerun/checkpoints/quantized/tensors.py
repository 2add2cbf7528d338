"""A quantized checkpoint as a source of tensors. Those that it leaves in floats are read as usual."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.names import Location
from forerun.checkpoints.quantized.module import Module
from forerun.checkpoints.quantized.scheme import Scheme
from forerun.checkpoints.quantized.unpacking import block_format, unpack
from forerun.checkpoints.tensors import FileTensors, is_transposed_stack
from forerun.errors import ModelError
from forerun.ops.blocks import BlockFormat, MatrixPart
from forerun.ops.parameters import Matrix, Part

_BESIDE_WEIGHT = {
    "weight_scale": "scales",
    "weight_scale_inv": "scales",  # a factor too, despite its name
    "weight_zero_point": "zeros",
    "weight_g_idx": "groups",
    "weight_shape": "shape",
}
_SPELLINGS = {
    "qweight": ("weight", {"scales": "scales", "qzeros": "zeros", "g_idx": "groups"}),
    "weight_packed": ("weight", _BESIDE_WEIGHT),
    "weight": ("weight", _BESIDE_WEIGHT),
    **{f"{stack}_blocks": (stack, {f"{stack}_scales": "scales"}) for stack in ("gate_up_proj", "down_proj")},
    **{stack: (stack, {f"{stack}_scale_inv": "scales"}) for stack in ("gate_up_proj", "down_proj")},
}
"""By the last word in the name of the codes: that of the matrix that they stand for, and the roles of the others."""
_OF_ACTIVATIONS = r"[._](input|output|activation|q|k|v|kv)_(scale|zero_point)$"


class QuantizedTensors(FileTensors):
    def __init__(self, checkpoint: Checkpoint, scheme: Scheme, dtype: torch.dtype) -> None:
        super().__init__(checkpoint, dtype)
        self._scheme = scheme
        self._modules: dict[str, Module] = {}
        for name in list(self._tensors):
            if name.rpartition(".")[2] in _SPELLINGS and ".ngram_embedding." not in name:
                self._gather(name)

    def tie(self, embeddings: str, output: str) -> bool:
        return output not in self._modules and super().tie(embeddings, output)

    def check_all_used(self, unused: Sequence[str]) -> None:
        # GPTQ's writers give every module a bias, which is zero where the model has none.
        for name in [name for name in self._tensors.keys() - self.used if name.endswith(".bias")]:
            if f"{name.removesuffix('bias')}weight" in self._modules and not self._tensors[name].read().any():
                self.used.add(name)
        super().check_all_used([*unused, _OF_ACTIVATIONS])

    def _gather(self, name: str) -> None:
        """Puts the codes under the name of their matrix, and takes the tensors that belong to them off the list."""
        module, _, last = name.rpartition(".")
        matrix, roles = _SPELLINGS[last]
        names = {role: f"{module}.{word}" for word, role in roles.items() if f"{module}.{word}" in self._tensors}
        if matrix == last and self._tensors[name].dtype in ("F16", "BF16", "F32", "F64"):
            return
        tensors = {role: self._tensors.pop(each) for role, each in (names | {"codes": name}).items()}
        self._tensors[f"{module}.{matrix}"] = tensors["codes"]
        own = tensors["codes"].name.removesuffix(last) + matrix
        self._modules[f"{module}.{matrix}"] = Module(own.removesuffix(".weight"), tensors)

    def _read(self, location: Location, part: Part, height: int) -> MatrixPart:
        if location.name not in self._modules:
            return super()._read(location, part, height)
        transposed = is_transposed_stack(self._tensors[location.name], part, height)
        module = replace(self._modules[location.name], expert=location.expert, transposed=transposed)
        packing = self._scheme.packing(module.name)
        if packing is None or len(part.shape) != 2:
            raise ModelError(
                f"{module.name} in {self._name} is quantized, but its quantization_config does not say how. "
                "Check that config.json belongs to these weights."
            )
        self.used.add(location.name)
        return unpack(module, packing, height, part.shape[1])


def stored_formats(scheme: Scheme, matrix: Matrix) -> list[BlockFormat | None]:
    """What the config leads us to expect. Tables and routers are seldom quantized, and are counted as floats."""

    def of_part(part: Part) -> BlockFormat | None:
        packing = scheme.expected(part.name.removesuffix(".weight")) if matrix.role in ("layer", "precise") else None
        is_cut = matrix.inputs < part.shape[1]
        return None if packing is None or (packing.scattered and is_cut) else block_format(packing, part.shape[1])

    return [of_part(part) for part in matrix.parts_of(0)]
