"""A step: draft, one pass of the target, verify, commit. Plain decoding is the same step with trees of only a root."""

import time
from bisect import bisect_left
from collections.abc import Sequence

from forerun.errors import GenerationError
from forerun.runtime.disk_cache import DiskCache
from forerun.runtime.runner import Runner
from forerun.sampling.grammar import GrammarCompiler
from forerun.sampling.sampler import Sampler
from forerun.sampling.stages import start_grammar
from forerun.speculation.draft import Draft
from forerun.speculation.drafter import Drafter
from forerun.speculation.observer import Observer
from forerun.speculation.policy import Policy
from forerun.speculation.sequence import SequenceState
from forerun.step import MAX_GUESSES, Admission, Chunk, SequenceResult, StepPlan, StepResult, WorkerInfo
from forerun.worker.observation import ObservedRows
from forerun.worker.verification import Rows, scored_rows, verify

_STEP_GUESSES = 1024  # the most in one step of a large batch, which bounds the memory for logits


def most_guesses(sequences: int) -> int:
    """In all the trees of one step. Each guess has a row of logits, for which memory is set aside."""
    return min(sequences * MAX_GUESSES, max(_STEP_GUESSES, sequences))


class Worker:
    """A fault of one sequence comes back in its result. An exception from `run` means that the worker is broken."""

    def __init__(
        self,
        runner: Runner,
        policy: Policy | None,
        max_depth: int,
        grammars: GrammarCompiler,
        info: WorkerInfo,
        disk: DiskCache | None = None,
    ) -> None:
        self.info = info
        self.disk = disk
        self.runner = runner
        self.policy = policy
        self._max_depth = max_depth
        self.observers: list[Observer] = [each for each in self.drafters if isinstance(each, Observer)]
        """Others may be added between steps. An exception of one that is not `guarded` breaks the worker."""
        self._grammars = grammars
        self._sequences: dict[int, SequenceState] = {}
        self._refused: dict[int, str] = {}

    @property
    def drafters(self) -> Sequence[Drafter]:
        return self.policy.drafters if self.policy else ()

    def run(self, plan: StepPlan) -> StepResult:
        for sequence_id in plan.stopped:
            self._sequences[sequence_id].stopped = True
        for sequence_id in plan.released:
            self._release(sequence_id)
        for admission in plan.admitted:
            self._admit(admission)
        chunks = [chunk for chunk in plan.chunks if chunk.sequence_id not in self._refused]
        result = self._step(chunks) if chunks else StepResult([])
        for place, chunk in enumerate(plan.chunks if self._refused else ()):
            if error := self._refused.get(chunk.sequence_id):
                result.sequences.insert(place, SequenceResult(chunk.sequence_id, error=error))
        return result

    def reset_prefix_cache(self) -> None:
        for drafter in self.drafters:
            drafter.reset_prefix_cache()
        if self.disk:
            self.disk.clear()

    def close(self) -> None:
        for sequence_id in list(self._sequences):
            self._release(sequence_id)
        if self.disk:
            self.disk.close()

    def _step(self, chunks: Sequence[Chunk]) -> StepResult:
        began = time.perf_counter()
        share = most_guesses(len(self._sequences)) // len(self._sequences)
        parts = [Rows(chunk, self._draft_for(chunk, share)) for chunk in chunks]
        prefilling = not all(part.decoding for part in parts)
        drafts = self._draft(parts, prefilling)
        all_drafts = [part.draft for part in parts]
        starts = [drafter.before_pass(all_drafts) for drafter in self.drafters]
        drafted = time.perf_counter()

        segments = [draft.segment() for draft in all_drafts]
        sampled = scored_rows(parts)
        observed = ObservedRows(self.observers, parts)
        outputs = sorted(observed.scored.union(sampled)) if observed.scored else sampled
        scores = self.runner.run(segments, outputs, observed.taps, observed.tapped, next(filter(None, starts), None))
        # Sampling changes its logits in place, so it gets a copy of any that an observer shares.
        logits = scores.logits[[bisect_left(outputs, row) for row in sampled]] if observed.scored else scores.logits
        scored = time.perf_counter()

        results = verify(parts, segments, logits, self.runner)
        if self.runner.model.ops.platform.queues_work:  # then it was sampling that waited for the pass
            scored = time.perf_counter()
        observed.deliver(scores, outputs)
        if self.policy:
            if not prefilling:
                load = [(segment.rows, segment.start) for segment in segments]
                self.policy.observe(load, time.perf_counter() - drafted)
            for part, result in zip(parts, results, strict=True):
                if part.draft in drafts:
                    self.policy.commit(part.draft.sequence, result.tokens)
        return StepResult(results, drafted - began, scored - drafted)

    def _draft_for(self, chunk: Chunk, most_nodes: int) -> Draft:
        sequence = self._sequences[chunk.sequence_id]
        sequence.chunk = chunk
        sequence.proposals.clear()
        # A guess at the last token that may be written would save nothing.
        return Draft(sequence, min(chunk.spare, most_nodes), min(self._max_depth, sequence.room - 1))

    def _draft(self, parts: Sequence[Rows], prefilling: bool) -> set[Draft]:
        """Grow the trees of the sequences that are decoding. A first token never waits for its own drafter."""
        if not self.policy:
            return set()
        drafts = []
        for draft in (part.draft for part in parts if part.decoding):
            if not draft.sequence.admission.params.speculate or draft.max_depth < 1:
                continue
            if draft.max_nodes:
                drafts.append(draft)
            else:
                draft.backoff = "the cache had no room"
        if drafts:
            self.policy.draft(drafts, [(part.chunk.count, part.chunk.start) for part in parts], prefilling)
        return set(drafts)

    def _admit(self, admission: Admission) -> None:
        try:
            sampler = Sampler(admission, start_grammar(self._grammars, admission))
        except GenerationError as error:
            self._refused[admission.sequence_id] = str(error)
        else:
            self._sequences[admission.sequence_id] = SequenceState(admission, sampler, list(admission.tokens))

    def _release(self, sequence_id: int) -> None:
        self._refused.pop(sequence_id, None)
        sequence = self._sequences.pop(sequence_id, None)
        if not sequence:
            return
        if self.policy:
            self.policy.release(sequence)
        for observer in self.observers:
            if not isinstance(observer, Drafter):  # the policy has told those
                observer.release(sequence)
