"""The names under which the prefix cache knows a text."""

import hashlib
import struct
from collections.abc import Iterator, Sequence

from forerun.config.scope import Scope
from forerun.paging.layout import PAGE_SLOTS

_PAGE = struct.Struct(f"<{PAGE_SLOTS}q")


class Digests:
    """Item i names full page i of a growing text, all pages before it, and the text's scope.

    The hash is cryptographic, so no request can be made to read the keys of another text.
    """

    def __init__(self, tokens: Sequence[int], scope: Scope, is_long: bool = False) -> None:
        """A text that `is_long`, under LongRoPE, shares no page with a short one."""
        self._seed = scope.digest + (b"long" if is_long else b"")
        self._tokens = tokens
        self._known: list[bytes] = []

    def __getitem__(self, index: int) -> bytes:
        known = self._known
        while len(known) <= index:
            page = _PAGE.pack(*self._tokens[len(known) * PAGE_SLOTS : (len(known) + 1) * PAGE_SLOTS])
            known.append(hashlib.blake2s((known[-1] if known else self._seed) + page).digest())
        return known[index]

    def span(self, first: int, end: int) -> Iterator[bytes]:
        """Those of pages `first` to `end`, each hashed only when it is reached."""
        return (self[index] for index in range(first, end))
