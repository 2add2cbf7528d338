"""A model's tokenizer and chat template."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from forerun.errors import InputError, ModelError

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
"""A folder has a tokenizer if it has any of these files."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# These would make `apply_chat_template` return something other than the text of the conversation that it was given.
_RESERVED_VARIABLES = frozenset(
    {"conversation", "messages", "tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask"}
)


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


class Tokenizer:
    """Turns text and conversations into tokens and back. Several threads may use one, since no call changes it."""

    def __init__(self, folder: str | os.PathLike[str], chat_template: str | None = None) -> None:
        template = None if chat_template is None else read_chat_template(chat_template)
        self.hf = _load(Path(folder))
        if template is not None:
            self.hf.chat_template = template
        self._backend = self.hf.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._added = {token: entry.content for token, entry in added.items()}
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        self.eos_token: int | None = self.hf.eos_token_id
        self._bos_token: int | None = self.hf.bos_token_id
        self._byte_level = self._spell(["a", "\u0120"]) == "a "
        self._byte_fallback = self._spell(["<0x41>"]) == "A"
        self._token_bytes: dict[int, bytes] = {}

    @property
    def has_chat_template(self) -> bool:
        return bool(self.hf.chat_template)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The tokens of `text`. One that begins with the start token does not get a second."""
        if not isinstance(text, str):
            raise InputError(f"A prompt must be text, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text has a lone surrogate ({text[error.start]!a}) at character {error.start:,}, "
                "which is not valid Unicode. Remove it."
            ) from None
        # The batch form lets other threads run meanwhile.
        tokens: list[int] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        if add_special_tokens and tokens[:2] == [self._bos_token] * 2:
            return tokens[1:] if tokens != self.encode(text, add_special_tokens=False) else tokens
        return tokens

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The text of `ids`. Ids that only pad the model's vocabulary have none."""
        try:
            return self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        except (OverflowError, TypeError) as error:
            raise InputError("Token ids must be whole numbers within the vocabulary.") from error

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        /,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        **kwargs: Any,
    ) -> str:
        """The prompt for a conversation. `chat_template` is a template's text, and `kwargs` are its variables."""
        if chat_template is None and not self.has_chat_template:
            raise InputError("This model has no chat template. Give it plain prompts, or supply one as chat_template.")
        if add_generation_prompt and continue_final_message:
            raise InputError("continue_final_message needs add_generation_prompt to be false.")
        if reserved := sorted(_RESERVED_VARIABLES & kwargs.keys()):
            raise InputError(f"chat_template_kwargs cannot set {', '.join(reserved)}.")
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise InputError('A conversation is a list of one or more messages: [{"role": "user", "content": "Hi"}].')
        conversation = [_plain_message(message, place) for place, message in enumerate(messages)]
        try:
            return self.hf.apply_chat_template(
                conversation,
                tools=tools or None,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **kwargs,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"The chat template cannot render these messages: {error}") from error

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, *args: Any, **kwargs: Any) -> list[int]:
        """The tokens of `render_chat`'s prompt. The start token is the template's to write."""
        return self.encode(self.render_chat(messages, *args, **kwargs), add_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        """What `token` adds in the middle of a text: perhaps part of a character, or a special token's name."""
        known = self._token_bytes.get(token)
        if known is None:
            known = self._token_bytes[token] = self._find_bytes(token)
        return known

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab(with_added_tokens=True)

    def copy_hf(self) -> Any:
        """A transformers tokenizer that the caller may change (padding, truncation) without changing this one."""
        return copy.deepcopy(self.hf)

    def _find_bytes(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        piece = self._backend.id_to_token(token)
        if piece is None:
            return b""
        if self._byte_level and all(letter in _BYTE_OF_LETTER for letter in piece):
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # After another piece, since SentencePiece drops the space that begins a text.
        return self._spell(["a", piece]).removeprefix("a").encode()

    def _spell(self, pieces: list[str]) -> str:
        decoder = self._backend.decoder
        return " ".join(pieces) if decoder is None else decoder.decode(pieces)


def _load(folder: Path) -> Any:
    if not any((folder / name).is_file() for name in VOCABULARIES):
        raise ModelError(f"{folder} has no tokenizer. Save the model's tokenizer.json beside its weights.")
    # It takes seconds to import, which errors that can be known sooner should not wait for.
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise ModelError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"The tokenizer in {folder} has no tokenizer.json form, which Forerun needs.")
    return tokenizer


def _plain_message(message: Any, place: int) -> dict[str, Any]:
    """A message whose content, if it came as a list of text parts, is one string, as templates expect."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'messages[{place}] must be a dictionary such as {{"role": "user", "content": "Hi"}}.')
    content = message.get("content")
    if content is None and (message.get("tool_calls") or message["role"] == "assistant"):
        content = ""
    elif isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"The content of messages[{place}] must be text, or a list of text parts.")
    return {**message, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
