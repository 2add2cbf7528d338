"""The fewest replicas that serve a load within its limits."""

import math
from dataclasses import dataclass
from functools import cache

from forerun.bench.planning.simulation import Lengths, Outcome, simulate
from forerun.bench.report import Replica
from forerun.errors import InputError
from forerun.paging.layout import PAGE_SLOTS

_SECONDS_A_DAY = 86_400
_HOURS_A_YEAR = 8_760
_LEAST_REQUESTS = 300
_BUSIEST = 0.9  # of the rate that saturates a replica: nearer it, queues outgrow what a short simulation shows
_IDLE = 1e-3
_HALVINGS = 9


@dataclass(frozen=True, kw_only=True)
class Demand:
    tokens_per_day: float
    """Of answers."""
    peak_factor: float
    lengths: Lengths
    first_token_limit: float
    token_limit: float | None = None
    """Both are seconds, at the 99th percentile."""
    price_per_hour: float
    """Of one replica."""

    @property
    def peak_rate(self) -> float:
        """Requests a second."""
        return self.peak_factor * self.tokens_per_day / self.lengths.answer / _SECONDS_A_DAY

    def unmet(self, outcome: Outcome) -> str | None:
        if outcome.first_token.p99 > self.first_token_limit:
            return f"a first token takes {outcome.first_token.p99:.3g} s"
        if self.token_limit and outcome.per_token and outcome.per_token.p99 > self.token_limit:
            return f"each later token takes {outcome.per_token.p99:.3g} s"
        return None


@dataclass(frozen=True, kw_only=True)
class Fleet:
    replicas: int
    yearly_cost: float
    capacity: float
    """The most tokens a second that one replica writes within the limits."""
    at_peak: Outcome
    """Of one replica, with its share of the peak."""


def size_fleet(replica: Replica, speculate: bool, demand: Demand) -> Fleet | str:
    """The smallest fleet that meets the demand, or the reason why no number of replicas does."""
    lengths = demand.lengths
    if lengths.longest > (room := min(replica.max_model_len, replica.pages * PAGE_SLOTS)):
        raise InputError(
            f"Lengths vary by half, so the longest request has {lengths.longest:,} tokens, but a replica holds "
            f"{room:,}. Lower --prompt-tokens or --answer-tokens."
        )
    count = max(_LEAST_REQUESTS, 4 * replica.max_num_seqs)

    @cache
    def at(rate: float) -> Outcome:
        return simulate(replica, speculate, lengths.arrivals(rate, count))

    saturating = at(math.inf).throughput / lengths.answer
    low, high = _IDLE * saturating, _BUSIEST * saturating
    if cause := demand.unmet(at(low)):
        return f"even on an idle replica {cause}"
    if not demand.unmet(at(high)):
        low = high
    for _ in range(_HALVINGS if low < high else 0):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if demand.unmet(at(middle)) else (middle, high)
    replicas = math.ceil(demand.peak_rate / low)
    return Fleet(
        replicas=replicas,
        yearly_cost=replicas * demand.price_per_hour * _HOURS_A_YEAR,
        capacity=low * lengths.answer,
        at_peak=at(max(demand.peak_rate / replicas, _IDLE * saturating)),
    )
