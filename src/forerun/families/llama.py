"""Llama 2 and 3, SmolLM and their kin. Other families subclass this one and change a few lines."""

from dataclasses import replace
from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.base import Family, stored_dtype
from forerun.families.rotary import read_rotary
from forerun.ops.types import Attention, Block
from forerun.runtime.loader import Loader
from forerun.runtime.spec import ModelSpec
from forerun.runtime.transformer import Transformer


class Llama(Family):
    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM", "LLaMAForCausalLM")
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}
    """What transformers assumes for a field that is absent, which for some is not the same as null."""

    def __init__(self, config: Fields) -> None:
        config = replace(config, values=self.defaults | config.values)
        config.allow_only("hidden_act", ["silu", "swish"])
        hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        kv_heads, head_dim = config.integer("num_key_value_heads", heads), config.integer("head_dim", hidden // heads)
        if heads % kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
        if head_dim % 2:
            raise config.invalid("head_dim", "even")
        self.rotary, context = read_rotary(config, head_dim, config.integer("max_position_embeddings"))
        self.spec = ModelSpec(
            family=config.get("model_type"),
            vocab_size=config.integer("vocab_size"),
            hidden_size=hidden,
            intermediate_size=config.integer("intermediate_size"),
            layers=config.integer("num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            context=context,
            tied=config.flag("tie_word_embeddings"),
            dtype=stored_dtype(config),
        )
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.qkv_bias, self.out_bias, self.mlp_bias = self.read_biases(config)
        self.windows = self.read_windows(config)

    def read_biases(self, config: Fields) -> tuple[bool, bool, bool]:
        """Whether there is a bias on the queries, keys and values; on attention's output; in the MLP."""
        return config.flag("attention_bias"), config.flag("attention_bias"), config.flag("mlp_bias")

    def read_windows(self, config: Fields) -> list[int | None]:
        """Each layer's sliding window."""
        return [None] * self.spec.layers

    def load(self, loader: Loader) -> Transformer:
        embeddings, output = loader.vocabulary("model.embed_tokens", self.spec)
        blocks = [self.load_block(loader, f"model.layers.{index}", window) for index, window in enumerate(self.windows)]
        norm = loader.norm("model.norm", self.spec.hidden_size, self.eps)
        return Transformer(self.spec, loader.ops, embeddings, blocks, norm, output)

    def load_block(self, loader: Loader, layer: str, window: int | None) -> Block:
        hidden, inner = self.spec.hidden_size, self.spec.intermediate_size
        queries, keys = self.spec.heads * self.spec.head_dim, self.spec.kv_heads * self.spec.head_dim
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        gate_and_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        return Block(
            attention_norm=loader.norm(f"{layer}.input_layernorm", hidden, self.eps),
            qkv=loader.split_by_outputs(qkv, hidden, self.qkv_bias),
            attention=self.load_attention(loader, attention, window),
            out=loader.split_by_inputs(f"{attention}.o_proj", hidden, queries, self.out_bias),
            mlp_norm=loader.norm(f"{layer}.post_attention_layernorm", hidden, self.eps),
            up=loader.split_by_outputs(gate_and_up, hidden, self.mlp_bias, "swiglu"),
            down=loader.split_by_inputs(f"{mlp}.down_proj", hidden, inner, self.mlp_bias),
        )

    def load_attention(self, loader: Loader, module: str, window: int | None) -> Attention:
        spec = self.spec
        rotary = replace(self.rotary, frequencies=self.rotary.frequencies.to(loader.ops.device))
        return Attention(spec.heads, spec.kv_heads, spec.head_dim, spec.head_dim**-0.5, rotary, window)


def sliding_windows(config: Fields, layers: int, first: int = 0) -> list[int | None]:
    """`sliding_window` for the layers that `layer_types` marks, or without that list for those from `first` on."""
    window = None if config.get("sliding_window") is None else config.integer("sliding_window")
    full, sliding = "full_attention", "sliding_attention"
    kinds = config.get("layer_types", [sliding if index >= first else full for index in range(layers)])
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (full, sliding) for kind in kinds):
        raise config.invalid("layer_types", f"a list with {full} or {sliding} for each of {layers} layers")
    return [window if kind == sliding else None for kind in kinds]
