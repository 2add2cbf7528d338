"""The worker's end of a drafter that runs in another process, and works while the target verifies."""

import logging
import statistics
import time
from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from forerun.parallel.asynchronous.speculation_cache import Expectation, Found, Report, after
from forerun.parallel.child import Child
from forerun.parallel.remote import Lost
from forerun.speculation.candidates import Candidates, Tips
from forerun.speculation.draft import Draft
from forerun.speculation.drafter import Drafter
from forerun.speculation.observer import Observation, Observer
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path

logger = logging.getLogger(__name__)

_TICK = 0.1  # seconds
_PATIENCE = 30  # ticks. Counted, not timed, so that a suspension of both processes does not use it up.
_FIRST_DEPTH = 4  # of the drafts that are prepared before the controller has shown what it takes
_DEPTH_RATE = 0.15  # at which that depth follows the controller's trees: a mean over about seven steps
_MARGIN = 0.95  # of the shortest recent pass. Drafts are finished together, so being a little late loses them all.


@dataclass
class _Known:
    sequence: SequenceState
    length: int
    """How much of its text the drafter has been sent."""
    found: Found = field(default_factory=dict)
    able: bool = True
    hit: bool | None = None
    """Whether all that this step wanted was ready. None until the step asks."""


def first_expectation(shape: tuple[int, ...] | None) -> Expectation:
    return Expectation(shape or (1,) * _FIRST_DEPTH, prunes=not shape)


class AsyncDrafter(Drafter, Observer):
    """Answers from the drafting process's reports, and waits for one on a miss. If that dies, it guesses no more."""

    def __init__(self, child: Child, shape: tuple[int, ...] | None) -> None:
        """`child` is a `DraftingProcess` that is loading. `shape` is that of every tree, if it is fixed."""
        self.name, self.cost = child.result()
        child.start("serve")
        self._child = child
        self._expected = first_expectation(shape)
        self._known: dict[int, _Known] = {}
        self._outbox: list[tuple[Any, ...]] = []
        self._dead = False
        self._late = False
        """It has not answered in time. Nothing more is sent or awaited until it speaks again."""
        self._reading = False
        """It is reading a long text. Nothing is awaited until it speaks again."""
        self._depth = _FIRST_DEPTH - 1.0
        self._pass_began: float | None = None
        self._pass_seconds: deque[float] = deque(maxlen=4)

    def backlog(self, sequence: SequenceState, allowance: int) -> int | None:
        """It reads in its own time, so none is charged."""
        self._receive()
        if not self._listening():
            return None
        known = self._follow(sequence)
        if not known.able:
            return None
        known.hit = () in known.found
        return 0 if known.hit or not self._reading else None

    def ready(self, sequence: SequenceState) -> Container[Path]:
        return self._known[sequence.admission.sequence_id].found

    def grow(self, tips: Tips) -> Candidates:
        wanted = [(self._known[sequence.admission.sequence_id], paths) for sequence, paths in tips.items()]

        def missing() -> dict[int, list[Path]]:
            return {
                known.sequence.admission.sequence_id: unknown
                for known, paths in wanted
                if known.able and (unknown := [path for path in paths if path not in known.found])
            }

        self._receive()
        if (asked := missing()) and self._listening():
            for sequence_id in asked:
                self._known[sequence_id].hit = False
            if not self._reading:
                self._send("answer", asked)
            silence = 0
            while missing() and not (self._reading or self._late or self._dead):
                silence = 0 if self._receive(_TICK) else silence + 1
                self._late = silence >= _PATIENCE
        return Candidates.from_rows(known.found.get(path, []) for known, paths in wanted for path in paths)

    def before_pass(self, drafts: Sequence[Draft]) -> None:
        """Sends the new prompts, to be read meanwhile, and the trees whose outcomes are to be prepared for."""
        self._receive()
        if not self._listening():
            return
        trees = {}
        for draft in drafts:
            if draft.sequence.admission.params.speculate and draft.max_depth >= 1:
                known = self._follow(draft.sequence)
                if known.hit is not None:
                    draft.counted, known.hit = "async_hits" if known.hit else "async_misses", None
                if draft.sequence.written:
                    trees[draft.sequence.admission.sequence_id] = draft.tree
        if not trees:
            self._send()
            return
        reaches = {number: dict(zip(tree.paths, tree.probabilities, strict=True)) for number, tree in trees.items()}
        if self._expected.prunes:  # a level more than the controller has been taking, so that it can take more
            depth = statistics.fmean(max(map(len, tree.paths)) for tree in trees.values())
            self._depth += _DEPTH_RATE * (depth - self._depth)
            self._expected = self._expected._replace(shape=(1,) * (round(self._depth) + 1))
        self._pass_began = time.monotonic()  # one clock for all of a machine's processes
        deadline = self._pass_began + _MARGIN * min(self._pass_seconds) if self._pass_seconds else None
        self._send("expect", reaches, self._expected, deadline)

    def first_wanted(self, sequence: SequenceState) -> int | None:
        """It reads no hidden state. It observes so that the drafting process hears of an outcome at once."""
        return len(sequence.tokens) - 1 if sequence.admission.sequence_id in self._known else None

    def observe(self, sequence: SequenceState, seen: Observation) -> None:
        if self._pass_began is not None:
            self._pass_seconds.append(time.monotonic() - self._pass_began)
            self._pass_began = None
        if self._listening():
            self._follow(sequence)
            self._send()

    def release(self, sequence: SequenceState) -> None:
        if self._known.pop(sequence.admission.sequence_id, None):
            self._send("release", sequence.admission.sequence_id)

    def reset_prefix_cache(self) -> None:
        self._send("reset_prefix_cache")

    def _listening(self) -> bool:
        """Messages for a process that has been stopped must not pile up."""
        return not (self._late or self._dead or self._child.backed_up)

    def _follow(self, sequence: SequenceState) -> _Known:
        """Queue whatever the drafter has yet to learn of the sequence."""
        sequence_id = sequence.admission.sequence_id
        known = self._known.get(sequence_id)
        if known is None:
            known = self._known[sequence_id] = _Known(sequence, len(sequence.tokens))
            self._outbox.append(("admit", replace(sequence.admission, tokens=list(sequence.tokens))))
        elif new := sequence.tokens[known.length :]:
            known.length, known.found = len(sequence.tokens), after(known.found, new)
            self._outbox.append(("extend", sequence_id, new))
        return known

    def _send(self, *message: Any) -> None:
        if message:
            self._outbox.append(message)
        if not self._outbox or not self._listening():
            return
        messages, self._outbox = self._outbox, []
        self._child.send(messages, _TICK)

    def _receive(self, seconds: float = 0.0) -> bool:
        """Take in every report that has come, waiting this long for a first. Returns whether there was one."""
        heard = False
        while not self._dead and self._child.has_result(0.0 if heard else seconds):
            try:
                reports: list[Report] | None = self._child.result()
            except Exception as error:
                self._give_up(str(error) if isinstance(error, Lost) else f"failed ({error})")
                break
            heard, self._late, self._reading = True, False, reports is None
            for sequence_id, length, found in reports or ():
                known = self._known.get(sequence_id)
                if known and length <= known.length:
                    known.able = found is not None
                    known.found |= after(found or {}, known.sequence.tokens[length : known.length])
        return heard

    def _give_up(self, fate: str) -> None:
        self._dead = True
        self._child.stop()
        logger.warning("The asynchronous drafter %s. Decoding goes on without it.", fate)
