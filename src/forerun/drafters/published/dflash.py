"""DFlash (arXiv 2602.06036): a few layers fill in a block of masks, attending to keys made from the target's states."""

from functools import partial
from typing import ClassVar

from forerun.checkpoints.tensors import TensorSource
from forerun.config.model_fields import Fields
from forerun.drafters.published.blockwise import BlockLayout, Shape, kept_rows
from forerun.drafters.published.layers import BlockLayers, Qwen3BlockLayers
from forerun.families.layer_types import SLIDING
from forerun.ops.program import Program
from forerun.ops.recording import Value, Weights, record
from forerun.step import MAX_GUESSES


def settings_of(config: Fields) -> Fields:
    """Some writers put a setting in `dflash_config`, and some at the top level."""
    return Fields(config.values | config.section("dflash_config").values, config.origin)


class DFlash(BlockLayout):
    name, title = "dflash", "DFlash drafter"
    methods: ClassVar[tuple[str, ...]] = ("dflash",)
    architectures: ClassVar[tuple[str, ...]] = ("DFlashDraftModel",)
    speculators_types: ClassVar[tuple[str, ...]] = ("dflash",)
    unused: ClassVar[tuple[str, ...]] = ("^d2t$", "^t2d$", "^verifier_")
    family: ClassVar[type[BlockLayers]] = Qwen3BlockLayers
    layers: BlockLayers
    predicts_next: ClassVar[bool] = False
    """Whether by default a row guesses the token after its own position, and not the one that it masks."""

    def read(self, config: Fields) -> None:
        spec = self.target.spec
        own = config.section("transformer_layer_config") if self.from_speculators else config
        self.layers = layers = self.read_layers(self.family, own, is_causal=None)
        self.match("hidden size", layers.hidden_size, spec.hidden_size)
        self.match("vocabulary size", layers.vocab_size, spec.vocab_size)
        self.draft_vocab_size = config.size("draft_vocab_size", spec.vocab_size, most=spec.vocab_size)

        config = settings_of(config)
        config.allow_only("projector_type", [None])  # other methods, such as Domino, keep DFlash's architecture
        for key, only in {"attention_value_scale": 1, "rope_is_neox_style": True, "use_swa": False}.items():
            config.allow_only(key, [only])
        if self.from_speculators:
            self.taps = self.read_taps(config, "aux_hidden_state_layer_ids", [])
        else:
            self.taps = self.read_taps(config, "target_layer_ids", self._usual_layers(), outputs=True)
        usual = [each == SLIDING and not config.flag("sliding_window_non_causal") for each in layers.layer_types]
        causal = [config.flag("is_causal", config.flag("causal", each)) for each in usual]
        size = config.size("block_size", 8 if self.from_speculators else 16, least=2, most=MAX_GUESSES)
        mask = config.size("mask_token_id", least=0, most=spec.vocab_size - 1)
        self.shape = Shape(size, mask, 0 if config.flag("sample_from_anchor", self.predicts_next) else 1, causal)
        # Where the rows of a block see each other, their window is counted from its end.
        layers.windows = [w and w + (0 if each else size) for w, each in zip(layers.windows, causal, strict=True)]
        # speculators trains on the bare rows of the target's table, and the others on what the target makes of them.
        factor = 1 if self.from_speculators else self.target.embedding_factor
        self.input_scale = factor * config.number("input_embedding_scale", 1)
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
            self.layers.store(weights[f"layers.{index}.self_attn"], features, index)
        return features

    def body(self, weights: Weights, x: Value) -> Value:
        x = x.tap()
        for index in range(self.layers.layers):
            x = self.layer(weights[f"layers.{index}"], x, index).tap()
        return x

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        return self.layers.layer(weights, x, index)

    def head(self, tensors: TensorSource, weights: Weights, x: Value) -> Value:
        logits = self.logits(weights, tensors, self.layers.norm(weights, x, "norm"), self.draft_vocab_size)
        if self.cap is None:
            return logits * self.output_scale
        return (logits * (self.output_scale / self.cap)).apply("tanh", self.cap)

    def _usual_layers(self) -> list[int]:
        """What the authors' code takes where a config names none: one for each of its own, evenly spread."""
        count, last = self.layers.layers, self.target.spec.layers - 3
        if count == 1:
            return [self.target.spec.layers // 2]
        return [round(1 + index * (last - 1) / (count - 1)) for index in range(count)]
