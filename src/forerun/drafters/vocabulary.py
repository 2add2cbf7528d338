"""Carries tokens to a draft model and its logits back, whether or not it shares the target's tokenizer."""

import math
import re
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from forerun.speculation.tree import Path, Token
from forerun.text.tokenizer import Tokenizer

_LAST_WORD = re.compile(rb"\s+\S*\Z")
_LONGEST_WORD = 48  # bytes; text without spaces has to settle some time


class Reader(Protocol):
    """Turns one sequence's tokens into the draft model's."""

    def settle(self, tokens: Sequence[Token]) -> Sequence[Token]:
        """Read on. Returns the draft tokens that no later text can change."""

    def rest(self, paths: Sequence[Path]) -> Sequence[Path]:
        """The draft tokens after the settled ones, for each path, if that path were written."""


class Vocabulary(Protocol):
    def reader(self) -> Reader: ...

    def to_target(self, logits: Tensor) -> Tensor:
        """The draft model's logits over the target's token ids, where its noise and its penalties apply."""


def share_tokens(target: Tokenizer, draft: Tokenizer) -> bool:
    """Whether ids mean the same to both. A fine-tune's few added or renamed tokens cost no more than a wrong guess."""
    if target.backend is draft.backend:
        return True
    ours, theirs = target.vocabulary(), draft.vocabulary()
    return len(ours.items() & theirs.items()) >= 0.98 * min(len(ours), len(theirs))


class SharedVocabulary:
    """One tokenizer, though the two models may be padded to different sizes."""

    def __init__(self, target_size: int, draft_size: int) -> None:
        self._target_size = target_size
        self._draft_size = draft_size

    def reader(self) -> Reader:
        return self

    def settle(self, tokens: Sequence[Token]) -> Sequence[Token]:
        return [token if token < self._draft_size else 0 for token in tokens]

    def rest(self, paths: Sequence[Path]) -> Sequence[Path]:
        return paths if self._target_size <= self._draft_size else [tuple(self.settle(path)) for path in paths]

    def to_target(self, logits: Tensor) -> Tensor:
        missing = self._target_size - self._draft_size
        return functional.pad(logits, (0, missing), value=-math.inf) if missing else logits


class TextVocabulary:
    """Two tokenizers, joined by the text. A draft token votes for the longest target token that it begins with."""

    def __init__(self, target: Tokenizer, target_size: int, draft: Tokenizer, draft_size: int) -> None:
        self.target = target
        self._target_size = target_size
        self._draft = draft
        self._draft_size = draft_size
        # SentencePiece puts a space before a text, so a piece of one is encoded after a line break, which is cut off.
        self._anchor = "\n" if b"".join(map(draft.token_bytes, draft.encode("a", False))) != b"a" else ""
        self._anchor_tokens = len(draft.encode(self._anchor, False))
        by_text = {target.token_bytes(token): token for token in range(target_size)}
        texts = map(draft.token_bytes, range(draft_size))
        votes = [
            next((by_text[text[:end]] for end in range(len(text), 0, -1) if text[:end] in by_text), target_size)
            for text in texts
        ]
        self._votes = torch.tensor(votes)

    def reader(self) -> Reader:
        return _TextReader(self)

    def encode(self, text: bytes) -> list[Token]:
        tokens = self._draft.encode(self._anchor + text.decode(errors="ignore"), False)[self._anchor_tokens :]
        return [token for token in tokens if token < self._draft_size]

    def to_target(self, logits: Tensor) -> Tensor:
        self._votes = self._votes.to(logits.device)
        result = logits.new_full((len(logits), self._target_size + 1), -math.inf)  # the last takes votes for nothing
        result.scatter_reduce_(1, self._votes.expand_as(logits), logits, "amax")
        return result[:, :-1].contiguous()


class _TextReader:
    """The last word stays unsettled, since the next letters may change how it is cut into tokens."""

    def __init__(self, vocabulary: TextVocabulary) -> None:
        self._vocabulary = vocabulary
        self._word = b""

    def settle(self, tokens: Sequence[Token]) -> Sequence[Token]:
        text = self._after(tokens)
        word = _LAST_WORD.search(text, max(len(text) - _LONGEST_WORD, 0))
        cut = word.start() if word else max(len(text) - _LONGEST_WORD, 0)
        while 0 < cut < len(text) and text[cut] & 0xC0 == 0x80:  # inside a character
            cut -= 1
        self._word = text[cut:]
        return self._vocabulary.encode(text[:cut]) if cut else []

    def rest(self, paths: Sequence[Path]) -> Sequence[Path]:
        return [tuple(self._vocabulary.encode(self._after(path))) for path in paths]

    def _after(self, tokens: Sequence[Token]) -> bytes:
        return self._word + b"".join(map(self._vocabulary.target.token_bytes, tokens))
