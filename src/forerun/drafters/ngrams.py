"""The n-grams of a text that is known in advance, in sorted arrays.

NumPy builds them while other threads run, and they take a tenth of the memory of a dictionary.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

BORDER = -1
"""Stands between a request's prediction and its own text."""

_FACTOR = 0x9E3779B97F4A7C15
_MODULUS = 2**64


class NgramTable:
    """Where each n-gram of a prediction and a prompt ends. A place is the index of the token that came next.

    Nothing changes it, so a request's samples share one.
    """

    def __init__(self, prediction: Sequence[int], prompt: Sequence[int], shortest: int, longest: int) -> None:
        text = np.array([*prediction, BORDER, *prompt], dtype=np.int64).view(np.uint64)
        self.length = len(text)
        self._sorted: dict[int, tuple[memoryview, memoryview]] = {}
        self._factors = [pow(_FACTOR, power, _MODULUS) for power in range(longest)]
        hashes = np.zeros(len(text), dtype=np.uint64)
        for size in range(1, min(longest, len(text) - 1) + 1):
            hashes = hashes[:-1] * np.uint64(_FACTOR) + text[size - 1 : -1]
            if size >= shortest:
                order = hashes.argsort(kind="stable")
                self._sorted[size] = hashes[order].data, (order + size).astype(np.int32).data

    def longest(self, text: Sequence[int]) -> tuple[int, Sequence[int]]:
        """The size and the ascending places of the longest n-gram here that ends `text`, or 0 and none.

        Two n-grams with one hash would share their places, which costs only a wrong guess.
        """
        key, found = 0, None
        for size, (factor, token) in enumerate(zip(self._factors, reversed(text), strict=False), 1):
            key = (key + factor * token) % _MODULUS
            if size in self._sorted:
                hashes = self._sorted[size][0]
                first = bisect_left(hashes, key)
                if first == len(hashes) or hashes[first] != key:
                    break
                found = size, key, first
        if not found:
            return 0, ()
        size, key, first = found
        hashes, places = self._sorted[size]
        return size, places[first : bisect_right(hashes, key, first)]
