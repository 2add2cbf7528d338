"""Guesses that the text goes on as it did before, or as the request's prediction does."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from forerun.drafters.ngrams import BORDER, NgramTable
from forerun.speculation.candidates import Candidate, Candidates, Tips
from forerun.speculation.drafter import Drafter
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path, Token
from forerun.step import Admission

_LONGEST_MATCH = 48  # a longer one is no surer
_PLACES = 4  # how many of the latest places of an n-gram are compared, and how many after the bookmark
_PREDICTION_ODDS = 3.0
_CATCH_UP = 256  # most tokens that one call indexes, after a preemption or a long time without guessing
# By the length of a match. Only a start: calibration learns what each kind is really worth.
_ODDS = [0.2 * length**1.3 for length in range(_LONGEST_MATCH + 1)]

_Match = tuple[int, int, int]
"""Its length, its nearness and its place. Near is just after the bookmark."""


class LookupDrafter(Drafter):
    """Continues the longest earlier match. No call's cost grows with the text, and requests share nothing."""

    name = "lookup"

    def __init__(self, shortest: int, longest: int, width: int) -> None:
        self._sizes = range(longest, shortest - 1, -1)
        self._width = width
        self._indexes: dict[SequenceState, _Index] = {}

    def grow(self, tips: Tips) -> Candidates:
        grown = []
        for sequence, paths in tips.items():
            if sequence not in self._indexes:
                self._indexes[sequence] = _Index(sequence.admission, self._sizes)
            index = self._indexes[sequence]
            index.read(sequence.tokens)
            grown += [index.continuations(path)[: self._width] for path in paths]
        return Candidates.from_rows(grown)

    def release(self, sequence: SequenceState) -> None:
        self._indexes.pop(sequence, None)


class _Index:
    """Where each n-gram of a text ends: a table for the prediction and the prompt, a dictionary for what is written."""

    def __init__(self, admission: Admission, sizes: range) -> None:
        prediction, prompt = admission.prediction, admission.tokens[: admission.prompt_length]
        self._sizes = list(sizes)
        self._table: NgramTable = admission.ngram_table or NgramTable(prediction, prompt, sizes[-1], sizes[0])
        self._text: list[Token] = [*prediction, BORDER]
        self._own_start = len(self._text)
        self._places: defaultdict[Path, list[int]] = defaultdict(list)
        self._indexed = self._table.length
        self._bookmark = 0  # where the text was last seen copying from, so that it finds its place after an edit
        self._found: dict[Path, list[_Match]] = {}
        """The matches after each path that was asked for since the text last grew."""

    def read(self, tokens: Sequence[Token]) -> None:
        if new := tokens[len(self._text) - self._own_start :]:
            self._extend(new)
            matches = self._search()
            if matches and matches[0][0] > self._sizes[0]:
                self._bookmark = matches[0][2]
                matches = self._ranked([(length, place) for length, _, place in matches])
            self._found = {(): matches}

    def continuations(self, path: Path) -> list[Candidate]:
        text, end = self._text, len(self._text)
        text += path
        if path not in self._found:
            self._found[path] = self._go_on(self._found.get(path[:-1], [])) or self._search()
        odds: dict[Token, float] = {}
        kinds: dict[Token, int] = {}
        total = 1.0
        for length, _, place in self._found[path]:
            if (token := text[place]) != BORDER:
                predicted = place < self._own_start
                weight = _ODDS[length] * _PREDICTION_ODDS if predicted else _ODDS[length]
                if token in odds:
                    weight /= 2
                    odds[token] += weight
                else:
                    odds[token], kinds[token] = weight, -length.bit_length() if predicted else length.bit_length()
                total += weight
        del text[end:]
        ranked = sorted(odds, key=odds.__getitem__, reverse=True) if len(odds) > 1 else list(odds)
        return [Candidate(token, odds[token] / total, kinds[token]) for token in ranked]

    def _extend(self, tokens: Sequence[Token]) -> None:
        text, first, places = self._text, self._indexed, self._places
        text += tokens
        self._indexed = min(len(text), first + _CATCH_UP)
        for place in range(first, self._indexed):
            latest = tuple(text[max(place - self._sizes[0], 0) : place])
            for size in self._sizes:
                if size <= place:
                    places[latest[-size:]].append(place)

    def _go_on(self, before: list[_Match]) -> list[_Match]:
        """Those matches of the text without its last token that this token bears out. No search finds longer ones."""
        text = self._text
        return [
            (length + (length < _LONGEST_MATCH), nearness, place + 1)
            for length, nearness, place in before
            if text[place] == text[-1]
        ]

    def _search(self) -> list[_Match]:
        """The best matches of the text's end, longest first."""
        text, matches = self._text, []
        size, places = self._likely_places()
        for place in places:
            length, limit = size, place if place < _LONGEST_MATCH else _LONGEST_MATCH
            while length < limit and text[place - length - 1] == text[-length - 1]:
                length += 1
            matches.append((length, place))
        return self._ranked(matches)

    def _ranked(self, matches: list[tuple[int, int]]) -> list[_Match]:
        """Beside a far longer match, a short one says nothing."""
        if not matches:
            return []
        longest, bookmark, end = max(matches)[0], self._bookmark, len(self._text)
        kept = [(length, -((place - bookmark) % end), place) for length, place in matches if 2 * length > longest]
        kept.sort(reverse=True)
        return kept

    def _likely_places(self) -> tuple[int, set[int]]:
        """The size of the longest known n-gram that ends the text, with its latest places and those at the bookmark."""
        ending, known = tuple(self._text[-self._sizes[0] :]), self._table.longest(self._text)
        for size in self._sizes:
            earlier, later = known[1] if size == known[0] else (), self._places.get(ending[-size:], ())
            if not (earlier or later):
                continue
            if len(earlier) + len(later) <= _PLACES:
                return min(size, _LONGEST_MATCH), {*earlier, *later}
            latest: list[int] = []
            ahead: list[int] = []
            for places in earlier, later:
                first = bisect_left(places, self._bookmark)
                latest += places[-_PLACES:]
                ahead += places[first : first + _PLACES]
            return min(size, _LONGEST_MATCH), {*latest[-_PLACES:], *ahead[:_PLACES]}
        return 0, set()
