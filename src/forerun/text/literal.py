"""Encodes a text in which only some spellings of control tokens stand for those tokens."""

import secrets
from collections.abc import Collection
from functools import cached_property, partial

import tokenizers

from forerun.text.tokenizer import Tokenizer


class LiteralEncoder:
    def __init__(self, tokenizer: Tokenizer, controls: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._spellings = {token: tokenizer.added_tokens[token].strip() for token in controls}
        self._border = secrets.token_hex(16)
        """An added token that no text spells. What follows it is encoded as after a control token, not as a start."""

    def encode(self, text: str, masked: str, add_special_tokens: bool) -> list[int]:
        """`masked` is as long as `text`. A control token is one only where `masked` spells it too.

        Between two such tokens, a stretch that spells no others keeps the tokenizer's own tokens.
        """
        return self._tokenizer.encode(text, add_special_tokens, partial(self._revised, text, masked))

    def _revised(self, text: str, masked: str, encoding: tokenizers.Encoding) -> list[int]:
        ids, tokens = encoding.ids, []
        first = start = 0  # of the current stretch, in tokens and in characters
        spelled = False
        for place in [place for place, token in enumerate(ids) if token in self._spellings]:
            span = encoding.token_to_chars(place)
            if span is None:  # The tokenizer has put it before or after the text.
                span = (start, start) if place == first else (len(text), len(text))
            elif self._spellings[ids[place]] not in masked[span[0] : span[1]]:
                spelled = True
                continue
            tokens += self._literal(text, start, span[0]) if spelled else ids[first:place]
            tokens.append(ids[place])
            first, start, spelled = place + 1, span[1], False
        return tokens + (self._literal(text, start, len(text)) if spelled else ids[first:])

    def _literal(self, text: str, start: int, end: int) -> list[int]:
        plain, original_ids = self._plain
        stretch = self._border + text[start:end] if start else text[:end]
        [encoding] = plain.encode_batch([stretch], add_special_tokens=False)
        tokens = []
        for place, token in enumerate(encoding.ids):
            token = original_ids.get(token, token)
            if token in self._spellings and not self._is_unknown(token, stretch, encoding.token_to_chars(place)):
                # A vocabulary may also reach the token as an ordinary piece.
                tokens += [piece.id for letter in self._spellings[token] for piece in plain.model.tokenize(letter)]
            else:
                tokens.append(token)
        return tokens[1:] if start else tokens

    def _is_unknown(self, token: int, text: str, span: tuple[int, int] | None) -> bool:
        """Whether `token` stands for characters that the vocabulary lacks."""
        spelled = span is not None and self._spellings[token] in text[span[0] : span[1]]
        return token == self._tokenizer.conventions.unk_token and not spelled

    @cached_property
    def _plain(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that shares the model's vocabulary but has no control tokens, and the real ids of its others."""

        backend = self._tokenizer.backend
        plain = tokenizers.Tokenizer(backend.model)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        kept = {
            token: each for token, each in backend.get_added_tokens_decoder().items() if token not in self._spellings
        }
        plain.add_tokens([*kept.values(), tokenizers.AddedToken(self._border, normalized=False)])
        ids = {each.content: token for token, each in kept.items()} | {self._border: -1}
        return plain, {token: ids[each.content] for token, each in plain.get_added_tokens_decoder().items()}
