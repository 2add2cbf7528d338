"""The real scheduler under random arrivals, with a clock that step costs move."""

import random
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from forerun.bench.report import Replica
from forerun.bench.summary import Latency
from forerun.config import EngineConfig, SamplingParams
from forerun.scheduler import Scheduler
from forerun.step import Admission, SequenceResult, StepPlan, StepResult, WorkerInfo

_SPREAD = 0.5
_PARAMS = SamplingParams()


class Arrival(NamedTuple):
    time: float
    prompt: list[int]
    answer_tokens: int


@dataclass(frozen=True)
class Lengths:
    """A mean request, in tokens. Each request's own part and its answer vary evenly by up to half either way."""

    prompt: int
    answer: int
    shared: int = 0
    """How much of the prompt is an opening that all requests have."""

    @property
    def longest(self) -> int:
        return self.shared + round((1 + _SPREAD) * (self.prompt - self.shared)) + round((1 + _SPREAD) * self.answer)

    def arrivals(self, rate: float, count: int) -> list[Arrival]:
        """A Poisson process of `rate` a second. It is the same at every rate but for its pace."""
        draw, time, arrivals = random.Random(0), 0.0, []

        def varied(mean: int) -> int:
            return max(round(mean * draw.uniform(1 - _SPREAD, 1 + _SPREAD)), 1)

        for number in range(1, count + 1):
            time += draw.expovariate(1)
            prompt = [0] * self.shared + [number] * varied(self.prompt - self.shared)
            arrivals.append(Arrival(time, prompt, varied(self.answer)))
        return [arrival._replace(time=arrival.time * count / time / rate) for arrival in arrivals]


@dataclass(frozen=True)
class Outcome:
    seconds: float
    """From the first arrival to the last token."""
    throughput: float
    """Tokens of answers a second."""
    first_token: Latency
    per_token: Latency | None


def simulate(replica: Replica, speculate: bool, arrivals: list[Arrival]) -> Outcome:
    """`arrivals` are in order of time."""
    config = EngineConfig(
        model="simulated",
        max_num_seqs=replica.max_num_seqs,
        max_num_batched_tokens=replica.max_num_batched_tokens,
        enable_prefix_caching=replica.prefix_caching,
    )
    scheduler = Scheduler(config, _info(replica, speculate))
    worker = _Worker(replica, speculate)
    coming = deque(enumerate(arrivals))
    firsts: dict[int, float] = {}
    lasts: dict[int, float] = {}
    now = 0.0
    while coming or not scheduler.idle:
        if scheduler.idle:
            now = max(now, coming[0][1].time)
        while coming and coming[0][1].time <= now:
            number, (_, prompt, answer) = coming.popleft()
            scheduler.add(Admission(number, prompt, len(prompt), len(prompt) + answer, _PARAMS, 0, 0, frozenset()))
        result, seconds = worker.run(scheduler.schedule())
        scheduler.update(result)
        now += seconds
        for sequence in result.sequences:
            if sequence.tokens:
                firsts.setdefault(sequence.sequence_id, now)
                lasts[sequence.sequence_id] = now
                if worker.has_finished(sequence.sequence_id):
                    scheduler.remove(sequence.sequence_id)

    numbered, seconds = list(enumerate(arrivals)), now - arrivals[0].time
    first_token = Latency.of([firsts[number] - arrival.time for number, arrival in numbered])
    later = [(lasts[n] - firsts[n]) / (each.answer_tokens - 1) for n, each in numbered if each.answer_tokens > 1]
    assert first_token is not None
    return Outcome(seconds, sum(each.answer_tokens for each in arrivals) / seconds, first_token, Latency.of(later))


def _info(replica: Replica, speculate: bool) -> WorkerInfo:
    """The scheduler weighs attention against the weights only by their ratio, which the costs give."""
    costs, row_flops = replica.costs, 10**9
    return WorkerInfo(
        cache=replica.cache,
        max_model_len=replica.max_model_len,
        drafters=("simulated",) if speculate else (),
        backend=replica.backend,
        weight_bytes=0,
        draft_weight_bytes=0,
        pass_bytes=0,
        pass_flops=row_flops,
        attention_flops=round(row_flops * costs.key_use * costs.rows[-1] / costs.seconds[-1]),
        fast_prefill=replica.fast_prefill,
    )


class _Worker:
    """Writes as many tokens, and takes as long, as the real one does on average."""

    def __init__(self, replica: Replica, speculate: bool) -> None:
        self._costs = replica.costs
        self._gains = replica.gains if speculate else None
        self._admissions: dict[int, Admission] = {}
        self._lengths: dict[int, int] = {}
        self._draw = random.Random(0)

    def has_finished(self, number: int) -> bool:
        return self._admissions[number].finish_reason(0, self._lengths[number]) is not None

    def run(self, plan: StepPlan) -> tuple[StepResult, float]:
        for admission in plan.admitted:
            self._admissions[admission.sequence_id] = admission
            self._lengths[admission.sequence_id] = len(admission.tokens)
        if not plan.chunks:
            return StepResult([]), 0.0
        load = [(chunk.count, chunk.start) for chunk in plan.chunks]
        # Gains were measured without prompts, beside which rows cost more. To be safe, such steps get none.
        guessing = not plan.admitted and all(rows == 1 for rows, _ in load)
        tokens, stretch = self._gains.at(len(load)) if self._gains and guessing else (1.0, 1.0)
        results = []
        for chunk in plan.chunks:
            number, count = chunk.sequence_id, 0
            if chunk.start + chunk.count == self._lengths[number]:
                room = self._admissions[number].max_length - self._lengths[number]
                count = min(int(tokens + self._draw.random()), room, 1 + chunk.spare)
                self._lengths[number] += count
            results.append(SequenceResult(number, [0] * count))
        return StepResult(results), stretch * self._costs.step(load)
