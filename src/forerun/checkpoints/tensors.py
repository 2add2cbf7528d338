"""A checkpoint as a source of tensors: by name, and with its adapter merged in."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, count, groupby, pairwise, takewhile

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.lora import Adapter
from forerun.checkpoints.names import OTHER_PARTS, Location, locate, short_name
from forerun.checkpoints.ngrams import FileRows, Shard, checked_ngrams
from forerun.checkpoints.safetensors import StoredTensor, list_tensors
from forerun.errors import ModelError
from forerun.ops.blocks import MatrixPart, widened
from forerun.ops.parameters import Matrix, Ngrams, NgramTable, Part

logger = logging.getLogger(__name__)

_CONSTANTS = r"rotary_emb\.inv_freq$"  # older checkpoints save them
_DRAFTING_MODULES = r"^mtp\."  # multi-token prediction
_INTEGERS = {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.uint8}
_NGRAM_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}
_ROWS_AT_ONCE = 4096
_STAND_IN_ROWS = 1021  # a prime


class TensorSource(ABC):
    used: set[str]
    """In a source that has files, the tensors that `check_all_used` counts as read."""

    @abstractmethod
    def read(self, parts: Sequence[Part]) -> Sequence[MatrixPart]:
        """The whole tensor of each part, outputs first. Parts that a checkpoint may have fused come together."""

    def holds(self, name: str) -> bool:
        """For a tensor that a checkpoint may leave out."""
        return False

    def integers(self, name: str, length: int) -> torch.Tensor:
        """A list of tokens or of marks, as int64."""
        raise ModelError(f"The tensor {name} can only be read from safetensors. Use the drafter in that format.")

    def ngrams(self, table: NgramTable) -> Ngrams:
        """A source without files gives a small table, which all heads share."""
        part = Part(f"{table.module}.ngram_embedding.weight", (_STAND_IN_ROWS, table.width), ())
        (rows,) = widened(self.read([part]), torch.float32)
        sizes = np.full(table.count, _STAND_IN_ROWS)
        return Ngrams(np.arange(table.length) * 2 + 3, sizes, sizes * 0, rows.float().cpu().numpy().__getitem__)

    def tie(self, embeddings: str, output: str) -> bool:
        """Whether these two, which the config ties, are indeed one matrix. It is asked before either is read."""
        return True

    def check_ahead(self, matrices: Sequence[Matrix]) -> None:  # noqa: B027
        """It is called when only these are left to read, so that a refusal need not wait until they are packed."""

    def check_all_used(self, unused: Sequence[str]) -> None:  # noqa: B027
        """It is called after the last read. `unused` are patterns for tensors that may be left over."""


class FileTensors(TensorSource):
    """Tensors are mapped, not read, so only the part of each that is used comes into memory."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._name = checkpoint.name
        self._dtype = dtype
        paths = (checkpoint.source.folder / file for file in checkpoint.weight_files)
        self._tensors = {short_name(tensor.name): tensor for path in paths for tensor in list_tensors(path)}
        self._adapter = None if checkpoint.adapter is None else Adapter(checkpoint.adapter)
        self.used: set[str] = set()

    def read(self, parts: Sequence[Part]) -> list[MatrixPart]:
        tensors: list[MatrixPart] = []
        for location, group in groupby(parts, self._locate):
            together = list(group)
            heights = [part.shape[0] for part in together]
            fused = self._read(location, together[0], sum(heights))
            if together[0].layout == "interleaved" and location.expert is not None:
                tensors += [fused[place :: len(together)] for place in range(len(together))]
            else:
                tensors += [fused[start:stop] for start, stop in pairwise(accumulate(heights, initial=0))]
        return tensors

    def holds(self, name: str) -> bool:
        return locate(name, self._tensors) is not None

    def integers(self, name: str, length: int) -> torch.Tensor:
        stored = self._tensors[self._locate(Part(name, (length,), ())).name]
        if stored.dtype not in _INTEGERS or stored.shape != (length,):
            raise ModelError(
                f"{name} in {self._name} holds {list(stored.shape)} of {stored.dtype}, but the config calls for "
                f"{length:,} whole numbers. Check that config.json belongs to these weights."
            )
        return stored.map(_INTEGERS[stored.dtype]).to(torch.int64, copy=True)

    def ngrams(self, table: NgramTable) -> Ngrams:
        module = short_name(f"{table.module}.ngram_embedding")
        names = list(takewhile(self.holds, (f"{module}.shard_{number}.weight" for number in count())))
        names = names or [self._locate(Part(f"{module}.weight", (), ())).name]
        shards, scale = [self._tensors[name] for name in names], f"{module}.weight_scale"
        kind, is_scaled = shards[0].dtype, self.holds(scale)
        if self._adapter and not self._adapter.targets.isdisjoint([f"{module}.weight", *names]):
            raise ModelError(f"The adapter {self._name} changes {module}, which stays in its file. Merge it first.")
        for each in shards:
            is_readable = each.dtype == kind and kind in _NGRAM_TYPES and is_scaled >= kind.startswith("F8")
            if not is_readable or each.shape[1:] != (table.width,):
                raise ModelError(
                    f"{each.name} in {self._name} holds {list(each.shape)} of {each.dtype}, but Forerun reads n-gram "
                    f"embeddings only as rows of {table.width} floats, or in FP8 with one weight_scale for them all."
                )
        dtype, factor = _NGRAM_TYPES[kind], self._scalar(scale) if is_scaled else 1.0

        def decode(data: NDArray[np.uint8]) -> NDArray[np.float32]:
            return (torch.from_numpy(data).view(dtype).float() * factor).numpy()

        rows = FileRows([Shard(s.path, s.start, s.shape[0]) for s in shards], table.width * dtype.itemsize, decode)
        lengths = {"layer_multipliers": table.length, "ngram_heads_vocab_sizes": table.count}
        lengths = {f"{table.module}.{n}": size for n, size in (lengths | {"ngram_heads_offsets": table.count}).items()}
        self.used.update(names, map(short_name, [*lengths, scale]))
        return checked_ngrams(self._name, table, [self.integers(*each).tolist() for each in lengths.items()], rows)

    def tie(self, embeddings: str, output: str) -> bool:
        names = short_name(embeddings), short_name(output)
        for name, other in (names, names[::-1]):  # either name may be the one that was saved
            if other in self._tensors:
                self._tensors.setdefault(name, self._tensors[other])
        adapted = self._adapter is not None and not self._adapter.targets.isdisjoint(names)
        if adapted or names[0] not in self._tensors or not _same(*(self._tensors[name] for name in names)):
            return False
        self.used.update(names)
        return True

    def check_all_used(self, unused: Sequence[str]) -> None:
        adapted = self._adapter.targets if self._adapter else set()
        if stray := sorted(name for name in adapted - self.used if not OTHER_PARTS.match(name)):
            raise ModelError(
                f"The adapter {self._name} changes {stray[0]}, which its base does not have. "
                "Check base_model_name_or_path in its adapter_config.json."
            )
        left = self._tensors.keys() - self.used
        if others := {name for name in left if OTHER_PARTS.match(name)}:
            size = sum(self._tensors[name].end - self._tensors[name].start for name in others)
            logger.info(
                "Only the text side of %s is loaded: its %.2f GB for images or sound are skipped.",
                self._name,
                size / 1e9,
            )
        expected = re.compile("|".join([_CONSTANTS, _DRAFTING_MODULES, *unused]))
        if names := sorted(name for name in left - others if not expected.search(name)):
            logger.warning(
                "%s holds %d tensors that its config has no use for, such as %s.", self._name, len(names), names[0]
            )

    def _scalar(self, name: str) -> float:
        if (stored := self._tensors[name].read()).numel() != 1:
            raise ModelError(f"{name} in {self._name} holds {stored.numel():,} numbers, and Forerun reads only one.")
        return float(stored)

    def _locate(self, part: Part) -> Location:
        location = locate(part.name, self._tensors)
        if location is None and self._adapter is not None:
            location = locate(part.name, self._adapter.replacements)
        if location is None:
            raise ModelError(
                f"{self._name} lacks the tensor {part.name}, which its config calls for. "
                "Check that config.json belongs to these weights, or download the model again."
            )
        return location

    def _read(self, location: Location, part: Part, height: int) -> MatrixPart:
        key, expert = location
        replacement = None if self._adapter is None else self._adapter.replacements.get(key)
        stored = replacement or self._tensors[key]
        # Experts that were taken out of an interleaved stack are ordinary modules.
        interleaved = part.layout == "interleaved" and expert is not None
        transposed = (part.layout == "transposed" or interleaved) and len(part.shape) == 2
        transposed |= is_transposed_stack(stored, part, height)
        expected = (height, *part.shape[1:])[:: -1 if transposed else 1]
        if expert is not None:
            expected = (max(expert + 1, *stored.shape[:1]), *expected)
        if stored.shape != expected:
            way_out = (
                "If the adapter grew the vocabulary, merge it with PEFT's merge_and_unload() and load the result."
                if replacement
                else "Check that config.json belongs to these weights."
            )
            raise ModelError(
                f"{stored.name} in {self._name} has the shape {list(stored.shape)}, "
                f"but the config calls for {list(expected)}. {way_out}"
            )
        self.used.add(key)
        tensor = stored.read() if expert is None else stored.read()[expert]
        if transposed:
            tensor = tensor.T.contiguous()
        if tensor.dtype == torch.float64:
            tensor = tensor.float()
        return tensor if self._adapter is None else self._adapter.merge(key, tensor, self._dtype)


def is_transposed_stack(stored: StoredTensor, part: Part, height: int) -> bool:
    """A square one counts as plain, as in transformers."""
    shape = stored.shape[1:]
    return part.layout == "stacked_either_way" and shape == (*part.shape[1:], height) != shape[::-1]


def _same(first: StoredTensor, second: StoredTensor) -> bool:
    """Some tied models save the matrix twice, and some fine-tunes untie it without saying so in their config."""
    if first == second:
        return True
    pieces = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, first.shape[0], _ROWS_AT_ONCE))
    return first.shape == second.shape and all(torch.equal(first.read()[rows], second.read()[rows]) for rows in pieces)
