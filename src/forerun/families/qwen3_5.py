"""Qwen3.5: three layers of four are gated delta nets (arXiv 2412.06464), and the fourth gates its attention."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.base import MOST_CONV_WIDTH, MOST_HEAD_DIM, MOST_HEADS
from forerun.families.gguf import Blob, Gguf, Key, LayerTypes
from forerun.families.layer_types import LINEAR, periodic_types
from forerun.families.qwen3 import Qwen3
from forerun.families.rotary import read_rotary
from forerun.ops.recording import Function, Rotary, Span, Value, Weights


class Qwen35(Qwen3):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.25,
    }
    norm_offset = 1.0
    output_gates: ClassVar[tuple[str, ...]] = ("silu", "swish")
    """What a config may choose for the gate of the delta nets."""
    gguf = Gguf(
        ("qwen35",),
        {
            "layer_types": LayerTypes({"ssm_a": LINEAR}),
            "linear_conv_kernel_dim": Key("ssm.conv_kernel"),
            "linear_key_head_dim": Key("ssm.state_size"),
            "linear_num_key_heads": Key("ssm.group_count"),
            "linear_num_value_heads": Key("ssm.time_step_rank"),
            "linear_value_head_dim": Key("ssm.inner_size", per="ssm.time_step_rank"),
        },
        tensors={"linear_attn.dt_bias": "ssm_dt.bias"},
        plus_one=(r"(?<!linear_attn\.)norm\.weight$", r"^mtp\.pre_fc_norm_"),
        tiled_value_heads=True,
        ollama=Blob(tensors={"ssm_dt": "ssm_dt.bias"}),
    )

    def read(self, config: Fields) -> None:
        config.allow_only("attn_output_gate", [True])
        config.allow_only("output_gate_type", self.output_gates)
        self.output_gate: Function = "sigmoid" if config.get("output_gate_type") == "sigmoid" else "silu"
        super().read(config)
        self.conv_width = config.size("linear_conv_kernel_dim", 4, least=2, most=MOST_CONV_WIDTH)
        self.key_dim = config.size("linear_key_head_dim", 128, most=MOST_HEAD_DIM)
        self.value_dim = config.size("linear_value_head_dim", 128, most=MOST_HEAD_DIM)
        self.key_heads = config.integer("linear_num_key_heads", 16)
        self.value_heads = config.size("linear_num_value_heads", 32, most=MOST_HEADS)
        if self.value_heads % self.key_heads:
            raise config.invalid("linear_num_key_heads", f"a divisor of linear_num_value_heads ({self.value_heads})")

    def read_layer_types(self, config: Fields) -> list[str]:
        return periodic_types(config, self.layers, config.integer("full_attention_interval", 4), LINEAR)

    def read_rotary(self, config: Fields, index: int) -> Rotary | None:
        return read_rotary(config, self.head_dim, partial=True)

    def attention(self, layer: Weights, x: Value, index: int) -> Value:
        if self.layer_types[index] == LINEAR:
            return self.delta_net(layer["linear_attn"], x)
        weights = layer["self_attn"]
        queries, keys = weights.rank.heads(self.heads, self.kv_heads, self.head_dim)
        modules = {"q_proj": queries.twice(self.head_dim), "k_proj": keys, "v_proj": keys}
        gated, k, v = weights.project(x, modules, self.qkv_bias)
        q, gate = gated.split(queries, queries)
        attended = self.attend(weights, q, k, v, index) * gate.apply("sigmoid")
        return weights.linear(attended, "o_proj", self.hidden_size, self.out_bias)

    def delta_net(self, weights: Weights, x: Value) -> Value:
        values, keys = weights.rank.heads(self.value_heads, self.key_heads, self.value_dim, self.key_dim)
        qkv, gate, beta, step = self.delta_inputs(weights, x, keys, values)
        q, k, v = weights.convolve(qkv, "conv1d", self.conv_width).apply("silu").split(keys, keys, values)
        recalled = weights.recur(q, k, v, beta, step, self.key_dim, ("A_log", "dt_bias"))
        normed = weights.norm(recalled, "norm", self.eps, self.value_dim)  # the one norm without the offset
        return weights.linear(normed * gate.apply(self.output_gate), "out_proj", self.hidden_size)

    def delta_inputs(self, weights: Weights, x: Value, keys: Span, values: Span) -> list[Value]:
        """The queries, keys and values together; the output's gate; beta; and the step."""
        heads = values.per_head(self.value_dim)
        modules = {"in_proj_qkv": keys + keys + values, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        return weights.project(x, modules)
