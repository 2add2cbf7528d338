"""The rules in a model's `generation_config.json` on which tokens it may write."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from forerun.config.model_fields import Fields

logger = logging.getLogger("forerun.checkpoints")

_NOT_APPLIED = ("begin_suppress_tokens", "sequence_bias", "no_repeat_ngram_size")
"""transformers applies them by the place in a text, or by the tokens before."""


def suppressed_tokens(model: str, generation_config: Mapping[str, Any], end_tokens: Collection[int]) -> list[int]:
    """Those that the model's makers say it must never write. One warning names the rules that are not applied."""
    fields = Fields(dict(generation_config), f"the generation config of {model}")
    words = fields.get("bad_words_ids", [])
    if not isinstance(words, list) or not all(map(_is_word, words)):
        raise fields.invalid("bad_words_ids", "a list of lists of token ids")
    ignored = [name for name in _NOT_APPLIED if fields.get(name)]
    ignored += ["the bad_words_ids of several tokens"] * any(len(word) > 1 for word in words)
    if ignored:
        logger.warning("Forerun does not apply %s, which %s has.", ", ".join(ignored), fields.origin)
    banned = {word[0] for word in words if len(word) == 1}.difference(end_tokens)  # as in transformers
    return sorted(banned.union(fields.integers("suppress_tokens", [])))


def _is_word(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)
