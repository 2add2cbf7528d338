"""Gemma 3: a norm before and after each branch, and five sliding layers to each full one."""

from typing import Any, ClassVar

import torch

from forerun.config.model_fields import Fields
from forerun.families.gguf import SLIDING_ROPE, Blob, Gguf, Key, Known, LayerTypes
from forerun.families.layer_types import periodic_types
from forerun.families.llama import Llama
from forerun.families.rotary import of_layer_type
from forerun.ops.recording import Rotary, Value, Weights

# There is no role for a system prompt, so it begins the first turn.
_CHAT_TEMPLATE = r"""
{{- bos_token }}
{%- set system = messages[:1] if messages[0].role == "system" else [] %}
{%- for message in messages[system | length:] %}
    {%- if message.role != ["user", "assistant"][loop.index0 % 2] %}
        {{- raise_exception("The roles must alternate between user and assistant.") }}
    {%- endif %}
    {{- "<start_of_turn>" + ["user", "model"][loop.index0 % 2] + "\n" }}
    {{- system[0].content + "\n\n" if system and loop.first else "" }}
    {{- message.content | trim + "<end_of_turn>\n" }}
{%- endfor %}
{{- "<start_of_turn>model\n" if add_generation_prompt else "" -}}
"""


class Gemma3(Llama):
    architectures: ClassVar[tuple[str, ...]] = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    # Its published multimodal configs leave out the sizes that equal these.
    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 256,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_hidden_layers": 26,
        "num_key_value_heads": 4,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "vocab_size": 262_208,
    }
    norm_offset = 1.0
    gguf = Gguf(
        ("gemma3",),
        {
            "layer_types": LayerTypes(period=6),
            "rope_parameters": SLIDING_ROPE,
            "final_logit_softcapping": Key("final_logit_softcapping"),
            "query_pre_attn_scalar": Known(
                "block_count", {62: 168}, otherwise=Key("attention.key_length")
            ),  # 27B differs
        },
        assumed={"rope.freq_base_swa": 10_000, "final_logit_softcapping": None},
        plus_one=(r"norm\.weight$",),
        ollama=Blob(
            keys={"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"},
            known={
                "attention.layer_norm_rms_epsilon": 1e-6,
                "rope.freq_base": 1e6,
                # 4B, 12B and 27B, which alone have that context
                "rope.scaling.factor": Known(
                    "block_count", {34: 8, 48: 8, 62: 8}, otherwise=Known("context_length", {131_072: 8})
                ),
            },
            # The first converter wrote Gemma 2's cap of 30, which no Gemma 3 has.
            mended={"final_logit_softcapping": Known("block_count", dict.fromkeys([18, 26, 34, 48, 62], 0))},
            tokenizer={"ggml.add_space_prefix": False, "chat_template": _CHAT_TEMPLATE},
        ),
    )

    def read(self, config: Fields) -> None:
        config.allow_only("attn_logit_softcapping", [None])
        config.allow_only("use_bidirectional_attention", [False, "vision"])
        super().read(config)
        self.scale = config.number("query_pre_attn_scalar", 256) ** -0.5
        self.cap = None if config.get("final_logit_softcapping") is None else config.number("final_logit_softcapping")

    def read_layer_types(self, config: Fields) -> list[str]:
        return periodic_types(config, self.layers, config.integer("sliding_window_pattern", 6))

    def read_rotary(self, config: Fields, index: int) -> Rotary | None:
        theta = config.number("rope_local_base_freq", 10_000)
        return super().read_rotary(of_layer_type(config, self.layer_types[index], sliding_theta=theta), index)

    def read_mlp(self, config: Fields) -> None:
        config.allow_only("hidden_activation", ["gelu_pytorch_tanh", "gelu_new", "gelu_fast"])
        self.intermediate_size = config.size("intermediate_size")

    def embed(self, model: Weights) -> Value:
        return super().embed(model) * self.rounded_root(self.hidden_size)

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        attended = self.attention(weights, self.norm(weights, x, "input_layernorm"), index)
        x += self.norm(weights, attended, "post_attention_layernorm")
        return x + self.norm(weights, self.feed_forward(weights, x, index), "post_feedforward_layernorm")

    def norm_heads(self, weights: Weights, q: Value, k: Value) -> tuple[Value, Value]:
        return self.norm(weights, q, "q_norm", self.head_dim), self.norm(weights, k, "k_norm", self.head_dim)

    def feed_forward(self, layer: Weights, x: Value, index: int) -> Value:
        return layer["mlp"].mlp(self.norm(layer, x, "pre_feedforward_layernorm"), self.intermediate_size, "geglu")

    def logits(self, weights: Weights, x: Value) -> Value:
        logits = super().logits(weights, x)
        return logits if self.cap is None else (logits * (1 / self.cap)).apply("tanh", self.cap)

    def rounded_root(self, width: int) -> float:
        """The factor on an embedding, which training rounded to the type of the weights."""
        return torch.tensor(width**0.5).to(getattr(torch, self.dtype)).item()
