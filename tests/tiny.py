"""Tiny random checkpoints in Hugging Face's layout. They are written without transformers, which is slow to import."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 320
CONTEXT = 512
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = SPECIALS.index("<|im_end|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_WORDS = "the and of to in is that it for you with was on are as be this have from or one not what all we can but by go"
_LOGIT_SPREAD = 3.0  # gives the likeliest token about a third of the mass

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_CONFIGS = {
    "llama": {"architectures": ["LlamaForCausalLM"], **_LLAMA},
    "mistral": {"architectures": ["MistralForCausalLM"], **_LLAMA, "sliding_window": 24},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], **_LLAMA},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], **_LLAMA, "head_dim": 32},
    "gpt2": {"architectures": ["GPT2LMHeadModel"], "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT},
}
FAMILIES = list(_CONFIGS)


def write_tiny_model(folder, family="llama", seed=0, dtype="float32", **config_overrides):
    """Write a model and its tokenizer. A `vocab_size` above 320 pads the model; one below leaves out merges."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": family, "vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": EOS, "dtype": dtype}
    config |= _CONFIGS[family] | config_overrides
    weights = _Weights(seed)
    (_add_gpt2 if family == "gpt2" else _add_llama)(weights, config)
    _save({name: tensor.to(getattr(torch, dtype)) for name, tensor in weights.items()}, folder)
    (folder / "config.json").write_text(json.dumps(config))
    generation = {key: config[key] for key in ("bos_token_id", "eos_token_id")}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    write_tiny_tokenizer(folder, min(config["vocab_size"], VOCAB_SIZE))
    return folder


def write_perturbed_copy(source, folder, noise=0.07, seed=1):
    """Copy a tiny model and add noise to each tensor, in proportion to its spread."""
    folder = Path(shutil.copytree(source, folder, dirs_exist_ok=True))
    random = _Weights(seed).random
    tensors = load_file(folder / "model.safetensors")
    for name, old in sorted(tensors.items()):
        if old.numel() > 1 and old.is_floating_point():
            tensors[name] = (old + noise * old.std() * random(*old.shape)).to(old.dtype)
    _save({name: tensor.clone() for name, tensor in tensors.items()}, folder)
    return folder


def write_tiny_tokenizer(folder, size=VOCAB_SIZE, words=_WORDS):
    """The specials, every byte (so that any text round-trips), then as many merges of `words` as fit."""
    tokens = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = []
    for word in ("\u0120" + word for word in words.split()):  # U+0120 stands for a space
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens and len(tokens) < size:
                tokens.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<|endoftext|>",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _save(tensors, folder):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


class _Weights(dict):
    """Each matrix keeps its input's spread, so that attention and the MLP both move the logits."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def random(self, *shape):
        return torch.randn(*shape, generator=self.generator)

    def linear(self, name, outputs, inputs, bias=False, gain=1.0, transposed=False):
        matrix = self.random(outputs, inputs) * gain / inputs**0.5
        self[f"{name}.weight"] = matrix.T.contiguous() if transposed else matrix
        if bias:
            self[f"{name}.bias"] = 0.2 * self.random(outputs)

    def norm(self, name, width, bias=False, signed=False):
        """Random signs in the last norm keep a tied model from repeating its input."""
        self[f"{name}.weight"] = (1 + 0.1 * self.random(width)) * (self.random(width).sign() if signed else 1)
        if bias:
            self[f"{name}.bias"] = 0.1 * self.random(width)


def _add_llama(weights, config):
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    kv_width = (config["num_key_value_heads"] or heads) * head_dim
    out_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    qkv_bias = out_bias or config["model_type"] == "qwen2"
    weights.linear("model.embed_tokens", config["vocab_size"], hidden, gain=_LOGIT_SPREAD)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        weights.norm(f"{layer}.input_layernorm", hidden)
        weights.linear(f"{layer}.self_attn.q_proj", heads * head_dim, hidden, qkv_bias, gain=1.5)
        weights.linear(f"{layer}.self_attn.k_proj", kv_width, hidden, qkv_bias)
        weights.linear(f"{layer}.self_attn.v_proj", kv_width, hidden, qkv_bias)
        weights.linear(f"{layer}.self_attn.o_proj", hidden, heads * head_dim, out_bias, gain=0.5)
        if config["model_type"] == "qwen3":
            weights.norm(f"{layer}.self_attn.q_norm", head_dim)
            weights.norm(f"{layer}.self_attn.k_norm", head_dim)
        weights.norm(f"{layer}.post_attention_layernorm", hidden)
        weights.linear(f"{layer}.mlp.gate_proj", inner, hidden, mlp_bias)
        weights.linear(f"{layer}.mlp.up_proj", inner, hidden, mlp_bias)
        weights.linear(f"{layer}.mlp.down_proj", hidden, inner, mlp_bias, gain=0.5)
    weights.norm("model.norm", hidden, signed=True)
    if not config["tie_word_embeddings"]:
        weights.linear("lm_head", config["vocab_size"], hidden, gain=_LOGIT_SPREAD)


def _add_gpt2(weights, config):
    hidden = config["n_embd"]
    inner = config.get("n_inner") or 4 * hidden
    weights.linear("transformer.wte", config["vocab_size"], hidden, gain=_LOGIT_SPREAD)
    weights.linear("transformer.wpe", config["n_positions"], hidden)
    for index in range(config["n_layer"]):
        layer = f"transformer.h.{index}"
        weights.norm(f"{layer}.ln_1", hidden, bias=True)
        weights.linear(f"{layer}.attn.c_attn", 3 * hidden, hidden, bias=True, transposed=True)
        weights.linear(f"{layer}.attn.c_proj", hidden, hidden, bias=True, gain=0.5, transposed=True)
        weights.norm(f"{layer}.ln_2", hidden, bias=True)
        weights.linear(f"{layer}.mlp.c_fc", inner, hidden, bias=True, transposed=True)
        weights.linear(f"{layer}.mlp.c_proj", hidden, inner, bias=True, gain=0.5, transposed=True)
    weights.norm("transformer.ln_f", hidden, bias=True, signed=True)
    if not config.get("tie_word_embeddings", True):
        weights.linear("lm_head", config["vocab_size"], hidden, gain=_LOGIT_SPREAD)
