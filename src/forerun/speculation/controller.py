"""Decides, step by step, how much guessing pays."""

import math
import time
from collections.abc import Callable, Container, Sequence
from itertools import zip_longest
from typing import NamedTuple

from forerun.runtime.cost import Load, PassCost
from forerun.speculation.calibration import Calibration
from forerun.speculation.draft import Draft
from forerun.speculation.drafter import Drafter
from forerun.speculation.growth import Growth
from forerun.speculation.lengths import AnswerLengths
from forerun.speculation.policy import Policy
from forerun.speculation.selection import Offers, Prices, Selection
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import ROOT, NodeId, Token

_PROBE_SHARE = 0.01
"""Of all time, the most that goes to drafters that are not expected to pay, to notice when they would."""
_PROBE_TOKENS = 96
_CATCH_UP_SHARE = 0.3
"""Of a sequence's expected decoding time, about how much a drafter may spend on reading its text."""
_ROUTINE_BACKLOG = 8  # tokens; a drafter that keeps up with a text is this far behind after a lucky step
_LONGEST_CHAIN = 6
_LONGEST_WAIT = 600.0  # seconds between measurements, even if the process was suspended in the last one
_HOT = 1.2  # temperature above which a drafter's record is kept apart, so that it spoils nothing for other requests
_LEAST_REACH = 0.08
_MEMORY = 0.92

_Level = dict[Growth, list[NodeId]]


class _Backlogs(NamedTuple):
    tokens: dict[Growth, int]
    """For each sequence that a drafter can serve, those that it has yet to read."""
    unrepaid: set[Growth]
    """The sequences whose answers may end before that reading has paid for itself."""


class Controller(Policy):
    """Chooses, for the whole batch, the nodes that maximise

        sum of their reach - recent throughput * (drafting time + extra cost of their rows)

    It changes speed only, never text. With `keep_grown`, a node that a model drew children for is never pruned:
    the rejection rule is exact only if those draws have no say in whether they are used.
    """

    def __init__(
        self,
        drafters: Sequence[Drafter],
        measure: Callable[[], PassCost],
        keep_grown: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        super().__init__(drafters)
        self._measure = measure
        self._keep_grown = keep_grown
        self._clock = clock
        self._measure_target()
        self._calibration = Calibration()
        self._ranks = {drafter.name: rank for rank, drafter in enumerate(reversed(drafters))}
        self._growths: dict[SequenceState, Growth] = {}
        # Recent means. Tokens are per sequence and step; a step's length is in plain steps.
        self._step_tokens, self._step_length = 1.5, 1.0
        self._lengths = AnswerLengths()
        self._usual_chances = {(drafter, hot): [0.7, 0.1, 0.04] for drafter in drafters for hot in (False, True)}
        self._probe_seconds = 0.0
        self._drafting_seconds = 0.0

    def draft(self, drafts: Sequence[Draft], load: Load, prefilling: bool) -> None:
        if self._measurement_is_due() and not prefilling:
            self._measure_target()
        # Prompts are read whatever is guessed, so a second is worth what it would buy in a step without them.
        decoding = [(rows, context) for rows, context in load if rows == 1]
        plain = self._cost.seconds(decoding)
        speedup = max(self._step_tokens / self._step_length, 1.0)
        prices = Prices(self._cost, load, throughput=speedup * len(decoding) / plain)
        growths = []
        for draft in drafts:
            fee = prices.fee(len(draft.sequence.tokens))
            growths.append(Growth(draft, self._calibration, self._ranks, fee, fee + prices.floor))
        self._growths = {growth.sequence: growth for growth in growths}
        self._decoding_seconds += plain
        self._probe_seconds += _PROBE_SHARE * plain
        self._drafting_seconds = 0.0

        selection = self._grow(growths, prices, may_probe=not prefilling)

        for growth, count in zip(growths, selection.counts, strict=True):
            if count:
                growth.draft.tree = growth.pruned(count)
            else:
                growth.draft.backoff = self._why_bare(growth, prices, prefilling)
        if prefilling:  # such a step says nothing of what decoding achieves
            return
        guesses = sum(selection.counts)
        self._bare = not guesses
        # Expected values, not outcomes: they have the same mean, and neither luck nor a stalled process moves them.
        tokens = 1 + sum([sum(draft.tree.reach) - 1 for draft in drafts]) / len(load)
        extra = self._drafting_seconds + prices.rows(guesses) / prices.throughput
        self._step_tokens = _blend(self._step_tokens, tokens)
        self._step_length = _blend(self._step_length, 1 + extra / plain)

    def observe(self, load: Load, seconds: float) -> None:
        self._cost.observe(load, seconds)

    def commit(self, sequence: SequenceState, tokens: Sequence[Token]) -> None:
        if growth := self._growths.pop(sequence, None):
            growth.learn(tokens)
        self._lengths.count_step(sequence, len(tokens))

    def release(self, sequence: SequenceState) -> None:
        self._lengths.record(sequence)
        self._calibration.release(sequence)
        super().release(sequence)

    def _measure_target(self) -> None:
        began = self._clock()
        self._cost = self._measure()
        self._measuring_seconds = self._clock() - began
        self._decoding_seconds = 0.0  # since then
        self._bare = False

    def _measurement_is_due(self) -> bool:
        """Without guesses no pass shows what more rows cost, so then too the machine is measured, though less often."""
        if not (self._cost.stale or self._bare):
            return False
        share = _PROBE_SHARE if self._cost.stale else _PROBE_SHARE / 4
        return self._decoding_seconds > min(self._measuring_seconds / share, _LONGEST_WAIT)

    def _grow(self, growths: list[Growth], prices: Prices, may_probe: bool) -> Selection:
        """Go one level deeper for as long as a level is expected to pay."""
        free = {
            drafter: [growth for growth in growths if drafter.backlog(growth.sequence, 0) is not None]
            for drafter in self.drafters
            if drafter.cost is None
        }
        backlogs = {drafter: self._backlogs(drafter, growths, prices) for drafter in self.drafters if drafter.cost}
        changed: Container[Growth] = set(growths)
        while True:
            for drafter, served in free.items():
                self._grow_freely(drafter, [g for g in served if g in changed], prices)
            for drafter, backlog in backlogs.items():
                self._grow_freely(drafter, [g for g in backlog.tokens if drafter.ready(g.sequence)], prices)
            selection = prices.select(growths)
            for drafter, backlog in backlogs.items():
                level = self._next_level(drafter, backlog, growths, selection, prices)
                if not level and may_probe:
                    level = self._probe(drafter, backlog, growths)
                if level:
                    self._grow_at_cost(drafter, level, backlog.tokens)
                    changed = level
                    break
            else:
                return selection

    def _grow_freely(self, drafter: Drafter, growths: list[Growth], prices: Prices) -> None:
        """Ask a drafter at every node where that costs nothing and a child could be worth a row."""
        looked_at = dict.fromkeys(growths, 0)
        while looked_at:
            level = {}
            for growth, first in looked_at.items():
                paths, reach = growth.paths, growth.reach
                likely = [node for node in range(first, len(paths)) if reach[node] > _LEAST_REACH]
                nodes = [
                    node
                    for node in growth.open(likely, drafter.name)
                    if reach[node] > 0.8 * prices.next_rows(len(paths[node]))
                    and (drafter.cost is None or paths[node] in (drafter.ready(growth.sequence) or ()))
                ]
                if nodes:
                    level[growth] = nodes
            looked_at = {growth: len(growth.paths) for growth in level}
            if level:
                self._ask(drafter, level)

    def _backlogs(self, drafter: Drafter, growths: list[Growth], prices: Prices) -> _Backlogs:
        assert drafter.cost
        tokens_a_second = 256 / drafter.cost.seconds([(256, 256)])
        savings = {hot: self._saving(drafter, hot, prices.sequences) for hot in set(map(_is_hot, growths))}
        backlogs = _Backlogs({}, set())
        for growth in growths:
            sequence = growth.sequence
            repaid = savings[_is_hot(growth)] * self._lengths.counted_on(sequence)
            # A drafter that shortens a text starts over at twice its allowance, which must still be repaid.
            seconds = min(_CATCH_UP_SHARE * self._lengths.expected(sequence) / prices.throughput, repaid / 2)
            backlog = drafter.backlog(sequence, int(seconds * tokens_a_second))
            if backlog is not None:
                backlogs.tokens[growth] = backlog
                if backlog > _ROUTINE_BACKLOG and drafter.cost.seconds([(backlog, len(sequence.tokens))]) > repaid:
                    backlogs.unrepaid.add(growth)
        return backlogs

    def _saving(self, drafter: Drafter, hot: bool, batch: int) -> float:
        """Seconds that the drafter's best chain saves on each token of a sequence, against plain decoding."""
        assert drafter.cost
        first, second, *_ = self._usual_chances[drafter, hot]
        chance = first + second / 2  # a tree has room for some second guesses
        plain = best = self._cost.rows(batch)
        tokens = 1.0
        for depth in range(1, _LONGEST_CHAIN + 1):
            tokens += chance**depth
            drafting = math.ceil(depth / drafter.levels) * drafter.cost.rows(batch)
            best = min(best, (self._cost.rows(batch * (depth + 1)) + drafting) / tokens)
        return (plain - best) / batch

    def _next_level(
        self,
        drafter: Drafter,
        backlogs: _Backlogs,
        growths: list[Growth],
        now: Selection,
        prices: Prices,
    ) -> _Level:
        """The nodes that this drafter should extend next, if any."""
        assert drafter.cost
        name, levels = drafter.name, drafter.levels
        offers: Offers = {}
        tips: dict[Growth, list[tuple[NodeId, float]]] = {}
        for growth, count in zip(growths, now.counts, strict=True):
            if growth not in backlogs.tokens or growth in backlogs.unrepaid:
                continue
            chosen = growth.ranking()[0][:count] if levels == 1 else []
            if nodes := growth.open([ROOT, *chosen], name):
                usual = self._usual(drafter, growth)
                chances = usual + [usual[0] ** depth for depth in range(2, levels + 1)]  # a call brings a chain
                unsettled, best = [growth.unsettled(node) for node in nodes], max(usual)
                offers[growth] = [reach * chance for reach in unsettled for chance in chances]
                tips[growth] = [(node, unsettled[place] * best) for place, node in enumerate(nodes)]
        if not offers:
            return {}
        then = prices.select(growths, offers)
        level = {}
        for growth, cutoff in zip(growths, then.cutoffs, strict=True):
            if taken := [node for node, reach in tips.get(growth, []) if growth.fee - reach <= cutoff]:
                level[growth] = _with_ancestors(growth, taken, name)
        if not level or then.value - now.value <= prices.throughput * self._charge(drafter, level, backlogs.tokens):
            return {}
        # Once the pass is paid for, more rows of the same sequences cost little.
        return {
            g: _with_ancestors(g, nodes + [node for node, _ in tips[g] if g.reach[node] > _LEAST_REACH], name)
            for g, nodes in level.items()
        }

    def _probe(self, drafter: Drafter, known: _Backlogs, growths: list[Growth]) -> _Level:
        """The root that is cheapest to try a resting drafter on, once the time for that has been saved up."""
        assert drafter.cost
        backlogs = known.tokens
        if not backlogs or any(growth.asked[drafter.name] for growth in growths):
            return {}
        growth = min(backlogs, key=backlogs.__getitem__)
        level = {growth: [ROOT]}
        # A backlog grows faster than the savings, so the drafter is told to read only the end of it.
        if drafter.cost.seconds(_load(level, {growth: min(backlogs[growth], _PROBE_TOKENS)})) > self._probe_seconds:
            return {}
        backlog = drafter.backlog(growth.sequence, _PROBE_TOKENS)
        if backlog is None:
            del backlogs[growth]
            return {}
        backlogs[growth] = backlog
        if drafter.cost.seconds(_load(level, backlogs)) > self._probe_seconds:  # it cannot do with part of a text
            return {}
        self._probe_seconds = 0.0
        known.unrepaid.discard(growth)
        return level

    def _charge(self, drafter: Drafter, level: _Level, backlogs: dict[Growth, int]) -> float:
        """Seconds that this step owes for a level. Catching up is spread over the steps that will profit from it."""
        assert drafter.cost
        seconds = drafter.cost.seconds(_load(level, {}))
        if not any(backlogs[growth] for growth in level):
            return seconds
        catching_up = drafter.cost.seconds(_load(level, backlogs)) - seconds
        steps = sum([self._lengths.expected_steps(growth.sequence) for growth in level]) / len(level)
        # A step's later levels profit too, and the better the drafter, the more of them there are.
        levels = 1 / (1 - min(self._usual(drafter, next(iter(level)))[0], 0.6))
        return seconds + catching_up / max(steps * levels, 1.0)

    def _grow_at_cost(self, drafter: Drafter, level: _Level, backlogs: dict[Growth, int]) -> None:
        assert drafter.cost
        began = self._clock()
        self._ask(drafter, level)
        drafter.cost.observe(_load(level, backlogs), self._clock() - began)
        self._drafting_seconds += drafter.cost.seconds(_load(level, {}))
        for growth, nodes in level.items():
            backlogs[growth] = 0
            usual = self._usual(drafter, growth)
            pairs = zip_longest(usual, growth.chances_by(drafter.name, nodes[0]), fillvalue=0.0)
            usual[:] = [_blend(mean, chance) for mean, chance in pairs]

    def _usual(self, drafter: Drafter, growth: Growth) -> list[float]:
        """The recent chances of the drafter's first candidate, its second and so on, on texts like this one."""
        return self._usual_chances[drafter, _is_hot(growth)]

    def _ask(self, drafter: Drafter, level: _Level) -> None:
        grown = iter(drafter.grow({g.sequence: [g.paths[node] for node in nodes] for g, nodes in level.items()}).rows())
        name = drafter.name
        for growth, nodes in level.items():
            for node in nodes:
                growth.add(node, name, next(grown))
            if self._keep_grown and drafter.cost:
                growth.pin(nodes)

    def _why_bare(self, growth: Growth, prices: Prices, prefilling: bool) -> str:
        if prices.next_rows(0) > 0.5:
            return "a first token was waiting" if prefilling else "extra rows cost too much"
        if any(drafter.cost and not growth.asked[drafter.name] for drafter in self.drafters):
            return "the drafter would not pay"
        return "no guess was likely enough"


def _is_hot(growth: Growth) -> bool:
    return growth.sequence.admission.params.temperature > _HOT


def _blend(mean: float, value: float) -> float:
    return _MEMORY * mean + (1 - _MEMORY) * value


def _load(level: _Level, backlogs: dict[Growth, int]) -> Load:
    return [(len(nodes) + backlogs.get(growth, 0), len(growth.sequence.tokens)) for growth, nodes in level.items()]


def _with_ancestors(growth: Growth, tips: list[NodeId], name: str) -> list[NodeId]:
    """The tips, and those of their ancestors that the drafter skipped: it has to read them on the way."""
    asked, nodes = growth.asked[name], set()
    for node in tips:
        while node >= 0 and node not in asked:
            nodes.add(node)
            node = growth.parents[node]
    return sorted(nodes)
