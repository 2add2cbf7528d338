"""A model's tokenizer and chat template."""

import copy
import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Encoding
from tokenizers import Tokenizer as Backend

from forerun.errors import InputError, ModelError
from forerun.text.rendering import create_renderer

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
"""A folder has a tokenizer if it has any of these files."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's spelling of bytes: printable ones stand for themselves, and the rest count up from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()


def read_chat_template(template: str) -> str:
    """The text of a template that is given as such or as the name of its file."""
    if not os.path.isfile(template):
        if "{{" not in template and "{%" not in template:
            raise InputError(f"chat_template is neither a file nor a Jinja template: {template[:200]!r}.")
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"The chat template {template} cannot be read as UTF-8 text: {error}") from error


class Conventions(NamedTuple):
    """What transformers knows of a tokenizer, and the tokenizers library does not."""

    eos_token: int | None
    bos_token: int | None
    unk_token: int | None
    spellings: dict[str, str]
    """Of the tokens with a role, under the names that a template has for them."""
    chat_template: str | dict[str, str] | None
    chats_need_start: bool
    """A GGUF file's rule: a chat begins with the start token, whether or not the template writes it."""

    @classmethod
    def of(cls, hf: Any) -> "Conventions":
        ids = hf.eos_token_id, hf.bos_token_id, hf.unk_token_id
        return cls(*ids, hf.special_tokens_map, hf.chat_template, hf.init_kwargs.get("chats_need_start", False))


class Tokenizer:
    """Turns text into tokens and back. Several threads may use one, since no call changes it."""

    def __init__(
        self,
        origin: str | os.PathLike[str] | Callable[[], Any],
        chat_template: str | None = None,
        known: tuple[Backend, Conventions] | None = None,
    ) -> None:
        """`origin` is a model's folder, or builds a transformers tokenizer. If that is `known`, only `hf` reads it."""
        self._origin = origin
        template = None if chat_template is None else read_chat_template(chat_template)
        self.backend: Backend
        self.backend, self.conventions = known or (self._original.backend_tokenizer, Conventions.of(self._original))
        self.chat_template = self.conventions.chat_template if template is None else template
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.added_tokens = {token: entry.content for token, entry in added.items()}
        self.added_token_ids = {spelling: token for token, spelling in self.added_tokens.items()}
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        self.eos_token = self.conventions.eos_token
        self._byte_level = self._spell(["a", "\u0120"]) == "a "
        self._byte_fallback = self._spell(["<0x41>"]) == "A"
        self._token_bytes: dict[int, bytes] = {}

    @property
    def hf(self) -> Any:
        """The transformers tokenizer. The first use may take seconds."""
        self._original.chat_template = self.chat_template
        return self._original

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_template)

    def encode(
        self, text: str, add_special_tokens: bool = True, revise: Callable[[Encoding], list[int]] | None = None
    ) -> list[int]:
        """The tokens of `text`, or what `revise` makes of them. The start token is not added if it is there."""
        if not isinstance(text, str):
            raise InputError(f"A prompt must be text, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text has a lone surrogate ({text[error.start]!a}) at character {error.start:,}, "
                "which is not valid Unicode. Remove it."
            ) from None
        # The batch forms let other threads run meanwhile. The fast one gives no offsets.
        encode = self.backend.encode_batch_fast if revise is None else self.backend.encode_batch
        [encoding] = encode([text], add_special_tokens=add_special_tokens)
        tokens: list[int] = encoding.ids if revise is None else revise(encoding)
        if add_special_tokens and tokens[:2] == [self.conventions.bos_token] * 2 and encoding.special_tokens_mask[0]:
            return tokens[1:]
        return tokens

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The text of `ids`. Ids that only pad the model's vocabulary have none."""
        try:
            return self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        except (OverflowError, TypeError) as error:
            raise InputError("Token ids must be whole numbers within the vocabulary.") from error

    def render_chat(self, messages: list[dict[str, Any]], /, chat_template: str | None = None, **options: Any) -> str:
        """Run the chat template, or the one given. Users' messages go through `forerun.chat`, which checks them."""
        if chat_template is None and not self.has_chat_template:
            raise InputError("This model has no chat template. Give it plain prompts, or supply one as chat_template.")
        try:
            text: str = self._render(messages, chat_template=chat_template, tokenize=False, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"The chat template cannot render these messages: {error}") from error
        start = self.conventions.spellings["bos_token"] if self.conventions.chats_need_start else ""
        return text if text.lstrip().startswith(start) else start + text

    def token_bytes(self, token: int) -> bytes:
        """What `token` adds in the middle of a text: perhaps part of a character, or a special token's name."""
        known = self._token_bytes.get(token)
        if known is None:
            known = self._token_bytes[token] = self._find_bytes(token)
        return known

    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab(with_added_tokens=True)

    def copy_hf(self) -> Any:
        """A transformers tokenizer that the caller may change (padding, truncation) without changing this one."""
        return copy.deepcopy(self.hf)

    @cached_property
    def _original(self) -> Any:
        return self._origin() if callable(self._origin) else _load(Path(self._origin))

    @cached_property
    def _render(self) -> Callable[..., Any]:
        return create_renderer(self.chat_template, self.conventions.spellings)

    def _find_bytes(self, token: int) -> bytes:
        if self._byte_level and token in self.added_tokens:
            return self.added_tokens[token].encode()  # It is spelled as text, not in the alphabet of bytes.
        piece = self.backend.id_to_token(token)
        if piece is None:
            return b""
        if self._byte_level and all(letter in _BYTE_OF_LETTER for letter in piece):
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # After another piece, since SentencePiece drops the space that begins a text.
        return self._spell(["a", piece]).removeprefix("a").encode()

    def _spell(self, pieces: list[str]) -> str:
        decoder = self.backend.decoder
        return " ".join(pieces) if decoder is None else decoder.decode(pieces)


def load_by_class(folder: Path) -> Any:
    """The tokenizer that transformers' class for the model builds from the vocabulary, with that class's own rules."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _load_as_saved(folder: Path) -> Any:
    """The tokenizer of tokenizer.json. A class such as GPT2Tokenizer would put its own rules in place of the file's."""
    # It takes seconds to import, which errors that can be known sooner should not wait for.
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
    if not {"bos_token", "eos_token"} <= tokenizer.init_kwargs.keys():  # GPT-2's files leave them to the class
        for role, token in load_by_class(folder).special_tokens_map.items():
            if role not in tokenizer.special_tokens_map and tokenizer.backend_tokenizer.token_to_id(token) is not None:
                setattr(tokenizer, role, token)
    return tokenizer


def _load(folder: Path) -> Any:
    if not any((folder / name).is_file() for name in VOCABULARIES):
        raise ModelError(f"{folder} has no tokenizer. Save the model's tokenizer.json beside its weights.")
    try:
        tokenizer = _load_as_saved(folder) if (folder / "tokenizer.json").is_file() else load_by_class(folder)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise ModelError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"The tokenizer in {folder} has no tokenizer.json form, which Forerun needs.")
    return tokenizer
