"""Turns the target's hidden states into a published drafter's keys for the text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.drafters.published.network import Network
from forerun.paging.layout import PAGE_SLOTS
from forerun.runtime.batch import Segment
from forerun.runtime.disk_cache import DiskCache
from forerun.speculation.sequence import SequenceState

QUEUED_ROWS = 16
"""Most positions of one sequence whose states wait between steps."""
_ROWS_AT_ONCE = 256  # in one pass over the queues, which bounds its buffers


@dataclass
class _Queue:
    start: int
    tapped: Tensor
    """[positions from `start` on, taps * width]. The last stays even once it is stored: the root is made of it."""
    stored: bool = False

    @property
    def fills_a_page(self) -> bool:
        return self.start % PAGE_SLOTS + len(self.tapped) >= PAGE_SLOTS


class TappedText:
    """States wait in a short queue, so that an idle drafter reads its weights once for many steps.

    The prefix cache may hand out a page as soon as the target has filled it. So all queues are emptied when a sequence
    starts from a hit, and one is when its sequence ends. With a cache on disk, no full page waits at all.
    """

    def __init__(self, network: Network, shifted: bool, sharing: bool) -> None:
        """A `shifted` drafter pairs the states at a position with the next token. `sharing` is prefix caching."""
        self._network = network
        self._shift = int(shifted)
        self.has_keys = "keys" in network.programs
        self._sharing = sharing and self.has_keys
        self._on_disk = False
        self._queues: dict[SequenceState, _Queue] = {}
        width = network.programs["features"].output.width
        self._borders = torch.empty(network.pages * (shifted and self._sharing), width, device=network.ops.device)
        """The feature at each page's last position. The key there depends on a token that is not the page's."""

    def __contains__(self, sequence: SequenceState) -> bool:
        return sequence in self._queues

    def join(self, disk: DiskCache, weights: object) -> None:
        if self.has_keys:
            disk.add_to_pages(self._network.state, self._borders, weights)
            self._on_disk = True

    def waiting(self, sequence: SequenceState) -> int:
        return len(self._queues[sequence].tapped)

    def add(self, sequence: SequenceState, start: int, hidden: Tensor) -> None:
        queue, tapped = self._queues.get(sequence), hidden.flatten(1)
        if not self.has_keys:
            queue = _Queue(start + len(tapped) - 1, tapped[-1:].clone())
        elif queue and not queue.stored:
            queue = _Queue(queue.start, torch.cat([queue.tapped, tapped]))
        else:
            if start and not queue:
                self._resume(sequence, start)
            queue = _Queue(start, tapped if len(tapped) > QUEUED_ROWS else tapped.clone())
        self._queues[sequence] = queue
        if len(queue.tapped) > QUEUED_ROWS:
            self.store(self._queues)
        elif self._on_disk and queue.fills_a_page:
            self.store([sequence])

    def take(self, sequences: Sequence[SequenceState]) -> tuple[list[Segment], Tensor]:
        """The rows that wait, and their features. The caller must run a program that stores their keys."""
        queues = [self._queues[sequence] for sequence in sequences]
        features = self._network.run("features", torch.cat([queue.tapped for queue in queues]))
        segments, first = [], 0
        for sequence, queue in zip(sequences, queues, strict=True):
            count = len(queue.tapped)
            segments.append(self._segment(sequence, queue.start, count))
            if len(self._borders):
                for row in range(PAGE_SLOTS - 1 - queue.start % PAGE_SLOTS, count, PAGE_SLOTS):
                    self._borders[sequence.chunk.pages[(queue.start + row) // PAGE_SLOTS]] = features[first + row]
            self._queues[sequence] = _Queue(queue.start + count - 1, queue.tapped[-1:].clone(), stored=True)
            first += count
        return segments, features

    def store(self, sequences: Iterable[SequenceState]) -> None:
        """Write the keys of all that waits, which takes only the start of a layer."""
        group: list[SequenceState] = []
        waiting = [sequence for sequence in sequences if not self._queues[sequence].stored]
        for sequence in waiting:
            group.append(sequence)
            if sequence is waiting[-1] or sum(map(self.waiting, group)) >= _ROWS_AT_ONCE:
                segments, features = self.take(group)
                self._network.run("keys", features, self._network.batch(segments))
                group = []

    def release(self, sequence: SequenceState) -> None:
        queue = self._queues.get(sequence)
        try:
            if queue and self._sharing and queue.fills_a_page:
                self.store([sequence])
        finally:
            self._queues.pop(sequence, None)

    def _resume(self, sequence: SequenceState, start: int) -> None:
        """After a hit. The one key that is made again serves the page's other holders too, a little less well."""
        self.store(self._queues)
        if self._shift:
            feature = self._borders[sequence.chunk.pages[start // PAGE_SLOTS - 1], None]
            self._network.run("keys", feature, self._network.batch([self._segment(sequence, start - 1, 1)]))

    def _segment(self, sequence: SequenceState, start: int, count: int) -> Segment:
        tokens = sequence.tokens[start + self._shift : start + self._shift + count]
        # A request that writes nothing has no token after its last position. A hit that ends there brings one.
        return Segment(sequence.chunk.pages, start, tokens + [0] * (count - len(tokens)))
