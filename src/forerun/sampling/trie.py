"""A vocabulary as llguidance indexes it."""

import json
from typing import Any

from llguidance import LLTokenizer

from forerun.text.tokenizer import Tokenizer

_UNSPELLABLE = "\0"  # JSON escapes it wherever it occurs
_UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD")


def build_trie(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    """It takes about a second, during which no other thread runs. ValueError if llguidance cannot read the tokenizer.

    llguidance tokenizes the text that a schema forces, and fails unless it gets ordinary tokens that spell exactly that
    text. So its copy of the tokenizer finds no control token in a text, and changes no character.
    """

    description = json.loads(tokenizer.backend.to_str())
    _hide_control_tokens(description)
    description |= {"normalizer": _without_unicode_forms(description["normalizer"]), "post_processor": None}
    size = max(vocab_size, tokenizer.backend.get_vocab_size())
    return LLTokenizer(json.dumps(description), n_vocab=size, eos_token=tokenizer.eos_token)


def _hide_control_tokens(description: dict[str, Any]) -> None:
    """Rename those that llguidance keeps out of JSON: the special tokens, and added ones in angle brackets."""
    hidden = {}
    for token in description["added_tokens"]:
        name = token["content"]
        if token["special"] or (name.startswith("<") and name.endswith(">")):
            hidden[name] = f"<{_UNSPELLABLE}{token['id']}>"
            token |= {"content": hidden[name], "special": True}
    model = description["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(name, name): token for name, token in model["vocab"].items()}
    else:
        model["vocab"] = [(hidden.get(name, name), score) for name, score in model["vocab"]]
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if hidden.keys().isdisjoint((*pair, "".join(pair)))]


def _without_unicode_forms(normalizer: dict[str, Any] | None) -> dict[str, Any] | None:
    if normalizer is None or normalizer["type"] in _UNICODE_FORMS:
        return None
    if normalizer["type"] == "Sequence":
        return normalizer | {"normalizers": list(filter(None, map(_without_unicode_forms, normalizer["normalizers"])))}
    return normalizer
