"""EAGLE-3 (arXiv 2503.01840): one layer that reads a mix of the target's hidden states and the next token."""

from functools import partial

from forerun.checkpoints.tensors import TensorSource
from forerun.config.model_fields import Fields
from forerun.drafters.published.base import Published
from forerun.drafters.published.layers import LlamaLayers, Qwen3Layers
from forerun.drafters.published.stepwise import StepwiseDrafter
from forerun.ops.program import Program
from forerun.ops.recording import Value, Weights, record

_DEEPSPEC = "Qwen3Eagle3Model"
_TAPS = "eagle_aux_hidden_state_layer_ids"
_FAMILIES: dict[str, type[LlamaLayers]] = {"llama": LlamaLayers, "qwen3": Qwen3Layers}


class _OriginalLayers(LlamaLayers):
    """Its `model_type` may be the target's, so only the tensors tell whether it has Qwen3's norms."""

    norms_heads = False

    def norm_heads(self, weights: Weights, q: Value, k: Value) -> tuple[Value, Value]:
        if not self.norms_heads:
            return q, k
        return self.norm(weights, q, "q_norm", self.head_dim), self.norm(weights, k, "k_norm", self.head_dim)


class Eagle3(Published):
    name, title, methods = "eagle3", "EAGLE-3 drafter", ("eagle3",)
    architectures = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", _DEEPSPEC)
    speculators_types = ("eagle3",)
    drafter = StepwiseDrafter
    unused = ("^d2t$", "^t2d$", "^verifier_")

    @classmethod
    def claims(cls, config: Fields) -> bool:
        """The authors' own configs call themselves Llama, and differ from one's by a single field."""
        is_original = config.get("architectures") == ["LlamaForCausalLM"] and config.get("draft_vocab_size") is not None
        return is_original or super().claims(config)

    def read(self, config: Fields) -> None:
        spec = self.target.spec
        own = config.section("transformer_layer_config") if self.from_speculators else config
        self.from_deepspec = config.get("architectures") == [_DEEPSPEC]
        if self.from_speculators or self.from_deepspec:
            own.allow_only("model_type", _FAMILIES)
            family = _FAMILIES[own.get("model_type", "qwen3")]
        else:
            family = _OriginalLayers
        self.layers = layers = self.read_layers(family, own)
        self.match("hidden size", config.size("target_hidden_size", layers.hidden_size), spec.hidden_size)
        self.match("vocabulary size", layers.vocab_size, spec.vocab_size)
        self.draft_vocab_size = config.size("draft_vocab_size", spec.vocab_size, most=spec.vocab_size)

        nested = config.section("eagle_config")
        nested.allow_only("use_aux_hidden_state", [True])
        if self.from_deepspec:
            self.taps = self.read_taps(config, "target_layer_ids", [], outputs=True)
        elif listed := nested.integers(_TAPS, []):
            # Model Optimizer and SpecForge count outputs here and begin at 1, while other writers count inputs.
            # Nothing else in a config tells them apart, and SGLang goes by the same sign.
            self.taps = self.read_taps(nested, _TAPS, [], outputs=listed[0] == 1)
        else:
            self.taps = self.read_taps(config, _TAPS, [2, spec.layers // 2, spec.layers - 3])
        self.norm_before_residual, self.norm_output = config.flag("norm_before_residual"), config.flag("norm_output")
        self.norm_before_fc = config.flag("norm_before_fc") or nested.flag("norm_before_fc")
        self.fc_norm = config.flag("fc_norm")

    def record(self, tensors: TensorSource) -> dict[str, Program]:
        self.read_vocabulary(tensors, self.draft_vocab_size)
        return {
            "features": record(self.features, self.tapped_width),
            "body": record(partial(self.body, tensors), self.layers.hidden_size),
            "head": record(partial(self.head, tensors), self.layers.hidden_size),
        }

    def features(self, weights: Weights, tapped: Value) -> Value:
        layers = self.layers
        states = [layers.norm(weights, tapped, "input_norm") if self.norm_before_fc else tapped]
        if self.fc_norm:
            each = states[0].split(*[self.target.spec.hidden_size] * len(self.taps))
            states = [layers.norm(weights, state, f"fc_norm.{index}") for index, state in enumerate(each)]
        return weights.project_joined(states, {"fc": layers.hidden_size})[0]

    def body(self, tensors: TensorSource, weights: Weights, x: Value) -> Value:
        embedded = self.embed(weights, tensors)
        first = "midlayer" if tensors.holds("midlayer.hidden_norm.weight") else "layers.0"
        if isinstance(self.layers, _OriginalLayers):
            self.layers.norms_heads = tensors.holds(f"{first}.self_attn.q_norm.weight")
        for index in range(self.layers.layers):
            layer = weights[f"layers.{index}" if index else first]
            reads_token = index == 0 or self.from_deepspec
            x = self.layer(layer, embedded, x, index) if reads_token else self.layers.layer(layer, x, index)
        return self.layers.norm(weights, x, "norm") if self.norm_output else x

    def layer(self, weights: Weights, embedded: Value, x: Value, index: int) -> Value:
        """Attention reads the token and the feature side by side, and only the feature goes past it."""
        layers, attention = self.layers, weights["self_attn"]
        token, feature = layers.norm(weights, embedded, "input_layernorm"), layers.norm(weights, x, "hidden_norm")
        queries, keys = weights.rank.heads(layers.heads, layers.kv_heads, layers.head_dim)
        modules = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        q, k, v = attention.project_joined([token, feature], modules, layers.qkv_bias)
        attended = attention.linear(layers.attend(attention, q, k, v, index), "o_proj", x.span, layers.out_bias)
        x = (feature if self.norm_before_residual else x) + attended
        return x + layers.mlp(weights, layers.norm(weights, x, "post_attention_layernorm"), index)

    def head(self, tensors: TensorSource, weights: Weights, x: Value) -> Value:
        normed = x if self.norm_output else self.layers.norm(weights, x, "norm")
        return self.logits(weights, tensors, normed, self.draft_vocab_size)
