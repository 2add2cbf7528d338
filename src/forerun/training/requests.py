"""The examples that came from users' requests."""

import hashlib
from collections import deque

import torch

from forerun.drafters.head.network import HeadSpec
from forerun.runtime.model import Model
from forerun.training.dataset import SHARD_TOKENS, Dataset, Example
from forerun.training.generator import likeliest
from forerun.training.pausing import Pauser
from forerun.training.recorder import Recorder, Recording, text_bytes

_KEPT_SHARE = 0.75  # of the memory. The rest is for what comes in while a head is fitted to these.
_HELD_OUT_EVERY = 10  # prompts
_SCORED_ROWS = 32  # at once


class RequestExamples:
    """The latest examples that fit in memory. After `keep_in`, about as many are kept on disk too."""

    def __init__(self, spec: HeadSpec, limit: int, salted: bool = False) -> None:
        """`limit` is in bytes. Requests with a `cache_salt` are recorded only if `salted`."""
        self.recorder = Recorder(spec, limit, salted)
        self.taken = 0
        """How many rows requests have given since the engine started, dropped ones included."""
        self._spec = spec
        self._limit = limit
        self._examples: deque[Example] = deque()
        self._bytes = 0
        self._dataset: Dataset | None = None
        self._unsaved: list[Example] = []

    @property
    def tokens(self) -> int:
        return sum(len(example.hidden) for example in self._examples)

    def keep_in(self, dataset: Dataset) -> None:
        """Read the examples that an earlier run left in the dataset, and save new ones there."""
        self._dataset = dataset
        for shard in dataset.shards:
            for example in dataset.examples(shard):
                self._keep(example._replace(hidden=example.hidden.clone()))  # a view would keep the whole shard

    def score(self, target: Model, pause: Pauser) -> None:
        """Make examples of the texts that have been recorded, by computing their logits."""
        while recording := self.recorder.take():
            example = _example(recording, target, pause)
            self._keep(example)
            self.taken += len(example.hidden)
            if self._dataset:
                self._unsaved.append(example)
                if sum(len(each.hidden) for each in self._unsaved) >= SHARD_TOKENS:
                    self.save()

    def save(self) -> None:
        if self._dataset and self._unsaved:
            unsaved, self._unsaved = self._unsaved, []
            self._dataset.add(unsaved, 0.0)
            self._dataset.keep_latest(self.tokens)

    def part(self, held_out: bool) -> list[Example]:
        """The held-out examples, or else the training ones, with the newest first."""
        return [example for example in reversed(self._examples) if (example.number % _HELD_OUT_EVERY == 0) == held_out]

    def _keep(self, example: Example) -> None:
        self._examples.append(example)
        self._bytes += self._size(example)
        while self._bytes > _KEPT_SHARE * self._limit:
            self._bytes -= self._size(self._examples.popleft())
        self.recorder.limit = self._limit - self._bytes

    def _size(self, example: Example) -> int:
        return text_bytes(self._spec, len(example.hidden), len(example.tokens))


def _example(recording: Recording, target: Model, pause: Pauser) -> Example:
    """It is numbered by its prompt, so that a request that comes again is never both fitted to and held out."""
    hidden = torch.cat(recording.text + recording.rejected)
    # The last norm undoes the scaling of the stored states.
    parts = hidden[:, -1].split(_SCORED_ROWS)
    scores = [likeliest(target.logits(part.to(target.ops.device, torch.float32)), pause) for part in parts]
    alternatives, logprobs = map(torch.cat, zip(*scores, strict=True))
    prompt = repr(recording.tokens[: recording.answer]).encode()
    number = int.from_bytes(hashlib.blake2b(prompt, digest_size=7).digest())
    return Example(number, recording.tokens, recording.answer, hidden, alternatives, logprobs, recording.branches)
