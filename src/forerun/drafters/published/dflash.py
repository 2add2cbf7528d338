"""DFlash (arXiv 2602.06036): a few layers fill in a block of masks, attending to keys made from the target's states."""

from functools import partial
from typing import ClassVar

from forerun.checkpoints.tensors import TensorSource
from forerun.config.model_fields import Fields
from forerun.drafters.published.base import Published
from forerun.drafters.published.blockwise import BlockwiseDrafter, Shape, kept_rows
from forerun.families.layer_types import FULL, SLIDING, layer_types
from forerun.families.qwen3 import Qwen3
from forerun.ops.program import Program
from forerun.ops.recording import Stored, Value, Weights, record
from forerun.step import MAX_GUESSES


class _Layers(Qwen3):
    def read_layer_types(self, config: Fields) -> list[str]:
        return layer_types(config, [FULL] * self.layers)


class DFlash(Published):
    name, title = "dflash", "DFlash drafter"
    methods: ClassVar[tuple[str, ...]] = ("dflash",)
    architectures = ("DFlashDraftModel",)
    speculators_types = ("dflash",)
    drafter = BlockwiseDrafter
    unused: ClassVar[tuple[str, ...]] = ("^d2t$", "^t2d$", "^verifier_")
    predicts_next: ClassVar[bool] = False
    """Whether by default a row guesses the token after its own position, and not the one that it masks."""

    def read(self, config: Fields) -> None:
        spec = self.target.spec
        own = config.section("transformer_layer_config") if self.from_speculators else config
        self.layers = layers = self.read_layers(_Layers, own, is_causal=None)
        self.match("hidden size", layers.hidden_size, spec.hidden_size)
        self.match("vocabulary size", layers.vocab_size, spec.vocab_size)
        self.draft_vocab_size = config.size("draft_vocab_size", spec.vocab_size, most=spec.vocab_size)

        config = Fields(config.values | config.section("dflash_config").values, config.origin)
        if self.from_speculators:
            self.taps = self.read_taps(config, "aux_hidden_state_layer_ids", [])
            causal = [each == SLIDING and not config.flag("sliding_window_non_causal") for each in layers.layer_types]
        else:
            self.taps = self.read_taps(config, "target_layer_ids", self._usual_layers(), outputs=True)
            causal = [config.flag("is_causal", each == SLIDING) for each in layers.layer_types]
        size = config.size("block_size", 8 if self.from_speculators else 16, least=2, most=MAX_GUESSES)
        mask = config.size("mask_token_id", least=0, most=spec.vocab_size - 1)
        self.shape = Shape(size, mask, 0 if config.flag("sample_from_anchor", self.predicts_next) else 1, causal)
        # Where the rows of a block see each other, their window is counted from its end.
        layers.windows = [w and w + (0 if each else size) for w, each in zip(layers.windows, causal, strict=True)]
        self.input_scale = config.number("input_embedding_scale", 1)
        self.output_scale = config.number("output_multiplier", 1)
        self.cap = config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else None

    def working_floats(self, sequences: int) -> int:
        return kept_rows(sequences, self.shape.guesses) * self.draft_vocab_size

    def record(self, tensors: TensorSource) -> dict[str, Program]:
        self.read_vocabulary(tensors, self.draft_vocab_size)
        width = self.layers.hidden_size
        return {
            "features": record(self.features, self.tapped_width),
            "keys": record(self.keys, width),
            "embed": record(lambda weights: self.embed(weights, tensors) * self.input_scale),
            "body": record(self.body, width),
            "head": record(partial(self.head, tensors), width),
        }

    def features(self, weights: Weights, tapped: Value) -> Value:
        return self.layers.norm(weights, weights.linear(tapped, "fc", self.layers.hidden_size), "hidden_norm")

    def keys(self, weights: Weights, features: Value) -> Value:
        """Every layer makes its keys and values of the text from the same features, without its input norm."""
        for index in range(self.layers.layers):
            self.store(weights[f"layers.{index}.self_attn"], features, index)
        return features

    def body(self, weights: Weights, x: Value) -> Value:
        layers, x = self.layers, x.tap()
        for index in range(layers.layers):
            layer, attention = weights[f"layers.{index}"], weights[f"layers.{index}.self_attn"]
            normed = layers.norm(layer, x, "input_layernorm")
            q = attention.linear(normed, "q_proj", layers.heads * layers.head_dim, layers.qkv_bias)
            q = layers.norm(attention, q, "q_norm", layers.head_dim).rotate(layers.rotaries[index], layers.head_dim)
            attended = attention.attend(q, self.store(attention, normed, index), layers.scale)
            x += attention.linear(attended, "o_proj", layers.hidden_size, layers.out_bias)
            x = (x + layers.mlp(layer, layers.norm(layer, x, "post_attention_layernorm"), index)).tap()
        return x

    def store(self, attention: Weights, x: Value, index: int) -> Stored:
        layers, width = self.layers, self.layers.kv_heads * self.layers.head_dim
        k, v = attention.project(x, {"k_proj": width, "v_proj": width}, layers.qkv_bias)
        k = layers.norm(attention, k, "k_norm", layers.head_dim).rotate(layers.rotaries[index], layers.head_dim)
        return attention.store(k, v, layers.head_dim, layers.windows[index])

    def head(self, tensors: TensorSource, weights: Weights, x: Value) -> Value:
        x = self.layers.norm(weights, x, "norm")
        has_own = self.vocabulary is not None or tensors.holds("lm_head.weight")
        logits = weights.linear(x, "lm_head", self.draft_vocab_size) if has_own else self.target.logits(x)
        if self.cap is None:
            return logits * self.output_scale
        return (logits * (self.output_scale / self.cap)).apply("tanh", self.cap)

    def _usual_layers(self) -> list[int]:
        """What the authors' code takes where a config names none: one for each of its own, evenly spread."""
        count, last = self.layers.layers, self.target.spec.layers - 3
        if count == 1:
            return [self.target.spec.layers // 2]
        return [round(1 + index * (last - 1) / (count - 1)) for index in range(count)]
