"""The fields of configs: those that change the arithmetic, and those that are refused."""

import pytest

from forerun.config.model_fields import Fields
from forerun.errors import ModelError
from forerun.families import FAMILIES, read_family
from forerun.runtime.spec import ModelSpec
from tests.families.cases import ABSENT, CONFIGS, FULL, SLIDING, build, config_of
from tests.oracle import TEXT, assert_close, load, our_logits

ORIGINAL = {"original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
LONGROPE = {"type": "longrope", "short_factor": [1, 1.1, 1.2], "long_factor": [2, 5, 9]}
PHI_LONG = {"rope_scaling": LONGROPE, "original_max_position_embeddings": 32}
VARIANTS = {
    "llama-2": ("llama", {"num_key_value_heads": None, "dtype": "float16"}),
    "llama-3": ("llama", {"rope_scaling": LLAMA3, "rope_theta": 5e5, "tie_word_embeddings": True, "dtype": "bfloat16"}),
    "rope-parameters": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    "linear-rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "dynamic-rope": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "yarn-tuned": ("llama", {"rope_scaling": YARN | {"beta_fast": 8, "truncate": False, "attention_factor": 1.3}}),
    "yarn-mscale": ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "head-dim": ("llama", {"head_dim": 48, "num_key_value_heads": 1}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "mistral-layer-types": ("mistral", {"layer_types": [FULL, SLIDING], "head_dim": 16}),
    "qwen2-window-off": ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    "qwen2-late-window": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "qwen3-layer-types": ("qwen3", {**WINDOW, "layer_types": [SLIDING, FULL]}),
    "qwen3-bias-tied": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 96, "scale_attn_by_inverse_layer_idx": True}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False}),
    "smollm3-interval": ("smollm3", {"no_rope_layers": ABSENT, "no_rope_layer_interval": 2, **WINDOW}),
    "olmo2-bias": ("olmo2", {"attention_bias": True, "num_key_value_heads": ABSENT}),
    "olmo3-defaults": ("olmo3", {"layer_types": ABSENT, "rope_theta": ABSENT, "num_hidden_layers": 4}),
    "granite-defaults": ("granite", {"attention_multiplier": ABSENT, "residual_multiplier": ABSENT}),
    "phi3-longrope": ("phi3", {**PHI_LONG, "sliding_window": 262_144}),
    "phi3-su": ("phi3", PHI_LONG | {"rope_scaling": LONGROPE | {"type": "su", "attention_factor": 1.4}}),
    "gemma3-bfloat16": ("gemma3", {"dtype": "bfloat16", "final_logit_softcapping": 5.0}),
    "gemma3-defaults": ("gemma3", dict.fromkeys(CONFIGS["gemma3"].keys() - {"model_type"}, ABSENT)),
    "gemma4-bfloat16": ("gemma4", {"dtype": "bfloat16", "attention_bias": True, "use_double_wide_mlp": False}),
    "gemma4-last-layer": ("gemma4-experts", {"layer_types": ABSENT, "attention_k_eq_v": False}),
    "mixtral-window": ("mixtral", {"sliding_window": 9, "num_experts_per_tok": 5}),
    "qwen3_moe-step": (
        "qwen3_moe",
        {"mlp_only_layers": [], "decoder_sparse_step": 2, "norm_topk_prob": True, **WINDOW},
    ),
    "gpt_oss-defaults": ("gpt_oss", {"rope_scaling": ABSENT, "head_dim": ABSENT, "attention_bias": False}),
    "qwen3_5-yarn": ("qwen3_5", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "attention_bias": True}),
    "qwen4-yarn": ("qwen4", {"rope_parameters": YARN | {"partial_rotary_factor": 0.25}, "attention_bias": True}),
    "qwen4-defaults": ("qwen4", {"rope_parameters": ABSENT, "indexer_head_dim": ABSENT, "indexer_n_heads": ABSENT}),
    "qwen4_moe-no-ngrams": ("qwen4_moe", {"ple_layer_ids": ABSENT, "tie_word_embeddings": True}),
    "lfm2-types": ("lfm2", {"layer_types": [FULL, "conv"], "block_auto_adjust_ff_dim": False, "conv_L_cache": 5}),
    "lfm2-multiplier": ("lfm2", {"block_ffn_dim_multiplier": 1.3, "conv_bias": False, "tie_embedding": False}),
    "lfm2_moe-plain": ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "num_dense_layers": 0}),
    "lfm3-defaults": ("lfm3", {"layer_types": ABSENT, "num_hidden_layers": 5, "attention_bias": True}),
    "lfm3-plain": ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
    "ministral": ("mistral", {"model_type": "ministral", "layer_types": [SLIDING, FULL], "head_dim": 16}),
    "ministral3-defaults": ("ministral3", {"rope_parameters": ABSENT, "sliding_window": 9}),
    "qwen3_next-dense": ("qwen3_next", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "glm4_moe-plain": ("glm4_moe", {"use_qk_norm": False, "attention_bias": False, "norm_topk_prob": False}),
    "granitemoehybrid-dense": (
        "granitemoehybrid",
        {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope", "mamba_n_groups": 2}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False},
    ),
    "nemotron_h-latent": ("nemotron_h", {"moe_latent_size": 20, "mlp_bias": True, "use_bias": True, "n_groups": 1}),
}


def spec_of(config):
    return ModelSpec(read_family("the model", Fields(config, "its config")))


def test_every_family_has_a_case():
    assert {name.partition("-")[0] for name in CONFIGS} == FAMILIES.keys()


@pytest.mark.parametrize(("name", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_a_variant_matches_transformers(tmp_path, name, changes):
    case = build(tmp_path, config_of(name, **changes))
    assert_close(our_logits(load(tmp_path)), case.logits(tuple(TEXT)))


@pytest.mark.parametrize("name", ["qwen2", "olmo3"])
def test_yarn_lengthens_the_context(name):
    assert spec_of(config_of(name, max_position_embeddings=128, rope_scaling=YARN)).context == 512


def test_a_window_as_long_as_the_context_is_no_window():
    assert [spec_of(config_of("phi3", sliding_window=window)).window for window in (511, 512)] == [511, None]


def test_layers_that_share_a_cache_take_no_pages():
    own, shared = (spec_of(config_of("gemma4", num_kv_shared_layers=count)).page_bytes("float32") for count in (0, 2))
    assert own == 2 * shared


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"model_type": "mamba"}, "architecture 'mamba'.*llama, ministral3"),
        ("llama", {"model_type": None}, "model_type.*missing"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act to "gelu"'),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "short_factor.*6 positive numbers"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor.*missing"),
        ("llama", {"rope_scaling": YARN, "rope_theta": 1}, "rope_theta.*other than 1.*it is 1"),
        ("llama", {"rope_parameters": YARN | {"rope_theta": 1.0}}, "rope_theta in rope_parameters.*it is 1.0"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling.*an object"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ("llama", {"hidden_size": None}, "hidden_size.*missing"),
        ("llama", {"num_hidden_layers": "2"}, "num_hidden_layers.*whole number"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads.*at least 1"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads.*divisor"),
        ("llama", {"head_dim": 15}, "head_dim.*even"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps.*positive"),
        ("llama", {"tie_word_embeddings": "no"}, "tie_word_embeddings.*true or false"),
        ("mistral", {"sliding_window": -1}, "sliding_window"),
        ("qwen3", {**WINDOW, "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 5}, "n_head.*divisor"),
        ("gpt2", {"n_layer": 10**9}, "n_layer.*at most 1,024"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers.*1,000,000,000.*at most 1,024"),
        ("llama", {"head_dim": 2**40}, "head_dim.*at most 4,096"),
        ("llama", {"vocab_size": 10**30}, "vocab_size.*at most 16,777,216"),
        ("llama", {"rope_theta": 10**400}, "rope_theta.*positive"),
        ("llama", {"rope_scaling": {"type": "axial"}}, 'type to "axial"'),
        ("llama", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config.*head_dim to 8"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers.*each of 2 layers"),
        ("olmo2", {"clip_qkv": 8}, "clip_qkv to 8"),
        ("granite", {"logits_scaling": 0}, "logits_scaling.*positive"),
        ("granitemoe", {"shared_intermediate_size": 64}, "shared_intermediate_size"),
        ("granitemoe", {"num_experts_per_tok": 6}, r"num_experts_per_tok.*at most num_local_experts \(5\)"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts.*at most 4,096"),
        ("phi3", {"partial_rotary_factor": 0.3}, "partial_rotary_factor.*whole pairs"),
        ("phi3", {"partial_rotary_factor": 2}, "partial_rotary_factor.*share of head_dim"),
        ("phi3", {"rope_scaling": LONGROPE | {"long_factor": [1, 2]}}, "long_factor.*3 positive numbers"),
        ("qwen3_5", {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}, "head_dim": 12}, "LongRoPE"),
        ("phi3", {"rope_scaling": LONGROPE | {"long_mscale": 1.2}}, "long_mscale"),
        ("phi3", {"lm_head_bias": True}, "lm_head_bias"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3", {"model_type": "gemma3", "text_config": {"model_type": "llama"}}, 'text_config.*"llama"'),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"num_kv_shared_layers": 10**9}, "num_kv_shared_layers"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input.*at least 333"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size to 8"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config.*same heads"),
        ("gemma4", {"per_layer_config": {"last": {}}}, "last in per_layer_config"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("qwen3_moe", {"mlp_only_layers": "0"}, "mlp_only_layers.*list"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"layer_types": [SLIDING, FULL]}, "layer_types.*linear_attention"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "linear_num_key_heads.*divisor"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen4", {"hc_count": 1}, "hc_count.*at least 2"),
        ("qwen4", {"indexer_kv_heads": 2}, "indexer_kv_heads to 2"),
        ("qwen4", {"indexer_budget": 7}, r"indexer_budget.*multiple of indexer_compress_ratio \(3\)"),
        ("qwen4", {"indexer_head_dim": 4}, "indexer_head_dim.*the 6 elements"),
        ("qwen4", {"output_gate_type": "tanh"}, "output_gate_type"),
        ("qwen4_exp", {"indexer_budget": None}, "indexer_budget.*missing"),
        ("qwen4_exp", {"ple_layer_ids": [2]}, "ple_layer_ids.*linear_attention"),
        ("qwen4_exp", {"ple_embed_dim": 32}, r"ple_embed_dim.*heads \(6\)"),
        ("qwen4_exp", {"eos_token_id": []}, "eos_token_id.*ends an n-gram"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache.*at least 2"),
        ("lfm2", {"block_ffn_dim_multiplier": 1e300}, "block_ffn_dim_multiplier"),
        ("mistral", {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "architecture 'mistral4'"),
        ("ministral3", {"rope_parameters": YARN}, "llama_4_scaling_beta.*missing"),
        ("qwen3_vl_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("glm4_moe", {"n_group": 4}, "n_group to 4"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granitemoehybrid", {"mamba_n_groups": 3}, "mamba_n_groups.*divisor"),
        ("granitemoehybrid", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("nemotron_h", {"mamba_dt_limit": [0.001, 0.1]}, "mamba_dt_limit"),
        ("nemotron_h", {"hybrid_override_pattern": "M-X"}, "hybrid_override_pattern.*M-X"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_itself(name, change, message):
    with pytest.raises(ModelError, match=message):
        spec_of(config_of(name) | change)
