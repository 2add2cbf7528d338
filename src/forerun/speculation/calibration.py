"""Turns the drafters' confidence into chances, and learns from what the target then writes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import exp, log, log1p

from forerun.speculation.candidates import Candidate
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Token

Opinions = list[tuple[str, list[Candidate]]]
"""What each drafter expects after one node. The first is the best informed, and is called the leader."""

_SHARED_RATE = 0.02
_SEQUENCE_RATE = 0.2
_SLOPE_SHARE = 1 / 3
_LEAST = 1e-4
_MOST_LOG_ODDS = 12.0


@dataclass(slots=True, eq=False)
class _Role:
    """The weights of one drafter, either as the leader or as a second opinion."""

    slope: float = 1.0
    bias: float = 0.0
    kinds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    sequences: defaultdict[SequenceState, float] = field(default_factory=lambda: defaultdict(float))


class Calibration:
    """A multinomial logistic model over a node's candidates and "none of these", trained online.

    It starts from the drafters' own odds. Shared weights learn each drafter's habits; a sequence's own weights learn
    how easy its text is.
    """

    def __init__(self) -> None:
        self._leading: defaultdict[str, _Role] = defaultdict(_Role)
        self._seconding: defaultdict[str, _Role] = defaultdict(_Role)
        self._overlooked = -2.0
        """Log odds of a token that the leader did not list, against all such tokens."""

    def forecast(self, sequence: SequenceState, opinions: Opinions) -> dict[Token, float]:
        """Each candidate's chance."""
        scores: dict[Token, float] = {}
        for place, (name, candidates) in enumerate(opinions):
            role = self._seconding[name] if place else self._leading[name]
            bias, kinds, rest = role.bias + role.sequences[sequence], role.kinds, _rest(candidates)
            unlisted = self._overlooked if place else 0.0
            for token, confidence, kind in candidates:
                evidence = _support(confidence, rest) if place else _log_odds(confidence, rest)
                scores[token] = scores.get(token, unlisted) + role.slope * evidence + bias + kinds[kind]
        total = 1.0
        for token, score in scores.items():
            scores[token] = weight = exp(score if score < _MOST_LOG_ODDS else _MOST_LOG_ODDS)
            total += weight
        for token, weight in scores.items():
            scores[token] = weight / total
        return scores

    def learn(
        self, sequence: SequenceState, opinions: Opinions, chances: Mapping[Token, float], written: Token
    ) -> None:
        for place, (name, candidates) in enumerate(opinions):
            role, rest = self._seconding[name] if place else self._leading[name], _rest(candidates)
            errors = tilt = 0.0
            for token, confidence, kind in candidates:
                error = (token == written) - chances[token]
                role.kinds[kind] += _SHARED_RATE * error
                errors += error
                tilt += error * (_support(confidence, rest) if place else _log_odds(confidence, rest))
            role.slope += _SHARED_RATE * _SLOPE_SHARE**2 * tilt
            role.bias += _SHARED_RATE * errors
            role.sequences[sequence] += _SEQUENCE_RATE * errors
        if len(opinions) > 1:
            for token in chances.keys() - [candidate[0] for candidate in opinions[0][1]]:
                self._overlooked += _SHARED_RATE * ((token == written) - chances[token])

    def release(self, sequence: SequenceState) -> None:
        for role in (*self._leading.values(), *self._seconding.values()):
            role.sequences.pop(sequence, None)


def _rest(candidates: list[Candidate]) -> float:
    rest = 1.0
    for candidate in candidates:
        rest -= candidate[1]
    return rest if rest > _LEAST else _LEAST


def _log_odds(confidence: float, rest: float) -> float:
    return log((confidence if confidence > _LEAST else _LEAST) / rest)


def _support(confidence: float, rest: float) -> float:
    """A second opinion only ever speaks for a token: the leader has already weighed the alternatives."""
    return log1p(2 * confidence / rest)
