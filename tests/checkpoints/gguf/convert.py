"""Writes `converted/`: a tiny random model of each family from llama.cpp's converter, and transformers' logits.

Usage: python -m tests.checkpoints.gguf.convert LLAMA_CPP_SOURCE [CASE ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).with_name("converted")
VOCAB_SIZE = 40
TOKENS = torch.randint(3, VOCAB_SIZE, (30,), generator=torch.Generator().manual_seed(0)).tolist()
SCORED = 3
"""How many of the last tokens' logits are stored."""

_FULL, _SLIDING = "full_attention", "sliding_attention"
_SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 24, "intermediate_size": 16, "num_attention_heads": 4}
_SIZES |= {"rms_norm_eps": 1e-3, "tie_word_embeddings": True}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_ORIGINAL = {"original_max_position_embeddings": 16}
_YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 300.0, **_ORIGINAL}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 50.0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0], "rope_theta": 1e4}
_QWEN3_5 = {"head_dim": 16, "linear_key_head_dim": 4, "linear_value_head_dim": 3}
_GEMMA4 = {
    "hidden_size": 16,  # its root is the same in every type
    "head_dim": 6,
    "global_head_dim": 8,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 200.0},
        _FULL: {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
    },
}
_SIGMOID_EXPERTS = {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "n_group": 1}
_GRANITE4 = {
    "hidden_size": 32,
    "mamba_expand": 2,
    "mamba_d_conv": 4,
    "mamba_n_groups": 1,
    "shared_intermediate_size": 10,
}
_NEMOTRON = {"head_dim": 8, "mamba_num_heads": 8, "mamba_head_dim": 8, "conv_kernel": 4, "layer_norm_epsilon": 1e-3}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 10, "n_shared_experts": 1, "norm_topk_prob": True}
_NEMOTRON |= {"tie_word_embeddings": False}
# Beside smaller sizes, these leave out what a file cannot say, and put in what published configs have.
CHANGES = {
    "llama": {"tie_word_embeddings": False, "rope_parameters": _LLAMA3 | _ORIGINAL},
    "mistral": {"sliding_window": None, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {"rope_parameters": _YARN},
    "qwen3": {"head_dim": 8},
    "gpt2": {"n_embd": 16, "n_inner": 64, "n_head": 4, "n_positions": 32, "n_ctx": 32, "layer_norm_epsilon": 1e-3},
    "smollm3": {"rope_theta": 2e3},
    "olmo2": {},
    "olmo3": {"rope_scaling": _YARN | {"attention_factor": 1.2}, "rope_theta": 300.0},
    "granite": {},
    "granitemoe": {"num_local_experts": 3, "intermediate_size": 8},
    "phi3": {"hidden_size": 32, "partial_rotary_factor": 0.5, "rope_scaling": _LONGROPE, **_ORIGINAL},
    "gemma3": {
        "hidden_size": 16,
        "head_dim": 6,
        "query_pre_attn_scalar": 6,
        "num_hidden_layers": 6,
        "sliding_window_pattern": 6,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e3,
    },
    "gemma4": {**_GEMMA4, "vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 4},
    "gemma4-experts": {**_GEMMA4, "num_experts": 3, "moe_intermediate_size": 8, "num_kv_shared_layers": 0},
    "mixtral": {"num_local_experts": 3, "intermediate_size": 8, "rope_theta": 1e3},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": []},
    "gpt_oss": {"head_dim": 6, "num_local_experts": 3, "intermediate_size": 8, "rope_theta": 1e3},
    "qwen3_5": _QWEN3_5 | {"mtp_num_hidden_layers": 1},
    "qwen3_5_moe": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 10},
    "qwen4_exp": _QWEN3_5
    | _EXPERTS
    | {"shared_expert_intermediate_size": 10, "hc_count": 2, "hc_lowrank": 3, "indexer_head_dim": 4}
    | {"ple_embed_dim": 12, "ngram_size": 3, "ple_conv_kernel_size": 4, "ngram_vocab_size_base": 11}
    | {"make_ngram_vocab_size_divisible_by": 4, "eos_token_id": TOKENS[-4], "mtp_num_hidden_layers": 1},
    "lfm2": {"layer_types": ["conv", _FULL], "conv_bias": False, "conv_L_cache": 3, "norm_eps": 1e-3}
    | {"block_ff_dim": 30, "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "rope_theta": 1e3},
    "lfm2_moe": _EXPERTS | {"routed_scaling_factor": 1.0, "norm_eps": 1e-3},
    "lfm3": {"head_dim": 8, "norm_eps": 1e-3},
    "qwen3_next": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 10},
    "qwen3_vl": {},
    "qwen3_vl_moe": _EXPERTS,
    "mistral-small": {"sliding_window": None},
    "ministral3": {"head_dim": 8},
    "glm4_moe": _SIGMOID_EXPERTS | {"head_dim": 8, "num_nextn_predict_layers": 0},
    "granitemoehybrid": _GRANITE4 | {"num_local_experts": 3, "intermediate_size": 8},
    "granitemoehybrid-dense": _GRANITE4 | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_groups": 2},
    "nemotron_h": _NEMOTRON | _SIGMOID_EXPERTS | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 12},
    "nemotron_h-dense": _NEMOTRON | {"hybrid_override_pattern": "M-*-"},
}
FUSED = {"glm4_moe", "qwen2", "qwen3_5_moe"}
"""These are converted with the options that join matrices."""


def main(source, names):
    sys.path[:0] = [str(source / "gguf-py"), str(source)]
    import conversion
    import gguf

    from tests.families.cases import ABSENT, CONFIGS, build, config_of, save

    logits = load_file(FOLDER / "logits.safetensors") if names else {}
    for name in names or CHANGES:
        with tempfile.TemporaryDirectory() as folder:
            sizes = {"vocab_size": VOCAB_SIZE} if name == "gpt2" else _SIZES
            changes = CHANGES[name] | dict.fromkeys(_SIGMOID_EXPERTS if name == "nemotron_h-dense" else (), ABSENT)
            case = build(
                Path(folder), config_of(name if name in CONFIGS else name.partition("-")[0], **sizes | changes)
            )
            oracle = case.oracle
            floats = {key: tensor for key, tensor in oracle.state_dict().items() if tensor.is_floating_point()}
            oracle.load_state_dict({key: tensor.half() for key, tensor in floats.items()}, strict=False)
            config = json.loads((case.folder / "config.json").read_text())
            save(oracle, case.folder)
            architecture = "Mistral3ForConditionalGeneration" if name == "mistral-small" else type(oracle).__name__
            (case.folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
            logits[name] = case.logits(tuple(TOKENS))[-SCORED:].contiguous()
            converter = conversion.get_model_class(architecture)
            converter = getattr(converter, "Ministral3Model", converter)  # which Mistral 3's hands its work to
            converter.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
            converter.no_mtp = name in ("qwen3_5_moe", "qwen3_next")
            if name in ("qwen3_5", "qwen4_exp"):
                _add_drafting_layer(case.folder / "model.safetensors")
            options = {"fuse_qkv": name in FUSED, "fuse_gate_up_exps": name in FUSED - {"glm4_moe"}}
            if name == "nemotron_h-dense":  # with transformers' defaults, the converter would think it has experts
                options["hparams"] = config | {"architectures": [architecture]}
            converter(
                case.folder, gguf.LlamaFileType.MOSTLY_F16, FOLDER / f"{name}.gguf", model_name=name, **options
            ).write()
    save_file(logits, FOLDER / "logits.safetensors")


def _add_drafting_layer(path):
    """Published models have one for multi-token prediction, which the converter puts after the others."""
    tensors, last = load_file(path), "model.layers.1."
    layer = {name.replace(last, "mtp.layers.0."): tensors[name].clone() for name in tensors if name.startswith(last)}
    norms = {f"mtp.{name}.weight": torch.ones(24) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    mixer = {name.replace("model.", "mtp."): tensors[name].clone() for name in tensors if "_mixer." in name}
    own = {"mtp.fc.weight": torch.ones(24, 48)}
    if mixer:  # Qwen4's. Its projections differ, so that a test can tell which half of the file's is which.
        own = {"mtp.fc_embedding.weight": torch.eye(24), "mtp.fc_hidden.weight": torch.eye(24).flip(0)}
        norms = {"mtp.pre_fc_norm_embedding.weight": torch.ones(24), "mtp.pre_fc_norm_hidden.weight": torch.ones(48)}
    save_file(tensors | layer | norms | mixer | own, path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
