"""The scheduler's record of one sample."""

from dataclasses import replace
from typing import NamedTuple

from forerun.paging import Allocation, Pools
from forerun.step import Admission, Chunk


class Prefix(NamedTuple):
    """A shared beginning that will be in the prefix cache once `reader` has computed `length` tokens."""

    reader: "Sequence"
    length: int


class Sequence:
    def __init__(self, admission: Admission, pools: Pools) -> None:
        self.id = admission.sequence_id
        self.admission = admission
        self.tokens = list(admission.tokens)
        self.allocation = Allocation(pools, self.tokens, admission.scope)
        self.cached_tokens: int | None = None
        """How many tokens the prefix cache gave when it was first admitted."""
        self.introduced = False
        """Whether the worker knows it, which is from its first chunk on."""
        self.awaited: Prefix | None = None
        """What it waits for, rather than read the same tokens as another sequence."""
        self.restoring = False
        """Whether it waits for the rest of a prefix that is being read from disk."""
        self.shortest_follower = admission.max_length
        """The length of the shortest sequence that waits for it to read a prefix."""
        self.passed_by = 0.0
        """How much more work later prompts have had than its own, since it became the oldest."""

    @property
    def computed(self) -> int:
        return self.allocation.computed

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def has_written(self) -> bool:
        return len(self.tokens) > self.admission.prompt_length

    @property
    def decoding(self) -> bool:
        """Whether the one token that the cache lacks is one that it wrote."""
        return self.admission.prompt_length <= self.allocation.computed == len(self.tokens) - 1

    @property
    def needs_whole_prompt(self) -> bool:
        """Whether each row of its prompt must be computed, because their log-probabilities are still owed."""
        return self.admission.params.prompt_logprobs is not None and not self.has_written

    def has_same_text(self, other: "Sequence") -> bool:
        """Whether both are samples of one request that have written nothing yet."""
        return self.admission.tokens is other.admission.tokens and not (self.has_written or other.has_written)

    def chunk(self, count: int, spare: int = 0) -> Chunk:
        """Its next `count` tokens and `spare` slots after them, for which this takes the pages."""
        allocation = self.allocation
        slots = allocation.computed + count + spare
        allocation.cover(slots)
        pages, window_pages = allocation.tables(slots)
        state = allocation.state_slots(count, spare)
        return Chunk(self.id, allocation.computed, count, pages, spare, window_pages, state, allocation.is_long)

    def introduce(self) -> Admission:
        """What a worker that does not know this sequence must be told."""
        self.introduced = True
        return replace(self.admission, tokens=list(self.tokens))
