"""Which tokens a text would write next if it repeated itself. This is all that a head knows of distant context."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

WINDOW = 4096
"""How far back it looks, so that no call's cost grows with the text."""
ECHOES = 4
KINDS = 8
"""0 is a token that is not in the text, and 1 is one that is. The others are echoes of ever longer matches."""

_KIND_BY_LENGTH = (1, 2, 3, 4, 5, 5, 6, 6, 6, 6, 7)


class Echoes(NamedTuple):
    """The tokens that followed the longest earlier matches of a text's end, best first, padded with kind 0."""

    tokens: Sequence[int]
    kinds: Sequence[int]


def find_echoes(text: NDArray[np.int64]) -> Echoes:
    """`text` is at most a window long. Of equal matches the latest comes first."""
    places = np.flatnonzero(text[:-1] == text[-1]) + 1
    by_length: list[NDArray[np.intp]] = []
    while len(places) and len(by_length) + 1 < len(_KIND_BY_LENGTH):
        by_length.append(places)
        back = len(by_length) + 1
        places = places[places >= back]
        places = places[text[places - back] == text[-back]]
    found: dict[int, int] = {}
    for length, places in reversed(list(enumerate(by_length, 1))):
        for token in text[places[::-1]].tolist():
            found.setdefault(token, _KIND_BY_LENGTH[length])
            if len(found) == ECHOES:
                return Echoes(list(found), list(found.values()))
    padding = [0] * (ECHOES - len(found))
    return Echoes([*found, *padding], [*found.values(), *padding])
