"""Turns the drafters' confidence into chances, and learns from what the target then writes."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from forerun.speculation.drafter import Candidate
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Token

Opinions = Mapping[str, Sequence[Candidate]]
"""What each drafter expects after one node. The last is the best informed."""

_SHARED_RATE = 0.02
_SEQUENCE_RATE = 0.2
_OVERLOOKED = -2.0  # log odds of a token that the best-informed drafter did not list, against all such tokens
_LEAST = 1e-4
_MOST_LOG_ODDS = 12.0


class Forecast(NamedTuple):
    chance: float
    source: str
    """The drafter that was surest of the token."""
    shared: list[tuple[Hashable, float]]
    """The features whose weights all sequences share, with their values."""
    own: list[Hashable]
    """The features whose weights are this sequence's own."""


class Calibration:
    """A multinomial logistic model over a node's candidates and "none of these", trained online.

    It starts from the drafters' own odds. Shared weights learn each drafter's habits; a sequence's own weights learn
    how easy its text is.
    """

    def __init__(self) -> None:
        self._shared: defaultdict[Hashable, float] = defaultdict(float)
        self._own: defaultdict[SequenceState, defaultdict[Hashable, float]] = defaultdict(lambda: defaultdict(float))

    def forecast(self, sequence: SequenceState, opinions: Opinions) -> dict[Token, Forecast]:
        *_, leader = opinions
        company = len(opinions) > 1
        priors: dict[Token, float] = {}
        found: dict[Token, Forecast] = {}  # `chance` holds the highest confidence until the end
        for name, candidates in reversed(list(opinions.items())):
            rest = max(1 - sum(candidate.confidence for candidate in candidates), _LEAST)
            for token, confidence, kind in candidates:
                odds = max(confidence, _LEAST) / rest
                # A second opinion only ever speaks for a token: the leader has already weighed the alternatives.
                evidence = math.log(odds) if name == leader else math.log1p(2 * odds)
                if token not in found:
                    priors[token] = 0.0 if name == leader else _OVERLOOKED
                    found[token] = Forecast(confidence, name, [] if name == leader else [("overlooked", 1.0)], [])
                elif confidence > found[token].chance:
                    found[token] = found[token]._replace(chance=confidence, source=name)
                priors[token] += evidence
                role = (name, company and name != leader)
                found[token].shared.extend(((role, 1.0), ((role, kind), 1.0), ((role, "slope"), evidence / 3)))
                found[token].own.append(role)
        shared, own = self._shared, self._own[sequence]
        weights = {}
        for token, forecast in found.items():
            score = priors[token] + sum([shared[key] * value for key, value in forecast.shared])
            weights[token] = math.exp(min(score + sum([own[key] for key in forecast.own]), _MOST_LOG_ODDS))
        total = 1 + sum(weights.values())
        return {token: Forecast(weights[token] / total, *forecast[1:]) for token, forecast in found.items()}

    def learn(self, sequence: SequenceState, forecasts: Mapping[Token, Forecast], written: Token) -> None:
        own = self._own[sequence]
        for token, forecast in forecasts.items():
            error = (token == written) - forecast.chance
            for key, value in forecast.shared:
                self._shared[key] += _SHARED_RATE * error * value
            for key in forecast.own:
                own[key] += _SEQUENCE_RATE * error

    def release(self, sequence: SequenceState) -> None:
        self._own.pop(sequence, None)
