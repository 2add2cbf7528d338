"""The training data: texts that the target has scored, on disk in shards that are each written once."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from forerun.checkpoints.writing import write_tensors
from forerun.errors import InputError
from forerun.training.pausing import NO_PAUSE, Pauser

_VERSION = 1
_BRANCHING_VERSION = 2  # of a shard with branches
SHARD_TOKENS = 2048


class Example(NamedTuple):
    """One text, with what the target computed at each token.

    The tensors have rows only for the text's last tokens, since an opening that came from the prefix cache has none.
    """

    number: int
    """Identifies the prompt, so that none is used twice."""
    tokens: list[int]
    answer: int
    """Where the part that is like the target's own answers begins."""
    hidden: Tensor
    """[rows, taps, width], each scaled to a mean square of 1."""
    alternatives: Tensor
    """[rows, count]: the likeliest next tokens, best first."""
    logprobs: Tensor
    branches: Sequence[tuple[int, int]] = ()
    """Rejected guesses, each as the row that it followed and its token. Their rows come after those of the text."""

    @property
    def text_rows(self) -> int:
        return len(self.hidden) - len(self.branches)


class Shard(NamedTuple):
    path: Path
    numbers: list[int]
    """The `number` of each of its examples."""
    tokens: int
    seconds: float
    """How long the target took to generate and score its examples."""


class Dataset:
    """Refuses a folder whose shards are damaged, or come from another target or another version."""

    def __init__(self, folder: Path, target: str, taps: Sequence[int], pause: Pauser = NO_PAUSE) -> None:
        self.taps = tuple(taps)
        self._pause = pause
        self._folder = folder
        self._identities = [json.dumps({"version": each, "target": target}) for each in (_VERSION, _BRANCHING_VERSION)]
        self.shards = pause.during(lambda: [self._open(path) for path in sorted(folder.glob("shard-*.safetensors"))])

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def seconds(self) -> float:
        return sum(shard.seconds for shard in self.shards)

    @property
    def numbers(self) -> set[int]:
        return {number for shard in self.shards for number in shard.numbers}

    def add(self, examples: Sequence[Example], seconds: float) -> None:
        """Write a shard of examples that took the target this long."""
        self.shards.append(self._pause.during(lambda: self._write(examples, seconds)))

    def keep_latest(self, tokens: int) -> None:
        """Delete the oldest shards, but keep at least this many tokens."""
        while len(self.shards) > 1 and self.tokens - self.shards[0].tokens >= tokens:
            self._pause.during(self.shards.pop(0).path.unlink)

    def examples(self, shard: Shard) -> list[Example]:
        return self._pause.during(lambda: self._read(shard))

    def _write(self, examples: Sequence[Example], seconds: float) -> Shard:
        hidden = torch.cat([example.hidden for example in examples])
        tensors = {f"hidden.{tap}": hidden[:, place] for place, tap in enumerate(self.taps)}
        tensors["texts"] = torch.tensor([(x.number, len(x.tokens), len(x.hidden), x.answer) for x in examples])
        tensors["tokens"] = torch.tensor([token for example in examples for token in example.tokens], dtype=torch.int32)
        tensors["alternatives"] = torch.cat([example.alternatives for example in examples])
        tensors["logprobs"] = torch.cat([example.logprobs for example in examples])
        if branches := [(place, *branch) for place, example in enumerate(examples) for branch in example.branches]:
            tensors["branches"] = torch.tensor(branches, dtype=torch.int32)
        place = int(self.shards[-1].path.stem.removeprefix("shard-")) + 1 if self.shards else 0
        path = self._folder / f"shard-{place:06}.safetensors"
        write_tensors(path, tensors, {"identity": self._identities[bool(branches)], "seconds": str(seconds)})
        if not self._folder.stat().st_mode & 0o077:  # so that a copy of a private shard is private too
            path.chmod(0o600)
        return self._open(path)

    def _read(self, shard: Shard) -> list[Example]:
        with safe_open(shard.path, "pt") as file:
            numbers, lengths, rows, answers = file.get_tensor("texts").T.tolist()
            texts = [text.tolist() for text in file.get_tensor("tokens").split(lengths)]
            hidden = torch.stack([file.get_tensor(f"hidden.{tap}") for tap in self.taps], dim=1)
            columns = hidden, file.get_tensor("alternatives"), file.get_tensor("logprobs")
            branches: list[list[tuple[int, int]]] = [[] for _ in numbers]
            for place, row, token in file.get_tensor("branches").tolist() if "branches" in file.keys() else ():  # noqa: SIM118
                branches[place].append((row, token))
        return list(map(Example, numbers, texts, answers, *(column.split(rows) for column in columns), branches))

    def _open(self, path: Path) -> Shard:
        try:
            with safe_open(path, "pt") as file:
                notes, texts = file.metadata() or {}, file.get_tensor("texts")
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}). Delete it and run again: the rest is kept.") from None
        if notes.get("identity") not in self._identities:
            raise InputError(
                f"{self._folder} holds the training of another model, or of another version of Forerun. "
                "Delete it, or name another folder."
            )
        return Shard(path, texts[:, 0].tolist(), int(texts[:, 2].sum()), float(notes["seconds"]))
