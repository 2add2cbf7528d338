"""A model's packed matrices as an entry of the cache. Their bytes mean nothing here."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import torch

from forerun.checkpoints.cache.file import Bytes, Entry
from forerun.checkpoints.cache.folder import CacheFolder
from forerun.checkpoints.cache.keys import key_of
from forerun.checkpoints.cache.origin import Origin
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.source import ADAPTER_CONFIG, CONFIG
from forerun.ops.base import MappingOps
from forerun.ops.parameters import Matrix
from forerun.ops.types import Linear, LinearStack, Storage


class Packed(NamedTuple):
    matrices: Mapping[Matrix, Linear]
    used: set[str]
    """The names of the checkpoint's tensors that went into them."""


def weights_key(checkpoint: Checkpoint) -> str:
    """Changes with the weights, the adapter or the config. It fetches the weights if need be."""
    checkpoint.fetch_weights()
    adapter, gguf = checkpoint.adapter, checkpoint.gguf
    scale = adapter and (adapter.alpha, adapter.alpha_pattern, adapter.rank_stabilized)
    return key_of(checkpoint.weight_paths, checkpoint.config, gguf and gguf.tensors, scale)


class WeightCache:
    def __init__(
        self, checkpoint: Checkpoint, matrices: Sequence[Matrix], ops: MappingOps, storages: Sequence[Storage]
    ) -> None:
        """Make it before any weight is read, so that a file which changes meanwhile never finds this entry.

        `matrices` name the rows and columns of a rank's own part.
        """
        self._folder = CacheFolder()
        self._checkpoint, self._matrices, self._ops = checkpoint, matrices, ops
        self._key = key_of([], weights_key(checkpoint), matrices, storages, ops.layout, torch.__version__)

    def find(self) -> Packed | None:
        if (entry := self._folder.find(self._key, self._ops.threads)) is None:
            return None
        notes, arrays, ops = entry.notes, iter(entry.arrays), self._ops
        linears: list[Linear] = []
        for matrix, stored in zip(self._matrices, notes["matrices"], strict=True):
            if isinstance(stored, int):
                linears.append(linears[stored])
            else:
                experts = [ops.adopt(description, list(islice(arrays, count))) for description, count in stored]
                linears.append(ops.stack(experts) if matrix.experts else experts[0])
        return Packed(dict(zip(self._matrices, linears, strict=True)), set(notes["used"]))

    def keep(self, packed: Packed) -> bool:
        """Whether `find` can now be expected to give the same."""
        linears = [packed.matrices[matrix] for matrix in self._matrices]
        arrays: list[Bytes] = []
        stored: list[int | list[tuple[str, int]]] = []  # for a tied matrix, the place of the other
        for place, linear in enumerate(linears):
            if (first := linears.index(linear)) < place:
                stored.append(first)
                continue
            experts = list(map(self._ops.export, linear.experts if isinstance(linear, LinearStack) else [linear]))
            stored.append([(description, len(memory)) for description, memory in experts])
            arrays += [array for _, memory in experts for array in memory]
        notes = {"origin": _origin(self._checkpoint), "matrices": stored, "used": sorted(packed.used)}
        return self._folder.keep(self._key, Entry(notes, arrays), f"the packed weights of {self._checkpoint.name}")


def _origin(checkpoint: Checkpoint) -> Origin:
    place, configs = checkpoint.source.folder, [checkpoint.source.folder / CONFIG]
    if checkpoint.gguf:
        place, configs = checkpoint.gguf.path, []
    elif checkpoint.adapter:
        place = checkpoint.adapter.source.folder
        configs.append(place / ADAPTER_CONFIG)
    return Origin.of(place, checkpoint.weight_paths, configs, "torch")
