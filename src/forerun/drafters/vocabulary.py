"""Joins the vocabularies of a target and a draft model through the text that their tokens stand for."""

import re
from collections import defaultdict
from collections.abc import Sequence

from forerun.speculation.tree import Path, Token
from forerun.text.tokenizer import Tokenizer

_LAST_WORD = re.compile(rb"\s+\S*\Z")
_LONGEST_WORD = 16  # bytes. The tokens of the last word take rows of the draft's tree, and Chinese has no spaces.


def share_tokens(target: Tokenizer, draft: Tokenizer) -> bool:
    """Whether ids mean the same to both. A fine-tune's few added or renamed tokens cost no more than a wrong guess."""
    if target.backend is draft.backend:
        return True
    ours, theirs = target.vocabulary(), draft.vocabulary()
    return len(ours.items() & theirs.items()) >= 0.98 * min(len(ours), len(theirs))


def ends_inside_character(text: bytes) -> bool:
    return text[-4:].decode(errors="replace").endswith("\ufffd")


class Vocabulary:
    """One model's tokens, for pieces from the middle of a text."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.size = size
        self.special_tokens = tokenizer.special_tokens
        self.token_bytes = tokenizer.token_bytes
        self._backend = tokenizer.backend
        # SentencePiece puts a space before a text, so a piece of one is encoded after a line break, which is cut off.
        self._anchor = "\n" if self.decode(tokenizer.encode("a", False)) != b"a" else ""
        self._anchor_tokens = len(tokenizer.encode(self._anchor, False))

    def decode(self, tokens: Sequence[Token]) -> bytes:
        return b"".join(map(self.token_bytes, tokens))

    def encode(self, text: bytes) -> Path:
        """Bytes that are no whole character are left out."""
        return self._own(self._backend.encode(self._anchored(text), add_special_tokens=False).ids)

    def encode_all(self, texts: Sequence[bytes]) -> list[Path]:
        """The same for many texts."""
        encodings = self._backend.encode_batch_fast([*map(self._anchored, texts)], add_special_tokens=False)
        return [self._own(encoding.ids) for encoding in encodings]

    def settle(self, text: bytes) -> tuple[list[Token], bytes]:
        """The tokens that no further letter can change, and the rest of the text: its last word, or a little more."""
        earliest = max(len(text) - _LONGEST_WORD, 0)
        start = word.start() if (word := _LAST_WORD.search(text, earliest)) else earliest
        while max(earliest - 3, 0) < start < len(text) and text[start] & 0xC0 == 0x80:  # inside a character
            start -= 1
        tokens = list(self.encode(text)) if start else []
        unsettled = len(text[start:].decode(errors="ignore").encode()) if start else 0
        while tokens and unsettled > 0:
            unsettled -= len(self.token_bytes(tokens.pop()))
        return tokens, text[max(start + min(unsettled, 0), 0) :]

    def _anchored(self, text: bytes) -> str:
        return self._anchor + text.decode(errors="ignore")

    def _own(self, tokens: list[Token]) -> Path:
        return tuple([token for token in tokens[self._anchor_tokens :] if token < self.size])


class VocabularyPair:
    """A target's vocabulary and a draft model's, with the places where they cut a text differently."""

    def __init__(self, target: Vocabulary, draft: Vocabulary) -> None:
        self.target, self.draft = target, draft
        straddling: defaultdict[bytes, list[Token]] = defaultdict(list)
        texts = [draft.token_bytes(token) for token in range(draft.size)]
        self.word_starts: dict[Token, Path] = {}
        """The target's tokens for each draft token that begins a word, and so is cut alike after any other word."""
        for token, pieces in enumerate(target.encode_all(texts)):
            if texts[token][:1] == b" " and texts[token][1:].isalpha():
                self.word_starts[token] = pieces
            for count in range(1, len(pieces)):
                straddling[target.decode(pieces[:count])].append(token)
        self.straddling = dict(straddling)
        """The draft tokens that begin with some bytes, and go on past a border that the target draws after them."""

    def spellings(self, text: bytes) -> list[Path]:
        """The draft tokens of a text that will go on. Two line breaks are one token only if more space follows."""
        whole = self.draft.encode(text)
        if text.endswith(b"\n\n") and (apart := self.draft.encode(text[:-1]) + self.draft.encode(b"\n")) != whole:
            return [whole, apart]
        return [whole]
