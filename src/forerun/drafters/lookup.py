"""Guesses that the text goes on as it did before, or as the request's prediction does."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from forerun.drafters.ngrams import BORDER, NgramTable
from forerun.speculation.drafter import Candidate, Drafter, Tips
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path, Token
from forerun.step import Admission

_LONGEST_MATCH = 48  # a longer one is no surer
_PLACES = 4  # how many of the latest places of an n-gram are compared, and how many after the bookmark
_PREDICTION_ODDS = 3.0
_CATCH_UP = 256  # most tokens that one call indexes, after a preemption or a long time without guessing


class LookupDrafter(Drafter):
    """Continues the longest earlier match. No call's cost grows with the text, and requests share nothing."""

    name = "lookup"

    def __init__(self, shortest: int, longest: int, width: int) -> None:
        self._sizes = range(longest, shortest - 1, -1)
        self._width = width
        self._indexes: dict[SequenceState, _Index] = {}

    def grow(self, tips: Tips) -> list[list[Candidate]]:
        grown = []
        for sequence, paths in tips.items():
            if sequence not in self._indexes:
                self._indexes[sequence] = _Index(sequence.admission, self._sizes)
            index = self._indexes[sequence]
            index.read(sequence.tokens)
            grown += [index.continuations(path)[: self._width] for path in paths]
        return grown

    def release(self, sequence: SequenceState) -> None:
        self._indexes.pop(sequence, None)


class _Index:
    """Where each n-gram of a text ends: a table for the prediction and the prompt, a dictionary for what is written."""

    def __init__(self, admission: Admission, sizes: range) -> None:
        prediction, prompt = admission.prediction, admission.tokens[: admission.prompt_length]
        self._sizes = sizes
        self._table: NgramTable = admission.ngram_table or NgramTable(prediction, prompt, sizes[-1], sizes[0])
        self._text: list[Token] = [*prediction, BORDER]
        self._own_start = len(self._text)
        self._places: defaultdict[Path, list[int]] = defaultdict(list)
        self._indexed = self._table.length
        self._bookmark = 0  # where the text was last seen copying from, so that it finds its place after an edit

    def read(self, tokens: Sequence[Token]) -> None:
        if new := tokens[len(self._text) - self._own_start :]:
            self._extend(new)
            length, _, place = max(self._matches(), default=(0, 0, 0))
            if length > self._sizes[0]:
                self._bookmark = place

    def continuations(self, path: Path) -> list[Candidate]:
        end = len(self._text)
        self._text += path
        odds: dict[Token, float] = {}
        kinds: dict[Token, int] = {}
        for length, _, place in sorted(self._matches(), reverse=True):
            token = self._text[place]
            predicted = place < self._own_start
            # Only a start: calibration learns what each kind of match is really worth.
            weight = 0.2 * length**1.3 * (_PREDICTION_ODDS if predicted else 1) * (0.5 if token in odds else 1)
            if token != BORDER:
                odds[token] = odds.get(token, 0.0) + weight
                kinds.setdefault(token, -length.bit_length() if predicted else length.bit_length())
        del self._text[end:]
        total = 1 + sum(odds.values())
        ranked = sorted(odds, key=odds.__getitem__, reverse=True)
        return [Candidate(token, odds[token] / total, kinds[token]) for token in ranked]

    def _extend(self, tokens: Sequence[Token]) -> None:
        text, first = self._text, self._indexed
        text += tokens
        self._indexed = min(len(text), first + _CATCH_UP)
        for size in self._sizes:
            for place in range(max(first, size), self._indexed):
                self._places[tuple(text[place - size : place])].append(place)

    def _likely_places(self) -> set[int]:
        """Of the longest known n-gram that ends the text: the latest, and the first from the bookmark on."""
        for size in self._sizes:
            ngram = tuple(self._text[-size:])
            latest: list[int] = []
            ahead: list[int] = []
            for places in self._table.places(ngram), self._places.get(ngram, ()):
                first = bisect_left(places, self._bookmark)
                latest += places[-_PLACES:]
                ahead += places[first : first + _PLACES]
            if latest:
                return {*latest[-_PLACES:], *ahead[:_PLACES]}
        return set()

    def _matches(self) -> list[tuple[int, int, int]]:
        """(length, nearness, place) of the best matches of the text's end. Near is just after the bookmark."""
        text = self._text
        matches = []
        for place in self._likely_places():
            length, limit = 1, min(place, _LONGEST_MATCH)
            while length < limit and text[place - length - 1] == text[-length - 1]:
                length += 1
            matches.append((length, -((place - self._bookmark) % len(text)), place))
        longest = max(matches, default=(0,))[0]
        # Beside a far longer match, a short one says nothing.
        return [match for match in matches if 2 * match[0] > longest]
