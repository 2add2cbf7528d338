"""Continuous batching under a token budget, with chunked prefill, prefix caching and preemption."""

from collections import OrderedDict

from forerun.config import EngineConfig
from forerun.paging import Pools
from forerun.scheduler.sequence import Sequence
from forerun.step import MAX_GUESSES, Admission, Chunk, StepPlan, StepResult, WorkerInfo, pages_for

PREFILL_BESIDE_DECODING = 64
"""On a CPU, which prefills slowly, the most prompt tokens in a step in which others decode: their streams wait."""


class Scheduler:
    """First come, first served. Each `schedule` is followed by its `update`; other calls come between steps."""

    def __init__(self, config: EngineConfig, info: WorkerInfo) -> None:
        self.pools = Pools(info.cache, config.enable_prefix_caching)
        self.preemptions = 0
        self.prefix_cache_queries = 0
        """Prompt tokens that were looked up in the prefix cache."""
        self.prefix_cache_hits = 0
        self._budget = config.max_num_batched_tokens
        self._beside_decoding = self._budget if info.backend == "cuda" else PREFILL_BESIDE_DECODING
        self._max_running = min(config.max_num_seqs, self._budget, info.cache.states or self._budget)
        self._speculating = bool(info.drafters)
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}  # Oldest first.
        self._released: list[int] = []
        self._stopped: list[int] = []
        self._chunks: list[Chunk] = []
        self._short_of_pages = False  # Then nothing is admitted, or even looked up, until a sequence leaves.

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def idle(self) -> bool:
        """Whether there is nothing to run and nothing to tell the worker."""
        return not (self._running or self._waiting or self._released)

    def add(self, admission: Admission) -> None:
        """Queue a sequence. It must be able to reach its `max_length` with the cache to itself."""
        if pages_for(admission.max_length) > self.pools.pages.count:
            raise ValueError(f"{admission.max_length} tokens do not fit {self.pools.pages.count} pages.")
        self._waiting[admission.sequence_id] = Sequence(admission, self.pools)

    def remove(self, sequence_id: int) -> None:
        """End a sequence, unless it has ended. `update` does so itself at a stop token, `max_length` or an error."""
        self._waiting.pop(sequence_id, None)
        if sequence_id in self._running:
            self._evict(self._running[sequence_id])
        self._short_of_pages = False

    def stop(self, sequence_id: int) -> None:
        """End a sequence whose answer is complete. If it still runs, a stop string ended it."""
        if sequence_id in self._running:
            self._stopped.append(sequence_id)
        self.remove(sequence_id)

    def cached_tokens(self, sequence_id: int) -> int:
        """How much of a running sequence's prompt came from the prefix cache."""
        return self._running[sequence_id].cached_tokens or 0

    def schedule(self) -> StepPlan:
        self._make_room()
        decoding = [sequence for sequence in self._running.values() if sequence.decoding]
        budget = self._budget - len(decoding)
        if decoding:
            budget = min(budget, self._beside_decoding)
        prefills, admitted = self._plan_prefills(budget)
        self._chunks = self._plan_decodes(decoding) + prefills
        released, self._released = self._released, []
        stopped, self._stopped = self._stopped, []
        return StepPlan(self._chunks, admitted, released, stopped)

    def update(self, result: StepResult) -> None:
        """Take in a step's tokens, which the engine may have cut short at a stop string."""
        for chunk, outcome in zip(self._chunks, result.sequences, strict=True):
            sequence = self._running[chunk.sequence_id]
            sequence.tokens += outcome.tokens
            if outcome.error is None:  # Otherwise its keys may be what was wrong, and must not be cached.
                sequence.allocation.advance(len(sequence.tokens) - 1 if outcome.tokens else chunk.start + chunk.count)
            if outcome.error is not None or sequence.finished:
                self.remove(sequence.id)
            elif chunk.spare:
                sequence.allocation.trim()
        self._chunks = []

    def check_no_leak(self) -> None:
        """Raise unless what is not free, in every pool, is exactly what the running sequences hold."""
        held = [sequence.allocation.held() for sequence in self._running.values()]
        for pool in self.pools:
            pool.check_no_leak(entry for entries in held for entry in entries[pool])

    def _make_room(self) -> None:
        """Give each running sequence a slot for its next token, so that none can block another for ever.

        The youngest give way to the oldest.
        """
        for sequence in list(self._running.values()):
            while sequence.id in self._running and sequence.allocation.capacity() <= sequence.computed:
                self._preempt_youngest()
            if sequence.id in self._running:
                sequence.allocation.cover(sequence.computed + 1)

    def _plan_prefills(self, budget: int) -> tuple[list[Chunk], list[Admission]]:
        admitted: list[Admission] = []
        prefilling = [sequence for sequence in self._running.values() if not sequence.decoding]
        while sum(sequence.unread for sequence in prefilling) < budget and (newcomer := self._admit(prefilling)):
            prefilling.append(newcomer)
            admitted.append(newcomer.introduction())
        chunks: list[Chunk] = []
        for sequence in prefilling:
            if count := min(budget, sequence.unread, sequence.allocation.capacity() - sequence.computed):
                chunks.append(sequence.chunk(count))
                budget -= count
        return chunks, admitted

    def _plan_decodes(self, decoding: list[Sequence]) -> list[Chunk]:
        """Trees share the pages that every real need has left, so they never cause a preemption."""
        chunks = []
        for place, sequence in enumerate(decoding):
            spare = 0
            if self._speculating and sequence.admission.params.speculate:
                spare = min(MAX_GUESSES, sequence.allocation.capacity(len(decoding) - place) - len(sequence.tokens))
            chunks.append(sequence.chunk(1, spare))
        return chunks

    def _admit(self, prefilling: list[Sequence]) -> Sequence | None:
        """Start the first waiting sequence, with pages for all its tokens, if it should start now."""
        if not self._waiting or len(self._running) >= self._max_running or self._short_of_pages:
            return None
        sequence = next(iter(self._waiting.values()))
        allocation = sequence.allocation
        may_reuse = self.pools.caching and not sequence.needs_whole_prompt
        allocation.open(may_reuse)
        self._short_of_pages = not self._fits(sequence, prefilling)
        if self._short_of_pages or (may_reuse and self._prefix_is_coming(sequence, prefilling)):
            allocation.close()
            return None
        allocation.reserve_text()
        allocation.cover(sequence.computed + 1)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            if may_reuse:
                self.prefix_cache_queries += len(sequence.tokens)
                self.prefix_cache_hits += sequence.computed
        self._running[sequence.id] = self._waiting.pop(sequence.id)
        return sequence

    def _fits(self, newcomer: Sequence, prefilling: list[Sequence]) -> bool:
        """A page of headroom for each running sequence keeps a newcomer from being preempted at once."""
        headroom = len(self._running)
        if newcomer.allocation.missing_pages + headroom > self.pools.pages.free:
            return False
        missing = sum(sequence.allocation.missing_window_pages for sequence in (newcomer, *prefilling))
        return self.pools.sizes.window is None or missing + headroom <= self.pools.window_pages.free

    def _prefix_is_coming(self, newcomer: Sequence, prefilling: list[Sequence]) -> bool:
        """Whether another sequence is still reading a prefix that `newcomer` lacks. It is worth the wait."""
        lag = 1 if self.pools.sizes.states else 0  # A state is saved only with the token after it.
        for other in prefilling:
            shared = newcomer.allocation.shared_prefix(other.allocation)
            if shared > newcomer.computed and other.computed < shared + lag:
                return True
        return False

    def _preempt_youngest(self) -> None:
        sequence = next(reversed(self._running.values()))
        self._evict(sequence)
        self._waiting[sequence.id] = sequence
        self._waiting.move_to_end(sequence.id, last=False)
        self._short_of_pages = bool(self._running)
        self.preemptions += 1

    def _evict(self, sequence: Sequence) -> None:
        del self._running[sequence.id]
        sequence.allocation.close()
        self._released.append(sequence.id)
