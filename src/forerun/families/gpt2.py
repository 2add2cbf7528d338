"""GPT-2: learned positions, layer norms, a GELU MLP, and matrices stored as [inputs, outputs]."""

from forerun.config.model_fields import Fields
from forerun.families.base import MOST_HEADS, MOST_LAYERS, Family
from forerun.families.gguf import Gguf, Key, Rows
from forerun.ops.recording import Value, Weights


class Gpt2(Family):
    architectures = ("GPT2LMHeadModel",)
    unused = (r"\.attn\.(masked_)?bias$",)
    gguf = Gguf(
        ("gpt2",),
        {
            "n_embd": Key("embedding_length"),
            "n_head": Key("attention.head_count"),
            "n_layer": Key("block_count"),
            "n_inner": Key("feed_forward_length"),
            "n_positions": Rows("position_embd.weight"),
            "layer_norm_epsilon": Key("attention.layer_norm_epsilon"),
            "rms_norm_eps": None,
            "rope_parameters": None,
        },
    )

    def read(self, config: Fields) -> None:
        config.allow_only("activation_function", ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"])
        config.allow_only("add_cross_attention", [False])
        self.hidden_size, self.heads = config.size("n_embd"), config.size("n_head", most=MOST_HEADS)
        if self.hidden_size % self.heads:
            raise config.invalid("n_head", f"a divisor of n_embd ({self.hidden_size})")
        self.head_dim = self.hidden_size // self.heads
        self.vocab_size, self.layers = config.size("vocab_size"), config.size("n_layer", most=MOST_LAYERS)
        self.intermediate_size = config.size("n_inner", 4 * self.hidden_size)
        self.context = config.size("n_positions", 1024)
        self.tied = config.flag("tie_word_embeddings", True)
        self.eps = config.number("layer_norm_epsilon", 1e-5)
        self.scale = self.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        self.scale_by_depth = config.flag("scale_attn_by_inverse_layer_idx")

    def forward(self, weights: Weights) -> Value:
        model = weights["transformer"]
        x = model.embed("wte", self.vocab_size, self.hidden_size)
        x = (x + model.embed("wpe", self.context, self.hidden_size, "positions")).tap()
        for index in range(self.layers):
            x = self.layer(model[f"h.{index}"].stored_as("transposed"), x, index).tap()
        return weights.logits(model.norm(x, "ln_f", self.eps, bias=True), "lm_head", self.vocab_size, self.tied)

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        heads, _ = weights.rank.heads(self.heads, self.heads, self.head_dim)
        qkv = weights.linear(weights.norm(x, "ln_1", self.eps, bias=True), "attn.c_attn", heads + heads + heads, True)
        q, k, v = qkv.split(heads, heads, heads)
        scale = self.scale / (index + 1) if self.scale_by_depth else self.scale
        attended = weights.attend(q, weights.store(k, v, self.head_dim), scale)
        x += weights.linear(attended, "attn.c_proj", self.hidden_size, bias=True)
        normed = weights.norm(x, "ln_2", self.eps, bias=True)
        return x + weights["mlp"].mlp(normed, self.intermediate_size, "gelu_tanh", True, ("c_fc", "c_proj"))
