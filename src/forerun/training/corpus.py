"""What the target has taught so far, kept on disk in shards that are each written once."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from forerun.errors import InputError
from forerun.files.atomic import write_atomically

_VERSION = 1


class Lesson(NamedTuple):
    """One text. The tensors have a row for each of its last tokens: an opening shared with another has none."""

    number: int
    """Its script's."""
    tokens: list[int]
    answer: int
    """Where the part that is like the target's own answers begins."""
    hidden: Tensor
    """[rows, taps, width], each scaled to a mean square of 1."""
    alternatives: Tensor
    """[rows, count]: the likeliest next tokens, best first."""
    logprobs: Tensor


class Shard(NamedTuple):
    path: Path
    numbers: list[int]
    tokens: int
    seconds: float
    """How long the target took over it."""


class Corpus:
    """Refuses a folder whose shards are damaged, or come from another target or another version."""

    def __init__(self, folder: Path, target: str, taps: Sequence[int]) -> None:
        self.taps = tuple(taps)
        self._folder = folder
        self._identity = json.dumps({"version": _VERSION, "target": target})
        self.shards = [self._open(path) for path in sorted(folder.glob("shard-*.safetensors"))]

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def seconds(self) -> float:
        return sum(shard.seconds for shard in self.shards)

    def add(self, lessons: Sequence[Lesson], seconds: float) -> None:
        hidden = torch.cat([lesson.hidden for lesson in lessons])
        tensors = {f"hidden.{tap}": hidden[:, place].contiguous() for place, tap in enumerate(self.taps)}
        tensors["texts"] = torch.tensor([(x.number, len(x.tokens), len(x.hidden), x.answer) for x in lessons])
        tensors["tokens"] = torch.tensor([token for lesson in lessons for token in lesson.tokens], dtype=torch.int32)
        tensors["alternatives"] = torch.cat([lesson.alternatives for lesson in lessons])
        tensors["logprobs"] = torch.cat([lesson.logprobs for lesson in lessons])
        place = int(self.shards[-1].path.stem.removeprefix("shard-")) + 1 if self.shards else 0
        path = self._folder / f"shard-{place:06}.safetensors"
        write_atomically(path, save(tensors, {"identity": self._identity, "seconds": str(seconds)}))
        self.shards.append(self._open(path))

    def lessons(self, shard: Shard) -> Iterator[Lesson]:
        with safe_open(shard.path, "pt") as file:
            numbers, lengths, rows, answers = file.get_tensor("texts").T.tolist()
            texts = [text.tolist() for text in file.get_tensor("tokens").split(lengths)]
            hidden = torch.stack([file.get_tensor(f"hidden.{tap}") for tap in self.taps], dim=1)
            columns = hidden, file.get_tensor("alternatives"), file.get_tensor("logprobs")
        return map(Lesson, numbers, texts, answers, *(column.split(rows) for column in columns))

    def _open(self, path: Path) -> Shard:
        try:
            with safe_open(path, "pt") as file:
                notes, texts = file.metadata() or {}, file.get_tensor("texts")
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}). Delete it and run again: the rest is kept.") from None
        if notes.get("identity") != self._identity:
            raise InputError(
                f"{self._folder} holds the training of another model, or of another version of Forerun. "
                "Delete it, or give another --output."
            )
        return Shard(path, texts[:, 0].tolist(), int(texts[:, 2].sum()), float(notes["seconds"]))
