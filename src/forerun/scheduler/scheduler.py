"""Continuous batching under a token budget, with chunked prefill, prefix caching and preemption."""

import time
from collections import OrderedDict

from forerun.config import EngineConfig
from forerun.paging import Disk, Pools
from forerun.paging.layout import pages_for
from forerun.scheduler.prefill import PrefillPolicy
from forerun.scheduler.sequence import Prefix, Sequence
from forerun.step import MAX_GUESSES, Admission, Chunk, StepPlan, StepResult, WorkerInfo

_LOOKUP_TOKENS = 1 << 15
"""A step looks no further prompt up in the prefix cache after this many tokens, since every stream waits for that."""
_RESTORING_SECONDS = 0.05
"""For the same reason, a step reads prefixes from disk for no longer than this."""


class Scheduler:
    """Pages go to the first that came, and `PrefillPolicy` shares a step's tokens among those that have pages.

    Each `schedule` is followed by its `update`; other calls come between steps. It never ends a sequence itself:
    before the next `schedule`, its caller must `remove` those that have finished or failed.
    """

    def __init__(
        self, config: EngineConfig, info: WorkerInfo, streaming: bool = True, disk: Disk | None = None
    ) -> None:
        """Without `streaming` nobody waits for a token, so prompts may fill any step."""
        self.pools = Pools(info.cache, config.enable_prefix_caching, info.short_context, disk)
        self.preemptions = 0
        self.prefix_cache_queries = 0
        """Prompt tokens that were looked up in the prefix cache."""
        self.prefix_cache_hits = 0
        budget = config.max_num_batched_tokens
        self._prefill = PrefillPolicy(budget, info, streaming)
        self._max_running = min(config.max_num_seqs, budget, info.cache.states or budget)
        self._speculating = bool(info.drafters)
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}  # Oldest first.
        self._released: list[int] = []
        self._stopped: list[int] = []
        self._chunks: list[Chunk] = []
        self._short_of_pages: Sequence | None = None
        """Neither it nor any behind it is admitted, or even looked up, until a sequence leaves."""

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

    def remove(self, sequence_id: int, stopped: bool = False) -> None:
        """End a sequence, unless it has ended. `stopped` tells the worker that it came to a stop token or string."""
        self._waiting.pop(sequence_id, None)
        if sequence := self._running.get(sequence_id):
            self._evict(sequence)
            if stopped:
                self._stopped.append(sequence_id)
        self._short_of_pages = None

    def cached_tokens(self, sequence_id: int) -> int:
        """How much of a running sequence's prompt came from the prefix cache."""
        return self._running[sequence_id].cached_tokens or 0

    def schedule(self) -> StepPlan:
        self._make_room()
        self._admit_waiting()
        decoding = [sequence for sequence in self._running.values() if sequence.decoding]
        prefills = self._plan_prefills(len(decoding)) if len(decoding) < len(self._running) else []
        self._chunks = self._plan_decodes(decoding) + prefills
        scheduled = [self._running[chunk.sequence_id] for chunk in self._chunks]
        admitted = [sequence.introduce() for sequence in scheduled if not sequence.introduced]
        return self._plan(self._chunks, admitted)

    def releases(self) -> StepPlan:
        """A plan that only tells the worker which sequences have left. It needs no `update`."""
        return self._plan([], [])

    def update(self, result: StepResult) -> None:
        """Take in a step's tokens, which the engine may have cut short at a stop string."""
        for chunk, outcome in zip(self._chunks, result.sequences, strict=True):
            sequence = self._running[chunk.sequence_id]
            sequence.tokens += outcome.tokens
            if outcome.error is not None:  # Its keys may be what was wrong, and must not be cached.
                continue
            sequence.allocation.advance(len(sequence.tokens) - 1 if outcome.tokens else chunk.start + chunk.count)
            if sequence.allocation.is_stale:
                self._requeue(sequence)
                self._short_of_pages = None
            elif chunk.spare:
                sequence.allocation.trim()
        self._chunks = []

    def check_no_leak(self) -> None:
        """Raise unless what is not free, in every pool, is exactly what the running sequences hold."""
        held = [sequence.allocation.held() for sequence in self._running.values()]
        for pool in self.pools:
            pool.check_no_leak(entry for entries in held for entry in entries[pool])

    def _plan(self, chunks: list[Chunk], admitted: list[Admission]) -> StepPlan:
        released, self._released = self._released, []
        stopped, self._stopped = self._stopped, []
        return StepPlan(chunks, admitted, released, stopped)

    def _make_room(self) -> None:
        """Give each running sequence a slot for its next token, so that none can block another for ever.

        The youngest give way to the oldest.
        """
        for sequence in [each for each in self._running.values() if not each.allocation.has_next_slot]:
            while sequence.id in self._running and sequence.allocation.capacity() <= sequence.computed:
                self._preempt_youngest()
            if sequence.id in self._running:
                sequence.allocation.cover(sequence.computed + 1)

    def _prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self._running.values() if not sequence.decoding]

    def _plan_prefills(self, decoding: int) -> list[Chunk]:
        """A chunk is cut short where the window's pool has too few pages for it."""
        return [
            sequence.chunk(min(count, sequence.allocation.capacity() - sequence.computed))
            for sequence, count in self._prefill.share(self._prefilling(), decoding)
        ]

    def _plan_decodes(self, decoding: list[Sequence]) -> list[Chunk]:
        """Trees share the pages that every real need has left, so they never cause a preemption."""
        chunks = []
        for place, sequence in enumerate(decoding):
            spare = 0
            if self._speculating and sequence.admission.params.speculate:
                spare = min(MAX_GUESSES, sequence.allocation.capacity(len(decoding) - place) - len(sequence.tokens))
            chunks.append(sequence.chunk(1, sequence.allocation.guesses_within(spare)))
        return chunks

    def _admit_waiting(self) -> None:
        """Start waiting sequences in order, for as long as they fit. One that awaits a prefix lets others pass."""
        prefilling = self._prefilling()
        for sequence in prefilling:
            sequence.shortest_follower = len(sequence.tokens)
        admitted: list[Sequence] = []
        looked_up = 0
        previous = None
        deadline = time.monotonic() + _RESTORING_SECONDS if self.pools.disk else 0.0
        for sequence in self._waiting.values():
            full = sequence is self._short_of_pages or len(self._running) >= self._max_running
            if full or looked_up >= _LOOKUP_TOKENS:
                break
            if previous and sequence.has_same_text(previous):
                sequence.awaited = previous.awaited
            if not self._is_coming(sequence.awaited):
                looked_up += len(sequence.tokens)
                if self._admit(sequence, prefilling, deadline):
                    admitted.append(sequence)
                    prefilling.append(sequence)
                elif not (sequence.awaited or sequence.restoring):
                    self._short_of_pages = sequence
                    break
            if sequence.awaited:
                reader = sequence.awaited.reader
                reader.shortest_follower = min(reader.shortest_follower, len(sequence.tokens))
            previous = sequence
        for sequence in admitted:
            del self._waiting[sequence.id]

    def _admit(self, sequence: Sequence, prefilling: list[Sequence], deadline: float) -> bool:
        """Give a sequence pages for all its tokens, if it should start now. The disk is read until `deadline`."""
        allocation = sequence.allocation
        may_reuse = self.pools.caching and not sequence.needs_whole_prompt
        allocation.open(may_reuse)
        sequence.awaited = self._prefix_to_await(sequence, prefilling) if may_reuse else None
        may_start = not sequence.awaited and self._fits(sequence, prefilling)
        sequence.restoring = may_start and may_reuse and not allocation.restore(deadline, resume=sequence.restoring)
        if sequence.restoring or not may_start:
            allocation.close()
            return False
        allocation.reserve_text()
        allocation.cover(sequence.computed + 1)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            if may_reuse:
                self.prefix_cache_queries += len(sequence.tokens)
                self.prefix_cache_hits += sequence.computed
        self._running[sequence.id] = sequence
        return True

    def _fits(self, newcomer: Sequence, prefilling: list[Sequence]) -> bool:
        """A page of headroom for each running sequence keeps a newcomer from being preempted at once."""
        headroom = len(self._running)
        if newcomer.allocation.missing_pages + headroom > self.pools.pages.free:
            return False
        missing = sum(sequence.allocation.missing_window_pages for sequence in (newcomer, *prefilling))
        return self.pools.sizes.window is None or missing + headroom <= self.pools.window_pages.free

    def _prefix_to_await(self, newcomer: Sequence, prefilling: list[Sequence]) -> Prefix | None:
        """A prefix that `newcomer` lacks and another sequence is still reading. It is worth the wait."""
        lag = 1 if self.pools.sizes.states else 0  # A state is saved only with the token after it.
        for other in prefilling:
            shared = newcomer.allocation.shared_prefix(other.allocation)
            if shared > newcomer.computed and self._is_coming(prefix := Prefix(other, shared + lag)):
                return prefix
        return None

    def _is_coming(self, prefix: Prefix | None) -> bool:
        if prefix is None or prefix.reader.id not in self._running:
            return False
        return prefix.reader.computed < prefix.length and not prefix.reader.decoding

    def _preempt_youngest(self) -> None:
        sequence = next(reversed(self._running.values()))
        self._requeue(sequence)
        self._short_of_pages = sequence if self._running else None
        self.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        """Take its pages. It is the next to be admitted, and then reads its text again."""
        self._evict(sequence)
        self._waiting[sequence.id] = sequence
        self._waiting.move_to_end(sequence.id, last=False)

    def _evict(self, sequence: Sequence) -> None:
        del self._running[sequence.id]
        sequence.allocation.close()
        if sequence.introduced:
            sequence.introduced = False
            self._released.append(sequence.id)
