"""One sequence's rules for choosing its next token."""

from array import array
from collections.abc import Sequence

from forerun.ops.noise import noise_key
from forerun.ops.types import RowSamplingParams
from forerun.sampling.grammar import Grammar
from forerun.sampling.stages import StagedGrammar
from forerun.step import Admission

_GREEDY = RowSamplingParams()
_HOTTEST = 1e30  # every token is as likely as another long before, and noise times more would overflow


class Sampler:
    """Each method takes a `path`: guesses that follow the accepted text, treated as if they had been written.

    So a node of a tree is sampled exactly as plain decoding would sample it on getting there.
    """

    def __init__(self, admission: Admission, grammar: Grammar | StagedGrammar | None = None) -> None:
        self.admission = admission
        self._params = params = admission.params
        self.grammar = grammar
        self._length = admission.prompt_length
        self.penalized = bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)
        self.seen = array("q", set(admission.tokens[: self._length]) if params.repetition_penalty != 1 else ())
        """The tokens that a penalty applies to."""
        self.counts = array("f", [0]) * len(self.seen)
        """How often each was written. The prompt's count 0: only the repetition penalty minds them."""
        self.places = {token: place for place, token in enumerate(self.seen)}
        top_k = min(max(params.top_k, 0), 2**31 - 1)  # The core takes a machine integer.
        self._filters = min(params.temperature, _HOTTEST), top_k, params.top_p, params.min_p
        self._draws: list[RowSamplingParams] = []
        """The target's, for the next position and those after it."""
        for token in admission.tokens[self._length :]:
            self.advance(token)

    @property
    def unstoppable(self) -> int:
        """How many more tokens must come before a stop token may."""
        return self._params.min_tokens + self.admission.prompt_length - self._length

    def advance(self, token: int) -> None:
        del self._draws[:1]
        self._length += 1
        if self.penalized:
            if self.places.setdefault(token, len(self.seen)) == len(self.seen):
                self.seen.append(token)
                self.counts.append(0)
            self.counts[self.places[token]] += 1
        if self.grammar and token not in self.admission.stop_tokens:
            self.grammar.advance(token)

    def key(self, path: Sequence[int], stream: str = "target") -> int:
        """The noise of the token after `path`. It depends on the position alone, never on a guess."""
        return noise_key(self.admission.seed, self.admission.sample_index, self._length + len(path), stream)

    def draw(self, path: Sequence[int], stream: str = "target") -> RowSamplingParams:
        return RowSamplingParams(*self._filters, self.key(path, stream)) if self._params.temperature else _GREEDY

    def draws(self, paths: Sequence[Sequence[int]]) -> list[RowSamplingParams]:
        """The target's `draw` for each path. Nodes at one position share a draw, in this step and the next."""
        if self._params.temperature == 0:
            return [_GREEDY] * len(paths)
        known, draws = self._draws, []
        for path in paths:
            while len(known) <= len(path):
                key = noise_key(self.admission.seed, self.admission.sample_index, self._length + len(known))
                known.append(RowSamplingParams(*self._filters, key))
            draws.append(known[len(path)])
        return draws
