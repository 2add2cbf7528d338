"""How the prompt tokens of a step are shared."""

from forerun.scheduler.sequence import Sequence
from forerun.step import SCORED_PROMPT_ROWS, WorkerInfo

PREFILL_BESIDE_DECODING = 64
"""On a CPU, which prefills slowly, the most prompt tokens in a step in which others decode: their streams wait."""

_LONG_STEP_SHARE = 3 / 16  # of the budget. By default that is 48 rows, past which a row on a CPU gets no cheaper.
_ROW_MULTIPLE = 12  # whole tiles of the C++ core's products
_ATTENTION_SLOWNESS = 2  # attention's arithmetic runs at about half the speed of the products'


class PrefillPolicy:
    """The prompt with the least work left goes first, but the oldest keeps half of the work once it has been passed.

    Work is counted in rows at the start of a text. A later row counts for more, as it attends to more. A newcomer waits
    for the step that is under way, so on a CPU a long prompt, one that is past the budget, goes in short steps.
    """

    def __init__(self, budget: int, info: WorkerInfo, streaming: bool) -> None:
        self._budget = budget
        self._short_steps = streaming and not info.fast_prefill
        self._attention = _ATTENTION_SLOWNESS * info.attention_flops / max(info.pass_flops, 1)
        # Each expert sees only a part of the rows, so it takes that many more of them to repay reading the weights.
        sparsity = max(info.weight_bytes // max(info.pass_bytes, 1), 1)
        self._long_step = _LONG_STEP_SHARE * budget * sparsity

    def share(self, prefilling: list[Sequence], decoding: int) -> list[tuple[Sequence, int]]:
        """Who reads, and at most how many tokens, beside `decoding` other sequences. `prefilling` is oldest first."""
        budget = self._budget - decoding
        if decoding and self._short_steps:
            budget = min(budget, PREFILL_BESIDE_DECODING)
        shares: list[tuple[Sequence, int]] = []
        work, scorable = 0.0, SCORED_PROMPT_ROWS
        for sequence in self._in_order(prefilling):
            count = min(budget, sequence.unread)
            if self._short_steps and len(sequence.tokens) > self._budget:
                if shares and work + self._work(sequence, sequence.unread) > self._long_step:
                    break
                count = min(count, self._long_chunk(sequence))
            if sequence.needs_whole_prompt:
                count = min(count, scorable)
                scorable -= count
            if count:
                shares.append((sequence, count))
            if count < sequence.unread:
                break
            budget -= count
            work += self._work(sequence, count)
        for sequence, count in shares:
            sign = -1 if sequence is prefilling[0] else 1
            prefilling[0].passed_by = max(prefilling[0].passed_by + sign * self._work(sequence, count), 0)
        return shares

    def _in_order(self, prefilling: list[Sequence]) -> list[Sequence]:
        """One that reads a prefix for a waiting sequence is as urgent as that sequence would be."""

        def work_left(sequence: Sequence) -> float:
            return self._work(sequence, min(len(sequence.tokens), sequence.shortest_follower) - sequence.computed)

        owed = 1 if prefilling and prefilling[0].passed_by > self._budget else 0
        return prefilling[:owed] + sorted(prefilling[owed:], key=work_left)

    def _long_chunk(self, sequence: Sequence) -> int:
        rows = self._long_step / self._work(sequence, 1)
        rows = max(round(rows / _ROW_MULTIPLE), 1) * _ROW_MULTIPLE
        # A pass for the last few tokens alone would read all the weights for them.
        return sequence.unread if sequence.unread <= rows + rows // 4 else rows

    def _work(self, sequence: Sequence, count: int) -> float:
        return count * (1 + self._attention * (sequence.computed + count / 2))
