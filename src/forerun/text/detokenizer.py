"""Text from tokens as they are written."""

import codecs
from collections.abc import Sequence

from forerun.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4


class Detokenizer:
    """Continues a prompt's text, one token at a time and at a constant cost.

    A character comes out with the token that completes it. One that is never completed does not come out at all.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), skip_special_tokens: bool = True) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start = all(token in self._skipped for token in prompt)
        # A prompt that is given as tokens may end inside a character.
        for token in prompt[1 - _LONGEST_CHARACTER :]:
            self._utf8.decode(tokenizer.token_bytes(token))

    def add(self, token: int) -> str:
        """The characters that `token` completes."""
        if token in self._skipped:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token))
        if self._at_start:
            self._at_start = False
            # SentencePiece marks a text's first word with a space that is no part of the text.
            alone = self._tokenizer.decode([token], skip_special_tokens=False)
            if alone.lstrip(" ") == text.lstrip(" "):
                return alone
        return text
