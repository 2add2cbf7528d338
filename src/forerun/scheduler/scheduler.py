"""Continuous batching under a token budget, with chunked prefill, prefix caching and preemption."""

from collections import OrderedDict

from forerun.config import EngineConfig
from forerun.pages import PagePool
from forerun.scheduler.sequence import Sequence
from forerun.step import MAX_GUESSES, PAGE_SLOTS, Admission, Chunk, StepPlan, StepResult, WorkerInfo, pages_for

PREFILL_BESIDE_DECODING = 64
"""On a CPU, which prefills slowly, the most prompt tokens in a step in which others decode: their streams wait."""


class Scheduler:
    """First come, first served. Each `schedule` is followed by its `update`; other calls come between steps."""

    def __init__(self, config: EngineConfig, info: WorkerInfo) -> None:
        self.pool = PagePool(info.pages)
        self.preemptions = 0
        self.prefix_cache_queries = 0
        """Prompt tokens that were looked up in the prefix cache."""
        self.prefix_cache_hits = 0
        self._budget = config.max_num_batched_tokens
        self._beside_decoding = self._budget if info.backend == "cuda" else PREFILL_BESIDE_DECODING
        self._max_running = min(config.max_num_seqs, config.max_num_batched_tokens)
        self._caching = config.enable_prefix_caching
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
        if pages_for(admission.max_length) > self.pool.count:
            raise ValueError(f"{admission.max_length} tokens do not fit {self.pool.count} pages.")
        self._waiting[admission.sequence_id] = Sequence(admission)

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
        decoding = self._make_room_to_decode()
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
            sequence.computed = len(sequence.tokens) - 1 if outcome.tokens else chunk.start + chunk.count
            if chunk.spare:
                kept = pages_for(sequence.computed)
                self.pool.release(sequence.pages[kept:])
                del sequence.pages[kept:]
            if outcome.error is None:  # Otherwise its keys may be what was wrong.
                self._publish(sequence)
            if outcome.error is not None or sequence.finished:
                self.remove(sequence.id)
        self._chunks = []

    def check_no_leak(self) -> None:
        """Raise unless the pages that are not free are exactly those of the running sequences."""
        held = len({page for sequence in self._running.values() for page in sequence.pages})
        if held + self.pool.free != self.pool.count:
            raise RuntimeError(f"Of {self.pool.count} pages, {self.pool.free} are free but {held} are held.")

    def _make_room_to_decode(self) -> list[Sequence]:
        """The sequences that decode now, each with a slot for its root. The youngest give way to the oldest."""
        decoding = []
        for sequence in list(self._running.values()):
            if not sequence.decoding:
                continue
            if len(sequence.tokens) > len(sequence.pages) * PAGE_SLOTS:
                while not self.pool.free and sequence.id in self._running:
                    self._preempt_youngest()
                if sequence.id not in self._running:
                    break
                sequence.pages += self.pool.allocate(1)
            decoding.append(sequence)
        return decoding

    def _plan_prefills(self, budget: int) -> tuple[list[Chunk], list[Admission]]:
        chunks: list[Chunk] = []
        admitted: list[Admission] = []
        unfinished = [sequence for sequence in self._running.values() if not sequence.decoding]
        while budget:
            if len(chunks) == len(unfinished):
                newcomer = self._admit(unfinished)
                if newcomer is None:
                    break
                unfinished.append(newcomer)
                admitted.append(newcomer.introduction())
            sequence = unfinished[len(chunks)]
            count = min(budget, len(sequence.tokens) - sequence.computed)
            pages = sequence.pages[: pages_for(sequence.computed + count)]
            chunks.append(Chunk(sequence.id, sequence.computed, count, pages))
            budget -= count
        return chunks, admitted

    def _plan_decodes(self, decoding: list[Sequence]) -> list[Chunk]:
        """Trees share the pages that every real need has left, so they never cause a preemption."""
        chunks = []
        for place, sequence in enumerate(decoding):
            spare = 0
            if self._speculating and sequence.admission.params.speculate:
                length = len(sequence.tokens)
                wanted = pages_for(length + MAX_GUESSES) - len(sequence.pages)
                sequence.pages += self.pool.allocate(min(wanted, self.pool.free // (len(decoding) - place)))
                spare = min(MAX_GUESSES, len(sequence.pages) * PAGE_SLOTS - length)
            chunks.append(Chunk(sequence.id, sequence.computed, 1, sequence.pages.copy(), spare))
        return chunks

    def _admit(self, prefilling: list[Sequence]) -> Sequence | None:
        """Start the first waiting sequence, with pages for all its tokens, if it should start now."""
        if not self._waiting or len(self._running) >= self._max_running or self._short_of_pages:
            return None
        sequence = next(iter(self._waiting.values()))
        may_reuse = self._caching and not sequence.needs_whole_prompt
        # The last token is always computed, since its logits give the next.
        cached = self.pool.match(sequence.tokens[:-1]) if may_reuse else []
        needed = pages_for(len(sequence.tokens)) - len(cached)
        # A page of headroom for each running sequence keeps a newcomer from being preempted at once.
        self._short_of_pages = needed + len(self._running) > self.pool.free
        if self._short_of_pages or (may_reuse and _next_page_is_coming(sequence, len(cached), prefilling)):
            self.pool.release(cached)
            return None
        sequence.pages = cached + self.pool.allocate(needed)
        sequence.published = len(cached)
        sequence.computed = len(cached) * PAGE_SLOTS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            if may_reuse:
                self.prefix_cache_queries += len(sequence.tokens)
                self.prefix_cache_hits += sequence.computed
        self._running[sequence.id] = self._waiting.pop(sequence.id)
        return sequence

    def _publish(self, sequence: Sequence) -> None:
        full = sequence.computed // PAGE_SLOTS
        if self._caching and full > sequence.published:
            self.pool.publish(sequence.tokens, sequence.pages, sequence.published, full)
            sequence.published = full

    def _preempt_youngest(self) -> None:
        sequence = next(reversed(self._running.values()))
        self._evict(sequence)
        self._waiting[sequence.id] = sequence
        self._waiting.move_to_end(sequence.id, last=False)
        self._short_of_pages = bool(self._running)
        self.preemptions += 1

    def _evict(self, sequence: Sequence) -> None:
        del self._running[sequence.id]
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0
        self._released.append(sequence.id)


def _next_page_is_coming(sequence: Sequence, cached_pages: int, prefilling: list[Sequence]) -> bool:
    """Whether this step computes, for another sequence, the first page that `sequence` lacks. It is worth the wait."""
    end = (cached_pages + 1) * PAGE_SLOTS
    if end >= len(sequence.tokens):
        return False
    prefix = sequence.tokens[:end]
    return any(other.computed < end and other.tokens[:end] == prefix for other in prefilling)
