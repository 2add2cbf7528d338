"""A draft that grows in a draft model's own tokens, and is read in the target's."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from forerun.drafters.vocabulary import VocabularyPair, ends_inside_character
from forerun.speculation.tree import Path, Token

Spelling = tuple[Token, ...]
"""Draft tokens, from the start of the text's last word on. A `Path` is always in the target's tokens."""

_WORTH_A_ROW = 0.2  # of a path's probability. A spelling with less would seldom change the best guesses after it.
_WORTH_REVISING = 0.15  # of a guess's probability, which has gone over to another guess
_UNLISTED = 1e-6  # the probability of a token that the draft model did not list. It only has to count for nothing.


class _Branch(NamedTuple):
    text: bytes
    """From the start of the last word."""
    probability: float
    path: Path
    """How the target would cut what follows the text that is written."""


class Lattice:
    """The continuations of one text that a draft model has weighed in one step.

    Each continuation is cut into the target's tokens, and lends its probability to that path. So a target token that
    takes several draft tokens gathers weight as the draft grows: when a line break follows ".", the probability moves
    from the guess "." to the guess ".\\n". The nodes whose guesses changed in that way are `revised`.
    """

    def __init__(self, pair: VocabularyPair, word: bytes, last_token: Token) -> None:
        """The text ends with `word`, which the draft model has not settled on tokens for."""
        self._pair, self.word = pair, word
        self._last = pair.target.token_bytes(last_token)
        self._branches: dict[Spelling, _Branch] = {}
        self._leaves: defaultdict[Path, dict[Spelling, float]] = defaultdict(dict)
        """The branches that end with each path and have not been extended, with their probabilities."""
        self._extended: set[Spelling] = set()
        self._stem = 0
        """How many draft tokens of the word all branches share."""
        self._weights: defaultdict[Path, defaultdict[Token, float]] = defaultdict(lambda: defaultdict(float))
        self.revised: set[Path] = set()

    def __contains__(self, path: object) -> bool:
        """Whether the guesses after a path are known, with no further row of the draft model."""
        return isinstance(path, tuple) and bool(self._weights.get(path)) and not self._open_leaves(path)

    def guesses(self, path: Path) -> dict[Token, float]:
        """The target tokens that may follow a path, with probabilities that have a common factor."""
        self.revised.discard(path)
        return {token: weight for token, weight in self._weights.get(path, {}).items() if weight > 0}

    def rows_for(self, paths: Iterable[Path]) -> dict[Spelling, list[Token]]:
        """What the draft model must predict after, so that the guesses after these paths are known.

        Parents come first. Each has the tokens whose probabilities are needed even if they are not among the best.
        """
        rows: defaultdict[Spelling, list[Token]] = defaultdict(list)
        for path in paths:
            if self._weights.get(path) or self._leaves.get(path):
                rows |= {leaf: [] for leaf in self._open_leaves(path) if leaf not in rows}
            else:  # the root, or another drafter's guess
                self._spell_out(self.word + self._pair.target.decode(path), rows)
        return {spelling: rows[spelling] for spelling in sorted(rows, key=len) if spelling not in self._extended}

    def extend(self, spelling: Spelling, predicted: dict[Token, float]) -> None:
        """Take in the probabilities of the draft tokens that may follow a spelling."""
        parent = self._branches.get(spelling) or self._adopt(spelling)
        self._extended.add(spelling)
        self._leaves[parent.path].pop(spelling, None)
        draft, word = self._pair.draft, self.word
        ends_word = (parent.path or parent.text == word) and not parent.text[-1:].isspace()
        word_starts = self._pair.word_starts if ends_word else {}  # these spare most calls of the target's tokenizer
        for token, probability in predicted.items():
            text, child = parent.text + draft.token_bytes(token), (*spelling, token)
            if token in draft.special_tokens or ends_inside_character(text) or child in self._branches:
                continue
            if word.startswith(text):  # on its way to the end of the word
                self._branches[child] = _Branch(text, parent.probability * probability, ())
            elif text.startswith(word):
                path = parent.path + word_starts[token] if token in word_starts else self._cut(text)
                self._add_leaf(child, _Branch(text, parent.probability * probability, path), parent.path)

    def _open_leaves(self, path: Path) -> list[Spelling]:
        leaves = self._leaves.get(path, {})
        least = _WORTH_A_ROW * (sum(leaves.values()) + sum(self._weights.get(path, {}).values()))
        return [spelling for spelling, probability in leaves.items() if probability >= least]

    def _spell_out(self, text: bytes, rows: defaultdict[Spelling, list[Token]]) -> None:
        """Add the rows that lead to the end of a text.

        The text may end inside what would be one draft token, such as a line break and its indentation. So the tokens
        that reach past its end are weighed too (token healing).
        """
        if ends_inside_character(text):
            return
        spellings = self._pair.spellings(text)
        healing = {
            spelling[:length]: tokens
            for spelling in spellings
            for length in range(len(spelling))
            if (tokens := self._pair.straddling.get(self._pair.draft.decode(spelling[length:])))
        }
        if not self._branches:
            stem = _common_start(*spellings, *healing)
            self._stem, self._branches[stem] = len(stem), _Branch(self._pair.draft.decode(stem), 1.0, ())
        for spelling in spellings:
            for length in range(min(self._stem, len(spelling)), len(spelling) + 1):
                rows[spelling[:length]] += [*spelling[length : length + 1], *healing.get(spelling[:length], ())]

    def _adopt(self, spelling: Spelling) -> _Branch:
        """A branch that the draft model did not propose."""
        parent, text = self._branches.get(spelling[:-1]), self._pair.draft.decode(spelling)
        probability = _UNLISTED * (parent.probability if parent else _UNLISTED)
        branch = self._branches[spelling] = _Branch(text, probability, self._cut(text))
        return branch

    @cached_property
    def _last_path(self) -> Path:
        return self._pair.target.encode(self._last)

    def _cut(self, text: bytes) -> Path:
        """Empty if the target would have joined the continuation to its last token, and so has decided against it."""
        known = len(self._last_path)
        path = self._pair.target.encode(self._last + text[len(self.word) :])
        return path[known:] if path[:known] == self._last_path else ()

    def _add_leaf(self, spelling: Spelling, branch: _Branch, source: Path) -> None:
        """Its probability has lain with its parent's path, the `source`, and now moves to its own."""
        _, probability, destination = self._branches[spelling] = branch
        if destination:
            self._leaves[destination][spelling] = probability
        shared = len(source) if destination[: len(source)] == source else len(_common_start(source, destination))
        for depth in range(shared, len(source)):
            weights = self._weights[source[:depth]]
            if probability > _WORTH_REVISING * weights[source[depth]]:
                self.revised.add(source[:shared])
            weights[source[depth]] -= probability
        for depth in range(shared, len(destination)):
            self._weights[destination[:depth]][destination[depth]] += probability


def _common_start(*sequences: tuple[Token, ...]) -> tuple[Token, ...]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))
    return tuple(column[0] for column in columns)
