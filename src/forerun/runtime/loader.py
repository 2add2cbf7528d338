"""Turns a checkpoint's tensors into a back end's matrices and norms, holding one matrix of the file at a time."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.lora import Adapter
from forerun.checkpoints.safetensors import StoredTensor, list_tensors, short_name
from forerun.errors import ModelError
from forerun.ops.base import Ops
from forerun.ops.types import Activation, Linear, Norm, Storage
from forerun.runtime.dummy import random_tensor
from forerun.runtime.spec import ModelSpec

logger = logging.getLogger("forerun.models")

_OUTPUT = "lm_head.weight"
_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")  # older checkpoints save these constants
_ROWS_AT_ONCE = 4096


class Loader:
    """A family names its modules, and says of each matrix which way tensor parallelism splits it."""

    def __init__(self, checkpoint: Checkpoint, ops: Ops, dtype: Storage, storage: Storage, tables: Storage) -> None:
        self.ops = ops
        self._name = checkpoint.name
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._storage = storage
        self._table_storage = tables
        paths = (checkpoint.source.folder / shard for shard in checkpoint.shards)
        self._tensors = {short_name(tensor.name): tensor for path in paths for tensor in list_tensors(path)}
        self._adapter = None if checkpoint.adapter is None else Adapter(checkpoint.adapter)
        self._used: set[str] = set()
        self._dummy = checkpoint.dummy

    def split_by_outputs(
        self,
        modules: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        activation: Activation = "none",
        transposed: bool = False,
    ) -> Linear:
        """One matrix from modules that read the same input, each given with its number of outputs."""
        parts = [self._read(f"{name}.weight", (outputs, inputs), transposed) for name, outputs in modules.items()]
        biases = torch.cat([self._vector(f"{name}.bias", size) for name, size in modules.items()]) if bias else None
        return self.ops.pack(parts, self._storage, biases, activation)

    def split_by_inputs(
        self, module: str, outputs: int, inputs: int, bias: bool = False, transposed: bool = False
    ) -> Linear:
        """A matrix whose result is added to the residual stream."""
        matrix = self._read(f"{module}.weight", (outputs, inputs), transposed)
        return self.ops.pack([matrix], self._storage, self._vector(f"{module}.bias", outputs) if bias else None)

    def table(self, module: str, rows: int, width: int) -> Linear:
        """A matrix with a row for each token or position."""
        return self.ops.pack([self._read(f"{module}.weight", (rows, width))], self._table_storage)

    def token_table(self, module: str, spec: ModelSpec) -> Linear:
        return self.table(module, spec.vocab_size, spec.hidden_size)

    def vocabulary(self, module: str, spec: ModelSpec) -> tuple[Linear, Linear]:
        """The embeddings and the output layer: one object if they are tied.

        Call this first. These are the largest tensors, and reading them adds least to the peak before the rest is in.
        """
        name = short_name(f"{module}.weight")
        if spec.tied and _OUTPUT in self._tensors:  # either name may be the one that was saved
            self._tensors.setdefault(name, self._tensors[_OUTPUT])
        embeddings = self.token_table(module, spec)
        if spec.tied and self._dummy:
            return embeddings, embeddings
        if spec.tied:
            output = self._tensors.setdefault(_OUTPUT, self._tensors[name])
            adapted = self._adapter is not None and self._adapter.targets & {name, _OUTPUT}
            if not adapted and _same(self._tensors[name], output):
                self._used.add(_OUTPUT)
                return embeddings, embeddings
        return embeddings, self.token_table("lm_head", spec)

    def norm(self, module: str, width: int, eps: float, bias: bool = False) -> Norm:
        weight = self._vector(f"{module}.weight", width).to(self.ops.device)
        return Norm(weight, eps, self._vector(f"{module}.bias", width).to(self.ops.device) if bias else None)

    def check_all_used(self) -> None:
        if self._adapter is not None and (stray := sorted(self._adapter.targets - self._used)):
            raise ModelError(
                f"The adapter {self._name} changes {stray[0]}, which its base does not have. "
                "Check base_model_name_or_path in its adapter_config.json."
            )
        if unused := sorted(name for name in self._tensors.keys() - self._used if not name.endswith(_BUFFERS)):
            logger.warning(
                "%s holds %d tensors that its config has no use for, such as %s.", self._name, len(unused), unused[0]
            )

    def _vector(self, name: str, width: int) -> Tensor:
        return self._read(name, (width,)).to(torch.float32, copy=True)

    def _read(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Tensor:
        if self._dummy:
            return random_tensor(name, shape, self._dtype, self.ops.device)
        key = short_name(name)
        replacement = None if self._adapter is None else self._adapter.replacements.get(key)
        stored = replacement or self._tensors.get(key)
        if stored is None:
            raise ModelError(
                f"{self._name} lacks the tensor {name}, which its config calls for. "
                "Check that config.json belongs to these weights, or download the model again."
            )
        expected = shape[::-1] if transposed else shape
        if stored.shape != expected:
            way_out = (
                "If the adapter grew the vocabulary, merge it with PEFT's merge_and_unload() and load the result."
                if replacement
                else "Check that config.json belongs to these weights."
            )
            raise ModelError(
                f"{name} in {self._name} has the shape {list(stored.shape)}, "
                f"but the config calls for {list(expected)}. {way_out}"
            )
        self._used.add(key)
        tensor = stored.read().T.contiguous() if transposed else stored.read()
        if tensor.dtype == torch.float64:
            tensor = tensor.float()
        return tensor if self._adapter is None else self._adapter.merge(key, tensor, self._dtype)


def _same(first: StoredTensor, second: StoredTensor) -> bool:
    """Some tied models save the matrix twice, and some fine-tunes untie it without saying so in their config."""
    if first == second:
        return True
    pieces = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, first.shape[0], _ROWS_AT_ONCE))
    return first.shape == second.shape and all(torch.equal(first.read()[rows], second.read()[rows]) for rows in pieces)
