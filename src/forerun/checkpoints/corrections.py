"""Whether Forerun 0.1 gave a model other tokens for a text, which matters to a job that it began."""

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.text.tokenizer import Tokenizer, load_by_class

_PROBE = " Steps:\n\n1. I'M in  camelCase/2024!\n\n\n\t\t12345 cafe\u0301 \u65e5\u672c\u8a9e \U0001f680 x_y.\r\n  "
"""Has what the rules for normalizing and splitting a text disagree about."""


def tokenization_was_corrected(checkpoint: Checkpoint) -> bool:
    """Version 0.1 let transformers' class for the model rebuild its tokenizer. Doing so again takes seconds."""
    if checkpoint.gguf and not checkpoint.other_tokenizer:
        return False
    folder = checkpoint.other_tokenizer or checkpoint.folder
    ours, rebuilt = checkpoint.load_tokenizer(), Tokenizer(lambda: load_by_class(folder))
    text = _PROBE + ours.conventions.spellings.get("eos_token", "") + _PROBE.lstrip()
    return ours.encode(text) != rebuilt.encode(text)
