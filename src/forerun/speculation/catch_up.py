"""Whether it pays for a drafter to read the text that it has not seen, such as a prompt, and what a level then owes."""

from collections.abc import Collection, Mapping, Sequence

from forerun.runtime.cost import Load, PassCost, chain_saving
from forerun.speculation._trees import SequenceRecord
from forerun.speculation.candidates import Tips
from forerun.speculation.drafter import Drafter
from forerun.speculation.lengths import AnswerLengths
from forerun.speculation.sequence import SequenceState

_READING_SHARE = 0.3  # of a sequence's expected decoding time, about the most that reading its text may take
_READING_ROWS = 256  # a pass this long shows how fast a drafter reads
_ROUTINE_BACKLOG = 8  # tokens; a drafter that keeps up with a text is this far behind after a lucky step
_LONG_BACKLOG = 32  # tokens; a call that reads more shows what reading costs, and not what a level does
_PROBE_TOKENS = 96  # a backlog grows faster than the time saved for probes, so a probe reads only the end of a text
_MOST_ACCEPTANCE = 0.6  # counted on when estimating a step's levels, which keeps them at 2.5 or fewer


class CatchUp:
    """The backlogs of one drafter that has a cost, in one step."""

    def __init__(
        self,
        drafter: Drafter,
        reading: PassCost,
        records: Mapping[SequenceState, SequenceRecord],
        usual: Sequence[Sequence[float]],
        lengths: AnswerLengths,
        target: PassCost,
        throughput: float,
        batch: int,
        others: Collection["CatchUp"] = (),
    ) -> None:
        """`usual[hot]` has the usual probabilities of the drafter's candidates. `batch` sequences are decoding.

        `reading` has learnt from the calls that caught up. Reading is not repaid where one of the `others` saves more.
        """
        assert drafter.cost
        self.drafter, self.cost = drafter, drafter.cost
        self.backlogs: dict[SequenceState, int] = {}
        """The tokens that it has yet to read, for each sequence that it can guess for."""
        self.amortized: list[SequenceState] = []
        """The sequences whose answers should last until that reading has paid for itself."""
        self._reading, self._records, self._usual, self._lengths = reading, records, usual, lengths

        tokens_a_second = _READING_ROWS / self._reading_seconds([(_READING_ROWS, _READING_ROWS)])
        kinds = {record.hot for record in records.values()}
        self.savings = {hot: self._saving(usual[hot], target, batch) for hot in kinds}
        """The seconds that it saves on each token, for texts that are hot and those that are not."""
        for sequence, record in records.items():
            saving = self.savings[record.hot]
            is_outdone = any(sequence in other.backlogs and other.savings[record.hot] > saving for other in others)
            saved = 0 if is_outdone else saving * lengths.counted_on(sequence)
            # A drafter that shortens a text starts over at twice its allowance, which must still pay.
            seconds = min(_READING_SHARE * lengths.expected(sequence) / throughput, saved / 2)
            backlog = drafter.backlog(sequence, int(seconds * tokens_a_second))
            if backlog is not None:
                self.backlogs[sequence] = backlog
                if backlog <= _ROUTINE_BACKLOG or self._reading_seconds([(backlog, len(sequence.tokens))]) <= saved:
                    self.amortized.append(sequence)

    def seconds(self, tips: Tips) -> float:
        """What this step owes for a level. The reading is spread over all the levels that will profit from it."""
        seconds = self.cost.seconds(load_of(tips))
        if not any(map(self.backlogs.get, tips)):
            return seconds
        reading = max(self._reading_seconds(load_of(tips, self.backlogs)) - seconds, 0)
        steps = sum(map(self._lengths.expected_steps, tips)) / len(tips)
        acceptance = self._usual[self._records[next(iter(tips))].hot][0]
        levels_a_step = 1 / (1 - min(acceptance, _MOST_ACCEPTANCE))
        return seconds + reading / max(steps * levels_a_step, 1.0)

    def observe(self, tips: Tips, seconds: float) -> None:
        """A call for these tips took so long, and has read their backlogs."""
        has_read = sum(self.backlogs[sequence] for sequence in tips) > _LONG_BACKLOG
        (self._reading if has_read else self.cost).observe(load_of(tips, self.backlogs), seconds)
        self.backlogs.update(dict.fromkeys(tips, 0))

    def affordable(self, seconds: float) -> SequenceState | None:
        """The sequence that is cheapest to probe, if its root takes no longer than this. It counts as amortized."""
        if not self.backlogs:
            return None
        sequence = min(self.backlogs, key=self.backlogs.__getitem__)

        def fits(backlog: int) -> bool:
            return self._reading_seconds([(1 + backlog, len(sequence.tokens))]) <= seconds

        if not fits(min(self.backlogs[sequence], _PROBE_TOKENS)):
            return None
        backlog = self.drafter.backlog(sequence, _PROBE_TOKENS)
        if backlog is None:
            del self.backlogs[sequence]
            self.amortized = [other for other in self.amortized if other is not sequence]
            return None
        self.backlogs[sequence] = backlog
        if not fits(backlog):  # the drafter cannot do with part of a text
            return None
        if sequence not in self.amortized:
            self.amortized.append(sequence)
        return sequence

    def _reading_seconds(self, load: Load) -> float:
        """A level's time is partly the host's and that of cold caches, which a long pass does not multiply."""
        return min(self._reading.seconds(load), self.cost.seconds(load))

    def _saving(self, usual: Sequence[float], target: PassCost, batch: int) -> float:
        """Seconds that the drafter's best chain saves on each token of a sequence, against plain decoding."""
        acceptance = usual[0] + usual[1] / 2  # a tree has room for some second guesses
        return chain_saving(acceptance, target, batch, self.cost.rows(batch), self.drafter.levels)


def load_of(tips: Tips, backlogs: Mapping[SequenceState, int] | None = None) -> Load:
    """A drafter's pass over these tips, with or without the backlogs of their sequences."""
    if backlogs is None:
        return [(len(paths), len(sequence.tokens)) for sequence, paths in tips.items()]
    return [(len(paths) + backlogs[sequence], len(sequence.tokens)) for sequence, paths in tips.items()]
