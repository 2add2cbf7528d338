"""Published drafters as llama.cpp's converter writes them, and the configs that such files stand for.

An EAGLE-3 or a DFlash gets the layout of `speculators`, which, as a file does, numbers the target's layers by their
inputs and leaves the target's embeddings unscaled.
"""

from collections.abc import Mapping
from typing import Any

from forerun.checkpoints.gguf.header import GgufTensor
from forerun.config.model_fields import Fields
from forerun.families.gemma4 import Gemma4
from forerun.families.gguf import Gguf, LayerTypes, Rows

TOKEN_MAP = "d2t"
"""The tensor with the target's token for each of a drafter's logits."""

_SHARED = Gguf(
    (),
    fields={"draft_vocab_size": Rows(TOKEN_MAP), "layer_types": LayerTypes()},
    tensors={
        "embed_tokens.weight": "token_embd.weight",
        "lm_head.weight": "output.weight",
        "norm.weight": "output_norm.weight",
    },
)
_QUERY_NORM = {"self_attn.q_norm.weight": "attn_q_norm.weight"}

DRAFTERS = {
    "eagle3": _SHARED.variant(
        "eagle3",
        assumed={"rope.freq_base": 10_000},
        tensors={"hidden_norm.weight": "attn_norm_2.weight", "input_norm.weight": "enc.output_norm.weight"},
        paired_heads=True,
    ),
    "dflash": _SHARED.variant(
        "dflash",
        only={
            "attention.causal": [True, False],
            "attention.value_scale": [1],
            "attention.scale": [None],
            "attention.rope_pattern": [None],
            "hidden_activation": ["silu"],
        },
        tensors={
            **_QUERY_NORM,
            "self_attn.k_norm.weight": "attn_k_norm.weight",
            "hidden_norm.weight": "enc.output_norm.weight",
            "markov_head.markov_w1.weight": "markov_w1.weight",
            "markov_head.markov_w2.weight": "markov_w2.weight",
            "attention_conv.base_kernel": "attn_conv_base",
            "attention_conv.kernel_projection.weight": "attn_conv_proj.weight",
            "mlp_conv.base_kernel": "ffn_conv_base",
            "mlp_conv.kernel_projection.weight": "ffn_conv_proj.weight",
            "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
            "candidate_selector.predecessor_codebook.weight": "selector_predecessor.weight",
            "candidate_selector.successor_codebook.weight": "selector_successor.weight",
        },
        spare=(r"^conf_proj\.",),
    ),
    "gemma4_assistant": Gemma4.gguf.variant(
        "gemma4-assistant",
        tensors={
            **_QUERY_NORM,
            "post_attention_layernorm.weight": "post_attention_norm.weight",
            "pre_feedforward_layernorm.weight": "ffn_norm.weight",
            "post_feedforward_layernorm.weight": "post_ffw_norm.weight",
            "pre_projection.weight": "nextn.pre_projection.weight",
            "post_projection.weight": "nextn.post_projection.weight",
        },
    ),
}
"""By the `model_type` that their configs get."""

_FIELDS = {
    "aux_hidden_state_layer_ids": "target_layers",
    "eagle_aux_hidden_state_layer_ids": "target_layers",
    "final_logit_softcapping": "final_logit_softcapping",
    "input_embedding_scale": "embedding_scale",
    "is_causal": "attention.causal",
    "output_multiplier": "logit_scale",
    **{key: key for key in ("target_hidden_size", "norm_before_residual", "norm_before_fc", "sample_from_anchor")},
    **{key: key for key in ("block_size", "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")},
}
"""The key that each field of a config has in a file."""


def drafter_config(
    layers: dict[str, Any], keys: Fields, metadata: Fields, tensors: Mapping[str, GgufTensor]
) -> dict[str, Any]:
    """`layers` is the config that a model with the drafter's layers would have."""
    kind = layers["model_type"]
    if kind == "gemma4_assistant":
        own = {"text_config": layers, "backbone_hidden_size": keys.size("embedding_length_out")}
        return layers | own | {"architectures": ["Gemma4AssistantForCausalLM"]}
    if not keys.get("target_layers"):
        raise keys.invalid("target_layers", "the layers of the target that the drafter reads")
    markov = tensors.get("markov_w1.weight")
    if keys.get("selector_rank"):
        kind = "dflash2"
    elif markov:
        kind = "dspark"
    return {
        **layers,
        **{field: keys.get(key) for field, key in _FIELDS.items()},
        "speculators_model_type": kind,
        "transformer_layer_config": layers | {"model_type": "llama" if kind == "eagle3" else "qwen3"},
        "mask_token_id": metadata.get("tokenizer.ggml.mask_token_id"),
        "markov_rank": markov and markov.shape[-1],
    }
