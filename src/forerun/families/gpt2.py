"""GPT-2: learned positions, layer norms, a GELU MLP, and matrices stored as [inputs, outputs]."""

from functools import partial

from forerun.config.model_fields import Fields
from forerun.families.base import Family, stored_dtype
from forerun.ops.types import Attention, Block
from forerun.runtime.loader import Loader
from forerun.runtime.spec import ModelSpec
from forerun.runtime.transformer import Transformer


class Gpt2(Family):
    architectures = ("GPT2LMHeadModel",)

    def __init__(self, config: Fields) -> None:
        config.allow_only("activation_function", ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"])
        config.allow_only("add_cross_attention", [False])
        hidden, heads = config.integer("n_embd"), config.integer("n_head")
        if hidden % heads:
            raise config.invalid("n_head", f"a divisor of n_embd ({hidden})")
        self.spec = ModelSpec(
            family="gpt2",
            vocab_size=config.integer("vocab_size"),
            hidden_size=hidden,
            intermediate_size=config.integer("n_inner", 4 * hidden),
            layers=config.integer("n_layer"),
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            context=config.integer("n_positions", 1024),
            tied=config.flag("tie_word_embeddings", True),
            dtype=stored_dtype(config),
            gated_mlp=False,
            learned_positions=True,
        )
        self.eps = config.number("layer_norm_epsilon", 1e-5)
        self.scale = self.spec.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        self.scale_by_depth = config.flag("scale_attn_by_inverse_layer_idx")

    def load(self, loader: Loader) -> Transformer:
        spec = self.spec
        embeddings, output = loader.vocabulary("transformer.wte", spec)
        positions = loader.table("transformer.wpe", spec.context, spec.hidden_size)
        blocks = [self.load_block(loader, index) for index in range(spec.layers)]
        norm = loader.norm("transformer.ln_f", spec.hidden_size, self.eps, bias=True)
        return Transformer(spec, loader.ops, embeddings, blocks, norm, output, positions)

    def load_block(self, loader: Loader, index: int) -> Block:
        spec, layer = self.spec, f"transformer.h.{index}"
        hidden, inner = spec.hidden_size, spec.intermediate_size
        by_outputs = partial(loader.split_by_outputs, bias=True, transposed=True)
        by_inputs = partial(loader.split_by_inputs, bias=True, transposed=True)
        scale = self.scale / (index + 1) if self.scale_by_depth else self.scale
        return Block(
            attention_norm=loader.norm(f"{layer}.ln_1", hidden, self.eps, bias=True),
            qkv=by_outputs({f"{layer}.attn.c_attn": 3 * hidden}, hidden),
            attention=Attention(spec.heads, spec.kv_heads, spec.head_dim, scale),
            out=by_inputs(f"{layer}.attn.c_proj", hidden, hidden),
            mlp_norm=loader.norm(f"{layer}.ln_2", hidden, self.eps, bias=True),
            up=by_outputs({f"{layer}.mlp.c_fc": inner}, hidden, activation="gelu_tanh"),
            down=by_inputs(f"{layer}.mlp.c_proj", hidden, inner),
        )
