"""The scheduler's record of one sample."""

from dataclasses import replace

from forerun.paging import Allocation, Pools
from forerun.step import Admission, Chunk


class Sequence:
    __slots__ = ("admission", "allocation", "cached_tokens", "id", "tokens")

    def __init__(self, admission: Admission, pools: Pools) -> None:
        self.id = admission.sequence_id
        self.admission = admission
        self.tokens = list(admission.tokens)
        self.allocation = Allocation(pools, self.tokens)
        self.cached_tokens: int | None = None
        """How many tokens the prefix cache gave when it was first admitted."""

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
        return self.unread == 1 and self.has_written

    @property
    def finished(self) -> bool:
        full = len(self.tokens) >= self.admission.max_length
        if self.has_written:
            return full or self.tokens[-1] in self.admission.stop_tokens
        return full and not self.unread

    @property
    def needs_whole_prompt(self) -> bool:
        """Whether each row of its prompt must be computed, because their log-probabilities are still owed."""
        return self.admission.params.prompt_logprobs is not None and not self.has_written

    def chunk(self, count: int, spare: int = 0) -> Chunk:
        """Its next `count` tokens and `spare` slots after them, for which this takes the pages."""
        slots = self.computed + count + spare
        self.allocation.cover(slots)
        pages, window_pages = self.allocation.tables(slots)
        state = self.allocation.state_slots(count, spare)
        return Chunk(self.id, self.computed, count, pages, spare, window_pages, state)

    def introduction(self) -> Admission:
        """What a worker that does not know this sequence must be told."""
        return replace(self.admission, tokens=list(self.tokens))
