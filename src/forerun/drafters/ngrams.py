"""The n-grams of a text that is known in advance, in sorted arrays.

NumPy builds them while other threads run, and they take a tenth of the memory of a dictionary.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

BORDER = -1
"""Stands between a request's prediction and its own text."""

_FACTOR = 0x9E3779B1
_MODULUS = 2**32  # so that a factor times a token still fits a machine's integer


class NgramTable:
    """Where each n-gram of a prediction and a prompt ends. A place is the index of the token that came next.

    Nothing changes it, so a request's samples share one.
    """

    def __init__(self, prediction: Sequence[int], prompt: Sequence[int], shortest: int, longest: int) -> None:
        text = np.array([*prediction, BORDER, *prompt], dtype=np.int32).view(np.uint32)
        self.length = len(text)
        self._sorted: dict[int, tuple[memoryview, memoryview]] = {}
        self._factors = [pow(_FACTOR, power, _MODULUS) for power in range(longest)]
        hashes = np.zeros(len(text), dtype=np.uint32)
        for size in range(1, min(longest, len(text) - 1) + 1):
            hashes = hashes[:-1] * np.uint32(_FACTOR) + text[size - 1 : -1]
            if size >= shortest:
                order = hashes.argsort(kind="stable")
                self._sorted[size] = hashes[order].data, (order + size).astype(np.int32).data

    def longest(self, text: list[int]) -> tuple[int, Sequence[int]]:
        """The size and the ascending places of the longest n-gram here that ends `text`, or 0 and none.

        Two n-grams with one hash would share their places, which costs only a wrong guess.
        """
        key, longest, first = 0, 0, 0
        for size in range(1, min(len(self._factors), len(text)) + 1):
            key = (key + self._factors[size - 1] * text[-size]) % _MODULUS
            if size in self._sorted:
                hashes = self._sorted[size][0]
                place = bisect_left(hashes, key)
                if place == len(hashes) or hashes[place] != key:
                    break
                longest, first = size, place
        if not longest:
            return 0, ()
        hashes, places = self._sorted[longest]
        return longest, places[first : bisect_right(hashes, hashes[first], first)]
