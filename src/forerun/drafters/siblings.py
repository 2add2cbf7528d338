"""Which small model drafts well for which family."""

from typing import NamedTuple

from forerun.runtime.spec import ModelSpec

_ADDED_TOKENS = 512  # that a fine-tune may have padded its vocabulary with


class _Sibling(NamedTuple):
    families: tuple[str, ...]
    vocab_size: int
    least_weights: float
    """That the target reads for one token: at least two and a half times what the sibling reads."""
    model: str


_SIBLINGS = (
    _Sibling(("gemma3",), 262144, 0.8e9, "google/gemma-3-270m-it"),
    _Sibling(("gemma4",), 262144, 8e9, "google/gemma-4-E2B-it"),
    _Sibling(("granite", "granitemoe"), 49152, 1.5e9, "ibm-granite/granite-3.1-1b-a400m-instruct"),
    _Sibling(("lfm2",), 65536, 1e9, "LiquidAI/LFM2-350M"),
    _Sibling(("llama",), 49152, 0.34e9, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    _Sibling(("llama",), 128256, 3.1e9, "meta-llama/Llama-3.2-1B-Instruct"),
    _Sibling(("olmo2", "olmo3"), 100278, 4e9, "allenai/OLMo-2-0425-1B-Instruct"),
    _Sibling(("qwen2",), 151936, 1.3e9, "Qwen/Qwen2.5-0.5B-Instruct"),
    _Sibling(("qwen3", "qwen3_moe"), 151936, 1.5e9, "Qwen/Qwen3-0.6B"),
    _Sibling(("qwen3_5", "qwen3_5_moe"), 248320, 2.3e9, "Qwen/Qwen3.5-0.8B"),
)


def sibling_of(spec: ModelSpec) -> str | None:
    """The hub id of the target's small sibling. It goes by shape, not by name, so that fine-tunes get it too.

    Of a target's experts, only those that one token chooses count.
    """
    weights = spec.pass_flops // 2 + spec.output.size
    for families, vocab_size, least_weights, model in _SIBLINGS:
        if spec.family in families and 0 <= spec.vocab_size - vocab_size <= _ADDED_TOKENS and weights >= least_weights:
            return model
    return None
