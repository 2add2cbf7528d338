"""Prompt lookup: guesses that the text goes on as it did before, or as the request's prediction does."""

from typing import Self

import numpy as np

from forerun.config.speculation import HAS_COMPILED_TREES, LOOKUP
from forerun.drafters.spec import DrafterSpec, Host, NoDrafter, Setup
from forerun.speculation.candidates import Candidate, Candidates, Tips
from forerun.speculation.drafter import Drafter
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path

if HAS_COMPILED_TREES:
    from forerun.speculation._trees import NgramSearch, NgramTable, look_up


class LookupSpec(DrafterSpec):
    title, keyword = "lookup", LOOKUP

    @classmethod
    def find(cls, setup: Setup) -> Self:
        if not setup.config.speculation.lookup:
            raise NoDrafter
        return cls(setup)

    def load(self, host: Host) -> Drafter:
        settings = self.config.speculation
        return LookupDrafter(settings.prompt_lookup_min, settings.prompt_lookup_max, self.width)


class LookupDrafter(Drafter):
    """Continues the longest earlier match of n tokens or more (csrc/speculation/ngrams.cpp). Requests share nothing."""

    name = "lookup"

    def __init__(self, shortest: int, longest: int, width: int) -> None:
        self._shortest, self._longest, self._width = shortest, longest, width
        self._searches: dict[SequenceState, NgramSearch] = {}

    def grow(self, tips: Tips) -> Candidates:
        if not HAS_COMPILED_TREES:
            return Candidates.from_rows(self._scan(s, path) for s, paths in tips.items() for path in paths)
        for sequence in tips:
            (self._searches.get(sequence) or self._start(sequence)).follow(sequence.tokens)
        shape = sum(map(len, tips.values())), self._width
        tokens, confidences, kinds = np.empty(shape, np.int64), np.empty(shape), np.empty(shape, np.int64)
        look_up(self._searches, dict(tips), tokens, confidences, kinds)
        return Candidates(tokens, confidences, kinds)

    def release(self, sequence: SequenceState) -> None:
        self._searches.pop(sequence, None)

    def _start(self, sequence: SequenceState) -> "NgramSearch":
        admission = sequence.admission
        prompt = admission.tokens[: admission.prompt_length]
        table = admission.ngram_table or NgramTable(admission.prediction, prompt, self._shortest, self._longest)
        search = self._searches[sequence] = NgramSearch(table)
        return search

    def _scan(self, sequence: SequenceState, path: Path) -> list[Candidate]:
        """Without the compiled search: the token after the latest occurrence of the longest n-gram that recurs."""
        text = "".join(map(chr, [*sequence.admission.prediction, *sequence.tokens, *path]))  # str has a quick search
        for size in range(self._longest, self._shortest - 1, -1):
            if (start := text.rfind(text[-size:], 0, -1)) >= 0:
                return [Candidate(ord(text[start + size]), 0.5)]
        return []
