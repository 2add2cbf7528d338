"""One sequence's rules for choosing its next token."""

import math
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from forerun.ops.noise import noise_key
from forerun.ops.types import Draw
from forerun.sampling.grammar import Grammar
from forerun.sampling.stages import StagedGrammar
from forerun.step import Admission

_LARGEST = torch.finfo(torch.float32).max
_HOTTEST = 1e30  # every token is as likely as another long before, and noise times more would overflow


class Sampler:
    """Each method takes a `path`: guesses that follow the accepted text, treated as if they had been written.

    So a node of a tree is sampled exactly as plain decoding would sample it on getting there.
    """

    def __init__(self, admission: Admission, grammar: Grammar | StagedGrammar | None = None) -> None:
        self._admission = admission
        self._params = params = admission.params
        self.grammar = grammar
        self._length = admission.prompt_length
        self._penalized = bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)
        # How often each token was written. The prompt's count 0: only the repetition penalty minds them.
        self._seen = array("q", set(admission.tokens[: self._length]) if params.repetition_penalty != 1 else ())
        self._counts = array("f", [0]) * len(self._seen)
        self._places = {token: place for place, token in enumerate(self._seen)}
        for token in admission.tokens[self._length :]:
            self.advance(token)

    def advance(self, token: int) -> None:
        self._length += 1
        if self._penalized:
            _count(token, self._seen, self._counts, self._places)
        if self.grammar and token not in self._admission.stop_tokens:
            self.grammar.advance(token)

    def key(self, path: Sequence[int], stream: str = "target") -> int:
        """The noise of the token after `path`. It depends on the position alone, never on a guess."""
        return noise_key(self._admission.seed, self._admission.sample_index, self._length + len(path), stream)

    def draw(self, path: Sequence[int], stream: str = "target") -> Draw:
        params = self._params
        if params.temperature == 0:
            return Draw()
        top_k = min(max(params.top_k, 0), 2**31 - 1)  # The core takes a machine integer.
        return Draw(min(params.temperature, _HOTTEST), top_k, params.top_p, params.min_p, self.key(path, stream))

    def process(self, logits: Tensor, row: int, path: Sequence[int]) -> None:
        """Apply the bias, the penalties and the masks to one row, in place."""
        params = self._params
        if params.logit_bias:
            logits[row, list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
        if self._penalized:
            self._penalize(logits[row], path)
        if self.grammar:
            allowed = self.grammar.allowed_after(path) if path else self.grammar.allowed()
            if allowed is not None:  # else any token may come, or the path breaks the grammar and is never reached
                logits[row].masked_fill_(torch.from_numpy(~allowed).to(logits.device), -math.inf)
        if self._length + len(path) - self._admission.prompt_length < params.min_tokens:
            logits[row, list(self._admission.stop_tokens)] = -math.inf

    def _penalize(self, logits: Tensor, path: Sequence[int]) -> None:
        params = self._params
        seen, written = self._seen[:], self._counts[:]
        places = {token: self._places[token] for token in path if token in self._places}
        for token in path:
            _count(token, seen, written, places)
        if not seen:
            return
        tokens = torch.frombuffer(seen, dtype=torch.int64).to(logits.device)
        counts = torch.frombuffer(written, dtype=torch.float32).to(logits.device)
        values = logits[tokens]
        values = torch.where(values > 0, values / params.repetition_penalty, values * params.repetition_penalty)
        values = values - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
        logits[tokens] = values.clamp(-_LARGEST, _LARGEST)


def _count(token: int, seen: "array[int]", counts: "array[float]", places: dict[int, int]) -> None:
    if places.setdefault(token, len(seen)) == len(seen):
        seen.append(token)
        counts.append(0)
    counts[places[token]] += 1
