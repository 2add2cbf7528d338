"""Which small model drafts well for which family."""

from typing import NamedTuple

from forerun.runtime.spec import ModelSpec

_ADDED_TOKENS = 512  # that a fine-tune may have padded its vocabulary with


class _Sibling(NamedTuple):
    family: str
    vocab_size: int
    least_hidden_size: int
    """Narrower targets are too near the sibling's own size to gain from it."""
    model: str


_SIBLINGS = (
    _Sibling("llama", 49152, 960, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    _Sibling("llama", 128256, 3072, "meta-llama/Llama-3.2-1B-Instruct"),
    _Sibling("qwen2", 151936, 1536, "Qwen/Qwen2.5-0.5B-Instruct"),
    _Sibling("qwen3", 151936, 2048, "Qwen/Qwen3-0.6B"),
)


def sibling_of(spec: ModelSpec) -> str | None:
    """The hub id of the target's small sibling. It goes by shape, not by name, so that fine-tunes get it too."""
    for family, vocab_size, least_hidden_size, model in _SIBLINGS:
        same_tokens = 0 <= spec.vocab_size - vocab_size <= _ADDED_TOKENS
        if spec.family == family and same_tokens and spec.hidden_size >= least_hidden_size:
            return model
    return None
