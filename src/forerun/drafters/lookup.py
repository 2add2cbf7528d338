"""Lookup: guesses that the text goes on as it did before, in the request or in its user's earlier answers.

The search of earlier answers is suffix decoding (arXiv 2411.04975).
"""

from typing import Self

import numpy as np

from forerun.config.speculation import HAS_COMPILED_TREES, LOOKUP
from forerun.drafters.earlier_answers import EarlierAnswers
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
        return LookupDrafter(
            settings.prompt_lookup_min,
            settings.prompt_lookup_max,
            self.width,
            remembers=self.config.enable_prefix_caching,
            uses_noise=not self.rejection,  # that rule is exact only if the tree does not depend on the target's noise
        )


class LookupDrafter(Drafter):
    """Continues matches of `shortest` tokens or more. The search is in csrc/speculation/ngrams.cpp.

    If it `remembers`, it also searches the answers that it has guessed for, each user's apart. So it keeps nothing of
    a request with `speculate=False`.
    """

    name = "lookup"

    def __init__(
        self, shortest: int, longest: int, width: int, remembers: bool = False, uses_noise: bool = False
    ) -> None:
        self._shortest, self._longest, self._width = shortest, longest, width
        self._remembers = remembers and HAS_COMPILED_TREES
        self._uses_noise = uses_noise
        self._searches: dict[SequenceState, NgramSearch] = {}
        self._earlier = EarlierAnswers()
        self._to_remember: set[SequenceState] = set()

    def backlog(self, sequence: SequenceState, allowance: int) -> int:
        if self._remembers:
            self._to_remember.add(sequence)
        return 0

    def grow(self, tips: Tips) -> Candidates:
        if not HAS_COMPILED_TREES:
            return Candidates.from_rows(self._scan(s, path) for s, paths in tips.items() for path in paths)
        queries = []
        for sequence, paths in tips.items():
            search, admission = self._searches.get(sequence) or self._start(sequence), sequence.admission
            search.follow(sequence.tokens)
            draws = sequence.sampler.draws(paths) if self._uses_noise and admission.params.temperature else None
            queries.append((search, self._earlier.of(admission.scope), paths, draws))
        shape = sum(map(len, tips.values())), self._width
        tokens, confidences, kinds = np.empty(shape, np.int64), np.empty(shape), np.empty(shape, np.int64)
        look_up(queries, tokens, confidences, kinds)
        return Candidates(tokens, confidences, kinds)

    def release(self, sequence: SequenceState) -> None:
        self._searches.pop(sequence, None)
        if sequence in self._to_remember:
            self._to_remember.remove(sequence)
            if sequence.finished or sequence.stopped:  # a preempted one comes back, and would count twice
                self._earlier.add(sequence.admission.scope, sequence.tokens, sequence.admission.prompt_length)

    def reset_prefix_cache(self) -> None:
        self._earlier.clear()
        self._to_remember.clear()  # an answer that has just ended may be released only after this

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
