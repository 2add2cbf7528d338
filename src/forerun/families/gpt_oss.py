"""gpt-oss: experts with a clamped activation, attention sinks, and a window in every other layer."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import Blob, Gguf, Key, LayerTypes, Rows
from forerun.families.layer_types import periodic_types
from forerun.families.llama import Llama
from forerun.families.mixture import read_mixture
from forerun.ops.recording import Value, Weights

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Llama):
    architectures = ("GptOssForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "attention_bias": True,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _YARN,
        "rope_theta": 150_000,
        "sliding_window": 128,
    }
    gguf = Gguf(
        ("gpt-oss",),
        {"intermediate_size": Key("expert_feed_forward_length"), "layer_types": LayerTypes(period=2)},
        assumed={"rope.scaling.yarn_truncate": False},
        tensors={"self_attn.sinks": "attn_sinks.weight"},
        ollama=Blob(
            "gptoss",
            tensors={
                "attn_out.weight": "attn_output.weight",
                "attn_out.bias": "attn_output.bias",
                "attn_sinks": "attn_sinks.weight",
                "ffn_norm.weight": "post_attention_norm.weight",
            },
            known={"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 4096},
            mended={"expert_feed_forward_length": Rows("blk.0.ffn_gate_exps.weight")},
            tokenizer={"ggml.pre": "gpt-4o"},
        ),
    )

    def read(self, config: Fields) -> None:
        super().read(config)
        if config.get("quantization_config") and config.get("dtype", config.get("torch_dtype")) is None:
            self.dtype = "bfloat16"  # the published configs name none, and that is the type of all but the experts

    def read_layer_types(self, config: Fields) -> list[str]:
        return periodic_types(config, self.layers, 2)

    def read_mlp(self, config: Fields) -> None:
        super().read_mlp(config)
        config.allow_only("swiglu_alpha", [1.702])
        config.allow_only("swiglu_limit", [7])
        self.mixture = read_mixture(config, "intermediate_size")

    def attend(self, weights: Weights, q: Value, k: Value, v: Value, index: int, sinks: str | None = "sinks") -> Value:
        return super().attend(weights, q, k, v, index, sinks)

    def mlp(self, layer: Weights, x: Value, index: int) -> Value:
        weights, (experts, chosen, width) = layer["mlp"], self.mixture
        routing = weights.route(x, "router", experts, chosen, bias=True)
        return weights.stored_as("interleaved").experts(x, routing, width, "clamped_swiglu", bias=True)
