"""Guesses with a small model that has another tokenizer than the target."""

import math
from collections.abc import Collection, Container

import numpy as np
import torch
from torch import Tensor

from forerun.drafters.lattice import Lattice, Spelling
from forerun.drafters.model import ModelDrafter
from forerun.drafters.top_k import TopK
from forerun.drafters.trimmed import TrimmedOutput
from forerun.drafters.turn_markers import TurnMarkers
from forerun.drafters.vocabulary import VocabularyPair
from forerun.ops.transfer import upload
from forerun.ops.types import NO_TOKEN, RowSamplingParams
from forerun.paging import Disk
from forerun.runtime.runner import Runner
from forerun.speculation.candidates import Candidates, Tips
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path, Token

_LISTED = 16  # draft tokens that are looked at in each row; 64 added under 1% to the tokens a pass
_MOST_NEEDED = 4  # of the tokens that the lattice asks about in one row, the best are added to those
# Of the best token's probability, the least that is worth cutting into the target's. Noise can lift an unlikely token.
_LEAST_GREEDY, _LEAST_SAMPLED = 0.01, 0.004


class CrossVocabularyDrafter(ModelDrafter):
    """A level is one pass of the draft model, which extends the likely branches of each sequence's `Lattice`."""

    def __init__(
        self,
        runner: Runner,
        pair: VocabularyPair,
        markers: TurnMarkers,
        top_k: TopK,
        max_length: int,
        share_prefix: bool,
        trimmed: TrimmedOutput | None = None,
        disk: Disk | None = None,
    ) -> None:
        super().__init__(runner, pair.target.size, top_k, max_length, share_prefix, trimmed, disk)
        self._pair, self._markers = pair, markers
        self._lattices: dict[SequenceState, Lattice] = {}

    def ready(self, sequence: SequenceState) -> Container[Path]:
        return self._lattices[sequence]

    def revised(self, sequence: SequenceState) -> Collection[Path]:
        """Never under the rejection rule, which is exact only if a draw stands whatever comes of it."""
        return () if self._top_k.rejection else self._lattices[sequence].revised

    def grow(self, tips: Tips) -> Candidates:
        rows = {sequence: self._lattices[sequence].rows_for(paths) for sequence, paths in tips.items()}
        broken = self._extend({sequence: own for sequence, own in rows.items() if own})
        # The guesses become rows of logits, so that the target's noise, penalties and constraints apply to them.
        guesses = [self._lattices[sequence].guesses(path) for sequence, paths in tips.items() for path in paths]
        size, device = self._target_vocab_size, self._runner.model.ops.device
        places = np.array([row * size + token for row, own in enumerate(guesses) for token in own], np.int64)
        weights = np.array([math.log(weight) for own in guesses for weight in own.values()], np.float32)
        logits = torch.full((len(guesses), size), -math.inf, device=device)
        logits.put_(upload(places, device), upload(weights, device))
        if broken:
            logits[[sequence in broken for sequence, paths in tips.items() for _ in paths]] = math.nan
        return self._top_k.candidates(logits, tips)

    def release(self, sequence: SequenceState) -> None:
        super().release(sequence)
        self._lattices.pop(sequence, None)

    def _translate(self, sequence: SequenceState, start: int) -> list[Token]:
        """The last word is held back, since the next letters may change how it is cut into tokens."""
        text = self._pair.target.decode(sequence.tokens[start:])
        text = self._lattices[sequence].word + text if start else self._markers.translate(text)
        tokens, word = self._pair.draft.settle(text)
        self._lattices[sequence] = Lattice(self._pair, word, sequence.tokens[-1])
        return tokens

    def _extend(self, rows: dict[SequenceState, dict[Spelling, list[Token]]]) -> set[SequenceState]:
        """Run these rows, and give each lattice its predictions. Returns the sequences whose logits were no numbers."""
        logits, answered = self._predict({sequence: list(own) for sequence, own in rows.items()})
        broken: set[SequenceState] = set()
        if logits is None:
            return broken
        best = self._runner.model.ops.sample(logits, [RowSamplingParams()] * len(logits), _LISTED)
        asked = [(sequence, spelling) for sequence, spellings in answered.items() for spelling in spellings]
        for row, (tokens, scores) in enumerate(zip(best.tokens.tolist(), best.scores.tolist(), strict=True)):
            sequence, spelling = asked[row]
            if tokens[0] == NO_TOKEN:
                broken.add(sequence)
                continue
            least = scores[0] + math.log(_LEAST_SAMPLED if sequence.admission.params.temperature else _LEAST_GREEDY)
            listed = {token: score for token, score in zip(tokens, scores, strict=True) if score >= least}
            if needed := [token for token in rows[sequence][spelling] if token not in listed]:
                listed |= _best_among(logits[row], needed)
            total = sum(math.exp(score - scores[0]) for score in scores)
            predicted = {token: math.exp(score - scores[0]) / total for token, score in listed.items()}
            self._lattices[sequence].extend(spelling, predicted)
        return broken


def _best_among(logits: Tensor, tokens: list[Token]) -> dict[Token, float]:
    scores, places = logits[upload(np.array(tokens), logits.device)].topk(min(_MOST_NEEDED, len(tokens)))
    return {tokens[place]: score for place, score in zip(places.tolist(), scores.tolist(), strict=True)}
