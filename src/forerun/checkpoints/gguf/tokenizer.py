"""Builds the tokenizer that a GGUF file's metadata describes, to give the tokens that llama.cpp gives.

transformers' own builder passes over most of the names of splitting rules, SmolLM2's and Granite's among them.
"""

import logging
import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from forerun.checkpoints.gguf.splitting import SPLITTINGS
from forerun.config.model_fields import Fields
from forerun.errors import ModelError

logger = logging.getLogger(__name__)

_KEY = "tokenizer.ggml."
_SPACE = "\u2581"
_CONTROLS = (TokenType.CONTROL, TokenType.UNKNOWN)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<eos>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>"),
    *("<|return|>", "<|call|>", "<|tool_response>"),
}
"""A file names one token that ends a text, where a model may have several. llama.cpp too knows them by spelling."""
_MARKER = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>|<start_of_turn>")
_LLAMA3_END = 128_009
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")


def mended(metadata: dict[str, Any]) -> dict[str, Any]:
    """The first files of Llama 3 do not say how to split a text, and Ollama's of Gemma 4 name the wrong model."""
    model, pre, tokens = (metadata.get(_KEY + key) for key in ("model", "pre", "tokens"))
    if (model, pre) == ("llama", "gemma4"):
        return metadata | {f"{_KEY}model": "gemma4"}
    is_llama3 = isinstance(tokens, list) and tokens[_LLAMA3_END : _LLAMA3_END + 1] == ["<|eot_id|>"]
    return metadata | {f"{_KEY}pre": "llama-bpe"} if is_llama3 and pre in (None, "", "default") else metadata


def read_end_tokens(metadata: Fields) -> frozenset[int]:
    tokens, _ = _vocabulary(metadata)
    ends = {token: index for index, token in enumerate(tokens) if token in _ENDS}
    if "<|return|>" in ends:  # gpt-oss goes on to another channel after it
        ends.pop("<|end|>", None)
    named = (_token_id(metadata, role, tokens) for role in ("eos", "eot", "eom"))
    listed = (token for token in _list(metadata, "eos_token_ids", int) if 0 <= token < len(tokens))  # Ollama's key
    return frozenset(token for token in (*named, *listed, *ends.values()) if token is not None)


def mistyped_controls(metadata: Fields) -> list[int]:
    """Tokens that end a turn or that the template writes as markers, but that a converter took for ordinary pieces."""
    tokens, types = _vocabulary(metadata)
    controls = _ENDS.union(_MARKER.findall(str(_chat_templates(metadata))))
    return [index for index, token in enumerate(tokens) if token in controls and types[index] == TokenType.NORMAL]


def mistakes_start_token(metadata: Fields) -> bool:
    """The first files of Gemma 4 say that it takes no start token. It needs one, and llama.cpp overrules them too."""
    is_gemma4 = "gemma4" in (metadata.get(f"{_KEY}model"), metadata.get(f"{_KEY}pre"))
    return is_gemma4 and not metadata.flag(f"{_KEY}add_bos_token", True)


def normalizes(metadata: Fields) -> bool:
    """Whether the original composes Unicode's accents first, as Qwen's does. llama.cpp passes over that for BPE."""
    return metadata.get(f"{_KEY}model") == "gpt2" and metadata.flag(f"{_KEY}normalizer.nfc")


def warn_of_differences(metadata: Fields) -> None:
    """Apart from `build_tokenizer`, which a start from the cache does not call."""
    if metadata.get(f"{_KEY}model") == "gpt2" and metadata.get(f"{_KEY}pre") is None:
        logger.warning("Answers may suffer, since %s does not say how to split a text into words.", metadata.origin)
    if metadata.flag(f"{_KEY}add_eos_token"):
        logger.warning("Forerun puts no end token after a prompt, though %s asks for one.", metadata.origin)


def build_tokenizer(metadata: Fields) -> Any:
    """A transformers tokenizer, with the file's chat templates."""
    kind = metadata.get(f"{_KEY}model", "none")
    Fields({f"{_KEY}model": kind}, metadata.origin).allow_only(f"{_KEY}model", ["gpt2", "llama", "gemma4"])
    tokens, types = _vocabulary(metadata)
    if not tokens:
        raise metadata.invalid(f"{_KEY}tokens", "the vocabulary")
    mistyped = set(mistyped_controls(metadata))
    types = [TokenType.CONTROL if token in mistyped else each for token, each in enumerate(types)]
    ids = {role: _token_id(metadata, key, tokens) for role, key in _ROLES.items()}
    if kind == "llama":  # older files rely on SentencePiece's usual ids
        ids |= {role: token for token, role in enumerate(("unk_token", "bos_token", "eos_token")) if ids[role] is None}
    named = {role: tokens[token] for role, token in ids.items() if token is not None and token < len(tokens)}
    # Tokens that only pad the vocabulary have no text.
    size = max((token for token, each in enumerate(types) if each != TokenType.UNUSED), default=0) + 1
    vocabulary = {token: index for index, token in enumerate(tokens[:size])}
    named = {role: token for role, token in named.items() if token in vocabulary}

    if kind == "gpt2":
        backend, adds_start = _byte_level(metadata, vocabulary)
    else:
        backend, adds_start = _sentencepiece(metadata, vocabulary, named.get("unk_token")), True
    strips = kind == "llama" and metadata.get("general.architecture") == "phi3"
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=each in _CONTROLS, rstrip=strips and token not in _KEEP_SPACES)
            for token, each in zip(tokens, types, strict=True)
            if each in _CONTROLS or each == TokenType.USER_DEFINED
        ]
    )
    adds_start = metadata.flag(f"{_KEY}add_bos_token", adds_start) or mistakes_start_token(metadata)
    if adds_start := adds_start and "bos_token" in named:
        start = {"id": "start", "ids": [ids["bos_token"]], "tokens": [named["bos_token"]]}
        backend.post_processor = processors.TemplateProcessing("start $A", "start $A start $B", [start])

    from transformers import PreTrainedTokenizerFast  # seconds, which the errors above should not wait for

    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_chat_templates(metadata), chats_need_start=adds_start, **named
    )


def _byte_level(metadata: Fields, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Also whether it begins a text with the start token, if the file does not say."""
    metadata.allow_only(f"{_KEY}pre", SPLITTINGS)
    rule = SPLITTINGS[metadata.get(f"{_KEY}pre", "default")]
    backend = Tokenizer(models.BPE(vocabulary, _listed_merges(metadata, vocabulary), ignore_merges=rule.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    if normalizes(metadata):
        backend.normalizer = normalizers.NFC()
    return backend, rule.adds_start


def _sentencepiece(metadata: Fields, vocabulary: dict[str, int], unknown: str | None) -> Tokenizer:
    listed = metadata.get(f"{_KEY}model") == "gemma4"
    merges = _listed_merges(metadata, vocabulary) if listed else _scored_merges(metadata, vocabulary)
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefixed = metadata.flag(f"{_KEY}add_space_prefix", not listed)
    encoding = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), *encoding] if prefixed else encoding)
    backend.decoder = decoders.Sequence([*decoding, decoders.Strip(" ", 1)] if prefixed else decoding)
    return backend


def _listed_merges(metadata: Fields, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.rpartition(" ")[::2] for merge in _list(metadata, "merges", str))
    return [(left, right) for left, right in pairs if {left, right, left + right} <= vocabulary.keys()]


def _scored_merges(metadata: Fields, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins any two pieces that make a token, the one with the best score first."""
    scores = _list(metadata, "scores", float)
    if len(scores) != len(metadata.get(f"{_KEY}tokens")):
        raise _miscounted(metadata, "scores")
    ranked = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    cuts = ((token[:cut], token[cut:]) for token in ranked for cut in range(len(token) - 1, 0, -1))
    return [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]


def _vocabulary(metadata: Fields) -> tuple[list[str], list[int]]:
    tokens = _list(metadata, "tokens", str)
    types = _list(metadata, "token_type", int) or [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise _miscounted(metadata, "token_type")
    return tokens, types


def _list(metadata: Fields, key: str, kind: type) -> list[Any]:
    values = metadata.get(_KEY + key, [])
    if not isinstance(values, list) or (values and type(values[0]) is not kind):
        raise ModelError(f"{_KEY}{key} in {metadata.origin} is not a list of {kind.__name__}. Convert the model again.")
    return values


def _miscounted(metadata: Fields, key: str) -> ModelError:
    return ModelError(f"{_KEY}{key} in {metadata.origin} has no entry for each token. Convert the model again.")


def _token_id(metadata: Fields, role: str, tokens: list[str]) -> int | None:
    """Some files write an id outside the vocabulary for none."""
    token = metadata.get(f"{_KEY}{role}_token_id")
    return token if type(token) is int and 0 <= token < len(tokens) else None


def _chat_templates(metadata: Fields) -> str | dict[str, str] | None:
    keys = (re.fullmatch(r"tokenizer\.chat_template(?:\.(.+))?", key) for key in metadata.values)
    templates = {key[1] or "default": str(metadata.get(key[0])) for key in keys if key}
    return templates if templates.keys() - {"default"} else templates.get("default")
