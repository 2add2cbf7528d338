"""Whether Forerun 0.1 gave a model other tokens for a text, which matters to a job that it began."""

from pathlib import Path

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.text.tokenizer import Tokenizer, load_by_class

_PROBE = " Steps:\n\n1. I'M in  camelCase/2024!\n\n\n\t\t12345 cafe\u0301 \u65e5\u672c\u8a9e \U0001f680 x_y.\r\n  "
"""Has what the rules for normalizing and splitting a text disagree about."""


def tokenization_was_corrected(checkpoint: Checkpoint) -> bool:
    """It may take seconds."""
    ours = checkpoint.load_tokenizer()
    if checkpoint.gguf and not checkpoint.other_tokenizer:
        from forerun.checkpoints.gguf.tokenizer import mistakes_start_token, mistyped_controls, normalizes

        metadata = checkpoint.gguf.read_metadata()
        rules = mistakes_start_token, mistyped_controls, normalizes
        return any(rule(metadata) for rule in rules) or _template_omits_start(ours)
    return _differs_from_its_class(ours, checkpoint.other_tokenizer or checkpoint.folder)


def _template_omits_start(ours: Tokenizer) -> bool:
    if not (ours.has_chat_template and ours.conventions.chats_need_start):
        return False
    return not any(name in str(ours.chat_template) for name in ("bos_token", ours.conventions.spellings["bos_token"]))


def _differs_from_its_class(ours: Tokenizer, folder: Path) -> bool:
    """Version 0.1 let transformers' class for the model rebuild the tokenizer."""
    rebuilt = Tokenizer(lambda: load_by_class(folder))
    text = _PROBE + ours.conventions.spellings.get("eos_token", "") + _PROBE.lstrip()
    return ours.encode(text) != rebuilt.encode(text)
