"""The sizes here are those of published models, as far as the choice depends on them."""

import pytest

from forerun.config import EngineConfig
from forerun.config.model_fields import Fields
from forerun.drafters.siblings import general_drafter_for, sibling_of
from forerun.families import read_family
from forerun.ops.cuda.platform import CudaPlatform
from forerun.ops.platform import HostPlatform
from forerun.runtime.spec import ModelSpec

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SMOLLM, LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct", "meta-llama/Llama-3.2-1B-Instruct"
GRANITE, OLMO = "ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct"
TARGETS = {
    "SmolLM2-135M": ("llama", (49152, 576, 1536, 30, 9), 3, {}, None),
    "SmolLM2-360M": ("llama", (49152, 960, 2560, 32, 15), 5, {}, SMOLLM),
    "SmolLM2-1.7B with added tokens": ("llama", (49160, 2048, 8192, 24, 32), 32, {}, SMOLLM),
    "Llama-2-7B": ("llama", (32000, 4096, 11008, 32, 32), 32, {}, None),
    "Llama-3.2-1B": ("llama", (128256, 2048, 8192, 16, 32), 8, {}, None),
    "Llama-3.2-3B": ("llama", (128256, 3072, 8192, 28, 24), 8, {}, LLAMA),
    "SmolLM3-3B": ("smollm3", (128256, 2048, 11008, 36, 16), 4, {}, None),
    "Qwen2.5-1.5B": ("qwen2", (151936, 1536, 8960, 28, 12), 2, {}, "Qwen/Qwen2.5-0.5B-Instruct"),
    "Qwen3-0.6B": ("qwen3", (151936, 1024, 3072, 28, 16), 8, {}, None),
    "Qwen3-1.7B": ("qwen3", (151936, 2048, 6144, 28, 16), 8, {}, "Qwen/Qwen3-0.6B"),
    "Qwen3-30B-A3B": ("qwen3_moe", (151936, 2048, 6144, 48, 32), 4, {"head_dim": 128}, "Qwen/Qwen3-0.6B"),
    "Qwen3.5-2B": ("qwen3_5_text", (248320, 2048, 6144, 24, 8), 2, {"linear_num_value_heads": 16}, None),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", (248320, 2048, None, 40, 16), 2, {}, "Qwen/Qwen3.5-0.8B"),
    "OLMo-2-1B": ("olmo2", (100352, 2048, 8192, 16, 16), 16, {}, None),
    "OLMo-3-7B": ("olmo3", (100278, 4096, 11008, 32, 32), 32, {}, OLMO),
    "granite-2b": ("granite", (49155, 2048, 8192, 40, 32), 8, {}, GRANITE),
    "granite-3b-a800m": (
        "granitemoe",
        (49155, 1536, 512, 32, 24),
        8,
        {"num_experts": 40, "num_experts_per_tok": 8},
        None,
    ),
    "gemma-3-1b": ("gemma3_text", (262144, 1152, 6912, 26, 4), 1, {}, "google/gemma-3-270m-it"),
    "LFM2-1.2B": (
        "lfm2",
        (65536, 2048, 12288, 16, 32),
        8,
        {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
        "LiquidAI/LFM2-350M",
    ),
}


def spec_of(name):
    model_type, sizes, kv_heads, rest, _ = TARGETS[name]
    config = {"model_type": model_type, "num_key_value_heads": kv_heads, **dict(zip(SIZES, sizes, strict=True)), **rest}
    return ModelSpec(read_family("target", Fields(config, "its config")))


@pytest.mark.parametrize("name", TARGETS)
def test_siblings_are_matched_by_shape_and_active_size(name):
    assert sibling_of(spec_of(name)) == TARGETS[name][-1]


@pytest.mark.parametrize(
    ("name", "quantization", "on_cpu", "on_gpu"),
    [
        ("SmolLM3-3B", None, True, True),
        ("Llama-2-7B", "int4", True, True),
        ("OLMo-2-1B", "int4", True, False),
        ("Qwen3-0.6B", None, True, False),
        ("Qwen3-0.6B", "int4", False, False),
        ("granite-3b-a800m", None, True, False),  # of 6.6 GB, a token reads 1.8
        ("SmolLM2-135M", None, False, False),
    ],
)
def test_the_general_drafter_goes_to_targets_whose_pass_reads_enough(name, quantization, on_cpu, on_gpu):
    config = EngineConfig(model=name, quantization=quantization, dtype="bfloat16")
    given = [general_drafter_for(spec_of(name), config, platform) for platform in (HostPlatform, CudaPlatform)]
    assert given == [SMOLLM if on_cpu else None, SMOLLM if on_gpu else None]
