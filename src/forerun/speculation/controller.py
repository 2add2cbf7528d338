"""Decides, step by step, how much guessing pays."""

import time
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy

from forerun.runtime.cost import Load, PassCost
from forerun.speculation._trees import Calibration, Forest, Level, SequenceRecord
from forerun.speculation.catch_up import CatchUp, load_of
from forerun.speculation.draft import Draft
from forerun.speculation.drafter import Drafter
from forerun.speculation.lengths import AnswerLengths
from forerun.speculation.policy import Policy
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import DraftTree, Token

_FIRST_STEP_TOKENS = 1.5  # assumed before any step has run: a modest speed-up, so that the first rows are not too cheap
_SMOOTHING = 0.08  # the throughput is a mean over about 12 steps
_LEAST_GAIN = 0.01  # tokens that each guess must gain, so that noise in the measured costs buys no hopeless rows
_HOT = 1.2  # temperature above which most guesses miss, so that a drafter's record on such texts is kept apart
_DEAR_ROW = 0.5  # tokens; where a row costs more, that is the reason given for a step without guesses
_PROBE_SHARE = 0.01  # of all time, the most that goes to noticing that a drafter or the machine has changed
_ROOT_ONLY_SHARE = _PROBE_SHARE / 4  # for measuring the target just in case, while no pass shows what rows cost
_LONGEST_WAIT = 600.0  # seconds between measurements, even if the process was suspended in the last one


class Controller(Policy):
    """Chooses, for the whole batch, the guesses that maximise

        sum of their probabilities - throughput * (seconds of drafting + seconds of their rows in the target's pass)

    The throughput, in tokens a second, is that of recent steps. It turns every cost into the tokens that its time
    would have bought. The controller changes speed only, never text.

    With `keep_grown`, a node that a model drew children for is never pruned: the rejection rule is exact only if those
    draws have no say in whether they are used. That rule does not use the target's noise either.
    """

    cost: PassCost

    def __init__(
        self,
        drafters: Sequence[Drafter],
        measure: Callable[[], PassCost],
        keep_grown: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        super().__init__(drafters)
        self._names = [drafter.name for drafter in drafters]
        self._reading_costs = {n: deepcopy(drafter.cost) for n, drafter in enumerate(drafters) if drafter.cost}
        self._measure = measure
        self._keep_grown = keep_grown
        self._clock = clock
        self._measure_target()
        self._calibration = Calibration()
        self._records: dict[SequenceState, SequenceRecord] = {}
        self._lengths = AnswerLengths()
        self._forest: Forest | None = None
        self._step_tokens = _FIRST_STEP_TOKENS
        """The recent mean of the tokens that a sequence writes in a step."""
        self._step_length = 1.0
        """The recent mean of a step's time, in plain steps."""
        self._probe_seconds = 0.0
        """Saved up for trying a drafter that is not expected to pay."""

    def draft(self, drafts: Sequence[Draft], load: Load, prefilling: bool) -> None:
        if self._measurement_is_due() and not prefilling:
            self._measure_target()
        # Prompts are read whatever is guessed, so a second is worth what it would buy in a step without them.
        decoding = [each for each in load if each[0] == 1]
        plain_seconds = self.cost.seconds(decoding)
        throughput = max(self._step_tokens / self._step_length, 1.0) * len(decoding) / plain_seconds
        self._decoding_seconds += plain_seconds
        self._probe_seconds += _PROBE_SHARE * plain_seconds

        curve = self.cost.curve(sum(rows for rows, _ in load))
        forest = self._forest = Forest(self._calibration, curve, throughput, len(decoding))
        records = {draft.sequence: self._record(draft.sequence) for draft in drafts}
        for draft, (sequence, record) in zip(drafts, records.items(), strict=True):
            guess_cost = throughput * self.cost.attending(len(sequence.tokens)) + _LEAST_GAIN
            forest.add_tree(sequence, record, draft.max_nodes, draft.max_depth, guess_cost)

        drafting_seconds = self._grow(forest, records, throughput, len(decoding), may_probe=not prefilling)

        guesses, expected_tokens = 0, 0.0
        for draft, fields in zip(drafts, forest.selected(self._names), strict=True):
            tree = draft.tree = DraftTree(*fields)
            guesses += len(tree.paths) - 1
            expected_tokens += sum(tree.probabilities) - 1
            if len(tree.paths) == 1:
                draft.backoff = self._why_root_only(forest, draft.sequence, prefilling)
        if prefilling:  # such a step says nothing of what decoding achieves
            return
        self._root_only = not guesses
        # Expected values, not outcomes: they have the same mean, and neither luck nor a stalled process moves them.
        extra_seconds = drafting_seconds + forest.row_cost(guesses) / throughput
        self._step_tokens += _SMOOTHING * (1 + expected_tokens / len(load) - self._step_tokens)
        self._step_length += _SMOOTHING * (1 + extra_seconds / plain_seconds - self._step_length)

    def observe(self, load: Load, seconds: float) -> None:
        self.cost.observe(load, seconds)

    def commit(self, sequence: SequenceState, tokens: Sequence[Token]) -> None:
        if self._forest:
            self._forest.learn(sequence, tokens)
        self._lengths.count_step(sequence, len(tokens))

    def release(self, sequence: SequenceState) -> None:
        self._forest = None  # its step is over, and it would keep the sequence alive
        self._records.pop(sequence, None)
        self._lengths.record(sequence)
        super().release(sequence)

    def _grow(
        self,
        forest: Forest,
        records: dict[SequenceState, SequenceRecord],
        throughput: float,
        batch: int,
        may_probe: bool,
    ) -> float:
        """Go one level deeper for as long as a level gains more than it costs. Returns the seconds that it cost."""
        free: dict[int, list[SequenceState]] = {}
        paid: dict[int, CatchUp] = {}
        for number, drafter in enumerate(self.drafters):
            if drafter.cost is None:
                free[number] = [sequence for sequence in records if drafter.backlog(sequence, 0) is not None]
            else:
                usual = [self._calibration.usual(number, hot) for hot in (False, True)]
                reading, others = self._reading_costs[number], list(paid.values())
                paid[number] = CatchUp(
                    drafter, reading, records, usual, self._lengths, self.cost, throughput, batch, others
                )
        # The drafter that saves most is offered each level first. Another's guesses would crowd out its better ones.
        paid = dict(sorted(paid.items(), key=lambda each: max(each[1].savings.values()), reverse=True))
        seconds = 0.0
        while True:
            for number, sequences in free.items():
                while sequences and (level := forest.free_level(number, sequences)).tips:
                    self._ask(forest, number, level)
            for number, catch_up in paid.items():
                self._take_ready(forest, number, catch_up.backlogs)
            for number, catch_up in paid.items():
                levels = catch_up.drafter.levels
                level = forest.paid_level(number, catch_up.amortized, levels)
                if level.tips and level.gain > throughput * catch_up.seconds(level.tips):
                    seconds += self._pay_for(forest, number, forest.widened(level, levels), catch_up)
                    break
                if may_probe and (sequence := self._to_probe(forest, number, catch_up)):
                    seconds += self._pay_for(forest, number, forest.level_at(number, {sequence: [()]}), catch_up)
                    break
            else:
                return seconds

    def _take_ready(self, forest: Forest, number: int, sequences: Iterable[SequenceState]) -> None:
        """Add the candidates that a drafter with a cost has computed already, or has thought better of."""
        drafter = self.drafters[number]
        revised = {sequence: changed for sequence in sequences if (changed := drafter.revised(sequence))}
        if revised and (level := forest.level_at(number, revised)).tips:
            self._ask(forest, number, level)
        while known := {sequence: paths for sequence in sequences if (paths := drafter.ready(sequence))}:
            level = forest.ready_level(number, known)
            if not level.tips:
                return
            self._ask(forest, number, level)

    def _to_probe(self, forest: Forest, number: int, catch_up: CatchUp) -> SequenceState | None:
        """A sequence to try an idle drafter on, once the time for that has been saved up."""
        if any(forest.was_asked(number, sequence) for sequence in catch_up.backlogs):
            return None
        if sequence := catch_up.affordable(self._probe_seconds):
            self._probe_seconds = 0.0
        return sequence

    def _pay_for(self, forest: Forest, number: int, level: Level, catch_up: CatchUp) -> float:
        """Ask a drafter with a cost, and time it. Returns the level's usual seconds, without any catching up."""
        tips, began = level.tips, self._clock()
        self._ask(forest, number, level, is_paid=True)
        catch_up.observe(tips, self._clock() - began)
        return catch_up.cost.seconds(load_of(tips))

    def _ask(self, forest: Forest, number: int, level: Level, is_paid: bool = False) -> None:
        drafter = self.drafters[number]
        if not self._keep_grown and any(sequence.admission.params.temperature for sequence in level.tips):
            forest.set_noise(level, [draw for s, paths in level.tips.items() for draw in s.sampler.draws(paths)])
        forest.add(level, *drafter.grow(level.tips), is_paid)
        if self._keep_grown and drafter.cost:
            forest.pin(level)

    def _record(self, sequence: SequenceState) -> SequenceRecord:
        if sequence not in self._records:
            admission = sequence.admission
            self._records[sequence] = SequenceRecord(list(admission.stop_tokens), admission.params.temperature > _HOT)
        return self._records[sequence]

    def _why_root_only(self, forest: Forest, sequence: SequenceState, prefilling: bool) -> str:
        if forest.marginal_row_cost(0) > _DEAR_ROW:
            return "a first token was waiting" if prefilling else "extra rows cost too much"
        if any(drafter.cost and not forest.was_asked(number, sequence) for number, drafter in enumerate(self.drafters)):
            return "the drafter would not pay"
        return "no guess was likely enough"

    def _measure_target(self) -> None:
        began = self._clock()
        self.cost = self._measure()
        self._measuring_seconds = self._clock() - began
        self._decoding_seconds = 0.0  # since then
        self._root_only = False

    def _measurement_is_due(self) -> bool:
        if not (self.cost.stale or self._root_only):
            return False
        share = _PROBE_SHARE if self.cost.stale else _ROOT_ONLY_SHARE
        return self._decoding_seconds > min(self._measuring_seconds / share, _LONGEST_WAIT)
