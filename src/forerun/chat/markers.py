"""Markers of turns that are plain text, such as OLMo 2's `<|user|>`, and so have no token that could be withheld."""

import re
from collections.abc import Iterator

from forerun.text.tokenizer import Tokenizer

_MARKER = re.compile(r"<\|\w+\|>|\[/?[A-Z_]+\]")


class PlainMarkers:
    """Those in `sample`, a prompt that the template wrote.

    Where a conversation's own text spells one, it gets a token for each character. The text stays as it is, and the
    tokens on which the model learnt that a turn begins remain the template's alone.
    """

    def __init__(self, tokenizer: Tokenizer, sample: str) -> None:
        self._tokenizer = tokenizer
        self.spellings = set(_MARKER.findall(sample)) - tokenizer.added_token_ids.keys()
        self._pattern = "|".join(map(re.escape, self.spellings)) or "(?!)"

    def spelled_out(self, tokens: list[int], text: str, masked: str) -> list[int]:
        """`tokens` are those of `text`. `masked` is as long, and spells only the template's markers."""
        if text == masked:
            return tokens
        is_own = [masked.startswith(found[0], found.start()) for found in re.finditer(self._pattern, text)]
        return tokens if all(is_own) else list(self._revised(tokens, is_own))

    def _revised(self, tokens: list[int], is_own: list[bool]) -> Iterator[int]:
        pieces, backend = list(map(self._tokenizer.token_bytes, tokens)), self._tokenizer.backend
        markers = zip(re.finditer(self._pattern.encode(), b"".join(pieces)), is_own, strict=False)
        imitated = {place for found, own in markers if not own for place in range(*found.span())}
        start = 0
        for token, piece in zip(tokens, pieces, strict=True):
            if token in self._tokenizer.added_tokens or imitated.isdisjoint(range(start, start + len(piece))):
                yield token
            else:
                letters = backend.id_to_token(token) or ""
                yield from (each.id for letter in letters for each in backend.model.tokenize(letter))
            start += len(piece)
