"""Guesses with a small model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional

from forerun.drafters.context import DraftContext
from forerun.drafters.top_k import TopK
from forerun.drafters.trimmed import TrimmedOutput, Usage
from forerun.paging import Disk, Pools
from forerun.runtime.batch import Segment
from forerun.runtime.runner import Runner
from forerun.speculation.candidates import NO_CANDIDATES, Candidates, Tips
from forerun.speculation.drafter import Drafter
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Token

_CHUNK = 256  # tokens of a long text in one pass
_OPENING = 8  # tokens kept from the start of a shortened text: attention leans on the first few
_LEAST_READ = 96  # tokens, however small the allowance: with less of the text its guesses are poor
_ROOM_TO_WRITE = 0.25  # share of the model's context that a shortened text leaves free


@dataclass
class _State:
    text: list[Token]
    """All of it, in the draft model's tokens. The context may hold less."""
    context: DraftContext
    seen: int
    """How many of the sequence's tokens it has been given."""
    window: int | None
    """How much of the text it was shortened to, if it was."""
    usage: Usage | None


class ModelDrafter(Drafter):
    """It shares the target's tokenizer, though the two models may be padded to different sizes.

    It has a cache and pages of its own. Where a text is too long to be worth reading, it reads only the end.
    """

    name = "model"

    def __init__(
        self,
        runner: Runner,
        target_vocab_size: int,
        top_k: TopK,
        max_length: int,
        share_prefix: bool,
        trimmed: TrimmedOutput | None = None,
        disk: Disk | None = None,
    ) -> None:
        """It stops guessing once a sequence holds `max_length` tokens."""
        self.cost = runner.measure()
        self._runner = runner
        self._positions = runner.model.spec.context
        self._pools = Pools(runner.cache.sizes, share_prefix, runner.model.spec.short_context, disk)
        self._vocab_size, self._target_vocab_size = runner.model.spec.vocab_size, target_vocab_size
        self._top_k = top_k
        self._trimmed = trimmed
        self._max_length = max_length
        self._states: dict[SequenceState, _State] = {}

    def backlog(self, sequence: SequenceState, allowance: int) -> int | None:
        if len(sequence.tokens) >= self._max_length:
            self.release(sequence)
            return None
        allowance = min(max(allowance, _LEAST_READ), int(self._positions * (1 - _ROOM_TO_WRITE)))
        state = self._states.get(sequence)
        if state:
            self._follow(sequence, state)
        if not state or self._should_start_over(state, allowance):
            if state:
                self._states.pop(sequence).context.close()
            text = state.text if state else self._translate(sequence, 0)
            state = self._states[sequence] = self._start(sequence, text, allowance)
        return max(state.context.unread - 1, 0) if state.context.reserve() else None

    def grow(self, tips: Tips) -> Candidates:
        own = tips
        if self._target_vocab_size > self._vocab_size:
            own = {sequence: [tuple(self._known(path)) for path in paths] for sequence, paths in tips.items()}
        logits, answered = self._predict(own)
        if logits is None:
            return NO_CANDIDATES.for_tips({}, tips)
        if missing := self._target_vocab_size - self._vocab_size:
            logits = functional.pad(logits, (0, missing), value=-math.inf)
        return self._top_k.candidates(logits, answered).for_tips(answered, own)

    def release(self, sequence: SequenceState) -> None:
        if state := self._states.pop(sequence, None):
            self._follow(sequence, state)  # the last accepted guesses join the prefix cache
            state.context.close()

    def reset_prefix_cache(self) -> None:
        self._pools.clear_cache()
        if self._trimmed:
            self._trimmed.forget()

    def _translate(self, sequence: SequenceState, start: int) -> list[Token]:
        """The draft model's tokens for those of the sequence from `start` on."""
        return self._known(sequence.tokens[start:])

    def _known(self, tokens: Sequence[Token]) -> list[Token]:
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _predict(self, tips: Tips) -> tuple[Tensor | None, Tips]:
        """One pass, after paths in the draft model's tokens. Gives the logits of those that it had room for."""
        segments: list[Segment] = []
        outputs: list[int] = []
        answered, first_row = dict(tips), 0
        for sequence, paths in tips.items():
            context = self._states[sequence].context
            while context.unread > _CHUNK // len(tips) + 1:
                self._runner.run([context.read(min(context.unread - 1, _CHUNK))], [])
            segment, rows = context.rows_for(paths, self._positions)
            outputs += [first_row + row for row in rows if row is not None]
            if None in rows:
                answered[sequence] = [path for path, row in zip(paths, rows, strict=True) if row is not None]
            if count := segment.rows:
                segments.append(segment)
                first_row += count
        return self._logits(segments, outputs, answered) if segments else None, answered

    def _logits(self, segments: list[Segment], outputs: list[int], tips: Tips) -> Tensor:
        """One text that needs the whole output layer gets it for all of its user's, since it is read only once."""
        runner, trimmed = self._runner, self._trimmed
        if not (trimmed and outputs):
            return runner.run(segments, outputs).logits
        usages = [(usage, len(paths)) for s, paths in tips.items() if (usage := self._states[s].usage)]
        untrimmed = {usage.scope for usage, _ in usages if not trimmed.suits(usage)}
        suited = [(usage, count) for usage, count in usages if usage.scope not in untrimmed]
        if not any(count for _, count in suited):
            return runner.run(segments, outputs).logits
        is_trimmed = [usage.scope not in untrimmed for usage, count in usages for _ in range(count)]
        whole_rows = [row for row, cut in zip(outputs, is_trimmed, strict=True) if not cut]
        whole, hidden = runner.run(segments, whole_rows, [runner.model.spec.layers], [*compress(outputs, is_trimmed)])
        assert hidden is not None
        logits = trimmed.logits(hidden[:, 0], suited)
        if not whole_rows:
            return logits
        trimmed_logits, whole_logits = iter(logits), iter(whole)
        return torch.stack([next(trimmed_logits if cut else whole_logits) for cut in is_trimmed])

    def _follow(self, sequence: SequenceState, state: _State) -> None:
        if state.seen < len(sequence.tokens):
            tokens = self._translate(sequence, state.seen)
            state.text += tokens
            state.context.extend(tokens)
            state.seen = len(sequence.tokens)
            if self._trimmed and state.usage:
                self._trimmed.follow(state.usage, tokens)

    def _should_start_over(self, state: _State, allowance: int) -> bool:
        """It has fallen far behind, filled or outgrown its context, or can now afford far more of the text."""
        return (
            state.context.unread > 2 * allowance
            or len(state.context.text) >= self._positions
            or state.context.is_stale
            or (state.window is not None and allowance >= 4 * state.window)
        )

    def _start(self, sequence: SequenceState, text: list[Token], allowance: int) -> _State:
        scope = sequence.admission.scope
        usage = self._trimmed.begin(text, scope) if self._trimmed else None
        context = DraftContext(list(text), self._pools, self._runner.cache, scope)
        if context.unread <= allowance and len(text) < self._positions:
            return _State(text, context, len(sequence.tokens), None, usage)
        context.close()
        opening = min(_OPENING, allowance // 2)
        shortened = text[:opening] + text[opening - allowance :]
        context = DraftContext(shortened, self._pools, self._runner.cache, scope)
        return _State(text, context, len(sequence.tokens), allowance, usage)
