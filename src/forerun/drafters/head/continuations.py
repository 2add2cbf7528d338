"""N-gram continuations: the tokens that a text would write next if it repeated itself.

They are all that a head knows of distant context, since it has no attention.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Texts = NDArray[np.int64]
"""[rows, length]: the end of one text in each row. A shorter text has `PADDING` before its first token."""

PADDING = -1
WINDOW = 4096
"""How many tokens a drafter searches, so that no call's cost grows with the text."""
CONTINUATIONS = 4
"""How many are found for each text."""
KINDS = 8
"""How a token can stand in a text: 0 is absent, 1 is present, and the rest are continuations of ever longer matches."""

_KIND_BY_LENGTH = np.array([1, 2, 3, 4, 5, 5, 6, 6, 6, 6, 7])


class Continuations(NamedTuple):
    """[rows, CONTINUATIONS] each, best first, and padded with token 0 of kind 0."""

    tokens: NDArray[np.int64]
    kinds: NDArray[np.int64]


def without_padding(texts: Texts) -> Texts:
    """The same set of tokens in each row, with the row's last token in place of padding."""
    return np.where(texts == PADDING, texts[:, -1:], texts)


def find_continuations(texts: Texts) -> Continuations:
    """The distinct tokens that followed the longest earlier matches of each text's end, the latest of equals first."""
    found = np.zeros((2, len(texts), CONTINUATIONS), np.int64)
    rows, ends = np.divmod(np.flatnonzero(texts[:, :-1] == texts[:, -1:]), texts.shape[1] - 1 or 1)
    if len(rows):
        # A match ends at `ends`, and is as long as the tokens before it equal those before the text's last.
        back = np.arange(min(len(_KIND_BY_LENGTH), texts.shape[1]) - 1)
        places = ends[:, None] - back
        equal = (texts[rows[:, None], places] == texts[:, -1 - back][rows]) & (places >= 0)
        lengths = np.logical_and.accumulate(equal, axis=1).sum(1)
        tokens = texts[rows, ends + 1]

        order = np.lexsort((-ends, -lengths, rows))
        best = order[np.sort(np.unique((rows << 32 | tokens)[order], return_index=True)[1])]  # one match for a token
        ranks = np.arange(len(best)) - np.searchsorted(rows[best], rows[best])
        best, ranks = best[ranks < CONTINUATIONS], ranks[ranks < CONTINUATIONS]
        found[:, rows[best], ranks] = tokens[best], _KIND_BY_LENGTH[lengths[best]]
    return Continuations(*found)
