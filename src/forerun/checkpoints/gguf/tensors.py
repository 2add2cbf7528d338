"""A GGUF file as a source of tensors, under their Hugging Face names and in transformers' arrangement."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType, dequantize

from forerun.checkpoints.gguf import blocks
from forerun.checkpoints.gguf.conversion import restore
from forerun.checkpoints.gguf.header import GgufTensor
from forerun.checkpoints.gguf.model import GgufModel
from forerun.checkpoints.gguf.names import locate
from forerun.checkpoints.names import Location
from forerun.checkpoints.ngrams import FileRows, Shard, checked_ngrams
from forerun.checkpoints.tensors import TensorSource
from forerun.config.model_fields import Fields
from forerun.errors import ModelError
from forerun.ops.blocks import BlockFormat, MatrixPart, widened
from forerun.ops.parameters import Matrix, Ngrams, NgramTable, Part

_ROTARY_TABLES = r"^rope_|\.attn_rot_embd\."
_NGRAM_TABLE = "per_layer_token_embd.weight"
_INTEGERS = {GGMLQuantizationType.I64: torch.int64, GGMLQuantizationType.I32: torch.int32}
_OLLAMAS_DRAFTING = "mtp."  # its converter copies a multi-token module as it is
_WAY_OUT = "Download or convert the model again."


class _Place(NamedTuple):
    tensor: GgufTensor
    rows: slice
    """Of the part's own kind, counted through all experts. A vector has one element in each."""


class GgufTensors(TensorSource):
    def __init__(self, model: GgufModel, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype
        self.used: set[str] = set()

    def read(self, parts: Sequence[Part]) -> list[MatrixPart]:
        model, results = self._model, []
        for part, (tensor, rows) in zip(parts, _find(model, parts), strict=True):
            self.used.add(tensor.name)
            data = tensor.map()
            data = data.reshape(-1, data.shape[-1])
            if len(part.shape) == 2:
                values = blocks.unpack(data[rows], tensor.type, self._dtype)
            else:
                (whole,) = widened([blocks.unpack(data, tensor.type, torch.float32)], torch.float32)
                values = whole.view(-1, *part.shape[1:])[rows]
            is_original = tensor.name.startswith(_OLLAMAS_DRAFTING)
            results.append(values if is_original else restore(part.name, values, model.declared, model.config))
        return results

    def holds(self, name: str) -> bool:
        return _locate(self._model, name).name in self._model.tensors

    def ngrams(self, table: NgramTable) -> Ngrams:
        """A file has one table, and the constants of its hashes in its header."""
        model, tensor = self._model, self._model.tensors.get(_NGRAM_TABLE)
        if _NGRAM_TABLE in self.used or not tensor or tensor.shape[1:] != (table.width,):
            raise ModelError(
                f"{model.name} lacks {_NGRAM_TABLE} with rows of {table.width} for {table.module}. {_WAY_OUT}"
            )
        self.used.add(_NGRAM_TABLE)
        hashes = Fields(model.config["ngram_hashes"], f"the header of {model.path}")
        constants = [hashes.integers(key, []) for key in ("layer_multipliers", "head_vocab_sizes", "head_offsets")]
        shard = Shard(tensor.path, tensor.start, tensor.shape[0])
        rows = FileRows([shard], (tensor.end - tensor.start) // shard.rows, partial(dequantize, qtype=tensor.type))
        return checked_ngrams(model.name, table, constants, rows)

    def integers(self, name: str, length: int) -> torch.Tensor:
        """The only such tensor is `d2t`, whose offsets the converter has turned into tokens."""
        ((tensor, _),) = _find(self._model, [Part(name, (length,), ())])
        if tensor.type not in _INTEGERS:
            raise ModelError(f"{name} in {tensor.path} holds {tensor.type.name}, and no whole numbers. {_WAY_OUT}")
        self.used.add(tensor.name)
        return torch.from_numpy(tensor.map()).view(_INTEGERS[tensor.type]).flatten() - torch.arange(length)

    def check_ahead(self, matrices: Sequence[Matrix]) -> None:
        parts = (part for matrix in matrices for biases in (False, True) for part in matrix.parts_of(0, biases))
        self.used.update(_locate(self._model, part.name).name for part in parts)
        self.check_all_used(())

    def check_all_used(self, unused: Sequence[str]) -> None:
        """A converter drops what is not needed, so a tensor that is left stands for arithmetic that we lack."""
        model = self._model
        spare = re.compile("|".join([_ROTARY_TABLES, *model.declared.spare]))
        layers = model.config["num_hidden_layers"]
        for name in sorted(model.tensors.keys() - self.used):
            layer = re.match(r"blk\.(\d+)\.", name)
            drafts = layer and int(layer[1]) >= layers and f"blk.{layers}.nextn.eh_proj.weight" in model.tensors
            if not drafts and not name.startswith(_OLLAMAS_DRAFTING) and not spare.search(name):
                raise ModelError(
                    f"{model.name} holds the tensor {name}, for which Forerun's {model.architecture} has no use. "
                    "Choose another model, or another conversion of this one."
                )


def stored_formats(model: GgufModel, matrix: Matrix) -> list[BlockFormat | None]:
    return [blocks.block_format(place.tensor.type) for place in _find(model, matrix.parts_of(0))]


def _find(model: GgufModel, parts: Sequence[Part]) -> Iterator[_Place]:
    """Refuses a tensor that is missing, or has another shape than the header's sizes call for."""
    for (name, expert), group in groupby(parts, lambda part: _locate(model, part.name)):
        if name not in model.tensors:
            raise ModelError(f"{model.name} lacks the tensor {name}, which its header calls for. {_WAY_OUT}")
        tensor, together = model.tensors[name], list(group)
        height = sum(part.shape[0] for part in together)
        expected = (*([] if expert is None else [model.config["num_experts"]]), height, *together[0].shape[1:])
        shape = (
            (math.prod(tensor.shape),) if len(expected) == 1 else tensor.shape
        )  # a norm may have a row for each group
        if _squeezed(shape) != _squeezed(expected) or (len(expected) == 2 and tensor.shape[-1] != expected[-1]):
            raise ModelError(
                f"The tensor {name} in {tensor.path} has the shape {list(tensor.shape)}, "
                f"but the header's sizes call for {list(expected)}. {_WAY_OUT}"
            )
        start = (expert or 0) * height
        for part in together:
            yield _Place(tensor, slice(start, start + part.shape[0]))
            start += part.shape[0]


def _locate(model: GgufModel, name: str) -> Location:
    return locate(name, model.declared, model.tensors, model.config["num_hidden_layers"])


def _squeezed(shape: Sequence[int]) -> list[int]:
    """Writers differ in which axes of length 1 they keep."""
    return [length for length in shape if length != 1]
