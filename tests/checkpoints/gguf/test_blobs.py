"""Files of llama.cpp's converter, written again as Ollama's converter would have written them."""

import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.gguf.header import ARCHITECTURE, read_header
from forerun.checkpoints.readers import open_tensors
from forerun.errors import ModelError
from forerun.ops.parameters import Part
from tests.checkpoints.gguf.convert import FOLDER, SCORED, TOKENS
from tests.checkpoints.gguf.writing import write_tensors
from tests.oracle import assert_close, load, our_logits

MEDIA = {name: np.ones((2, 3), np.float32) for name in ("v.blk.0.attn_q.weight", "mm.norm.weight", "a.conv.weight")}
NO_ROPE = dict.fromkeys(["rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor"])


def write_blob(path, name, architecture=None, keys=None, renamed=None, more=None, edit=lambda name, tensor: tensor):
    """`keys` have no architecture before them, and None drops one. `renamed` has substitutions in tensors' names."""
    metadata, stored = read_header(FOLDER / f"{name}.gguf")
    usual = metadata.pop(ARCHITECTURE)
    own = architecture or usual
    metadata = {re.sub(f"^{usual}\\.", f"{own}.", key): value for key, value in metadata.items()}
    metadata |= {key if key.startswith("tokenizer.") else f"{own}.{key}": value for key, value in (keys or {}).items()}
    tensors = {}
    for tensor in stored:
        new = tensor.name
        for pattern, replacement in (renamed or {}).items():
            new = re.sub(pattern, replacement, new)
        tensors[new] = edit(new, gguf.dequantize(tensor.map(), tensor.type))
    return write_tensors(path, own, metadata, tensors | (more or {}))


def ministrals_keys():
    stated = read_header(FOLDER / "ministral3.gguf").metadata
    names = {f"rope.scaling.yarn_{key}": f"rope.scaling.{key}" for key in ("beta_fast", "beta_slow")}
    names["rope.scaling.yarn_log_multiplier"] = "rope.scaling.mscale_all_dim"
    names["attention.temperature_scale"] = "rope.scaling_beta"
    own = {new: stated.get(f"mistral3.{old}") for old, new in names.items()}
    return dict.fromkeys(names) | own | {"rope.scaling.mscale": 1.0}


GEMMA3 = {"keys": NO_ROPE | {"rope.global.freq_base": 1e3, "rope.local.freq_base": 1e4, "rope.scaling.factor": 8.0}}
GPT_OSS = {
    "architecture": "gptoss",
    "keys": {"expert_feed_forward_length": None, "rope.scaling.type": None},
    "renamed": {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
}
DELTA_NET = {
    "keys": {"ssm.v_head_reordered": True, "rope.mrope_interleaved": True, "rope.dimension_sections": [1, 1, 0]},
    "renamed": {"ssm_dt.bias": "ssm_dt"},
    "more": MEDIA,
}
BLOBS = {
    "gemma3": GEMMA3 | {"more": MEDIA},
    "gemma4": {"more": MEDIA},
    "gemma4-experts": {"renamed": {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}},
    "gpt_oss": GPT_OSS,
    "lfm2": {"keys": {"feed_forward_length": 12_288}, "renamed": {"token_embd_norm": "output_norm"}},
    "olmo3": {
        "architecture": "olmo3",
        "keys": {"rope.scaling.yarn_attn_factor": None, "rope.scaling.attn_factor": 1.2},
    },
    "lfm2_moe": {"renamed": {"token_embd_norm": "output_norm"}},
    "ministral3": {"keys": ministrals_keys(), "more": MEDIA},
    "mistral-small": {"keys": {"rope.scaling.type": "", "rope.scaling.beta_fast": 0.0}, "more": MEDIA},
    "nemotron_h": {
        "keys": {"moe_latent_size": None},
        "renamed": {"latent_down": "latent_in", "latent_up": "latent_out"},
    },
    "qwen3_next": {"renamed": {"ssm_dt.bias": "ssm_dt"}},
    "qwen3_vl": {"keys": {"rope.dimension_sections": None}, "more": MEDIA},
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET,
}


@pytest.mark.parametrize("name", BLOBS)
def test_blob_gives_transformers_logits_for_its_original(name, tmp_path):
    logits = our_logits(load(write_blob(tmp_path / "sha256-0", name, **BLOBS[name])), TOKENS)
    assert_close(logits[-SCORED:], load_file(FOLDER / "logits.safetensors")[name])


@pytest.mark.parametrize(("context", "factor"), [(32_768, None), (131_072, 8.0)], ids=["as in 1B", "as from 4B"])
def test_what_a_gemma_3_lacks_is_as_in_the_published_configs(tmp_path, context, factor):
    lacking = NO_ROPE | {"context_length": context, "attention.layer_norm_rms_epsilon": None}
    published = {"rope.freq_base": 1e6, "rope.scaling.factor": factor, "attention.layer_norm_rms_epsilon": 1e-6}
    blob = write_blob(tmp_path / "blob", "gemma3", keys=lacking, more=MEDIA)
    whole = write_blob(tmp_path / "whole.gguf", "gemma3", keys=lacking | published)
    assert torch.equal(our_logits(load(blob), TOKENS), our_logits(load(whole), TOKENS))


@pytest.mark.parametrize(("layers", "cap"), [(26, None), (32, 30)], ids=["Gemma 3 1B", "another model"])
def test_cap_on_the_logits_that_ollama_gave_gemma_3_by_mistake_is_dropped(tmp_path, layers, cap):
    keys = {"block_count": layers, "final_logit_softcapping": 30.0, "attention.sliding_window_pattern": None}
    blob = write_blob(tmp_path / "blob", "gemma3", keys=GEMMA3["keys"] | keys)
    assert Checkpoint.open(blob).config["final_logit_softcapping"] == cap


def test_gemma_3_without_a_template_gets_its_own_turns_and_end_tokens(tmp_path):
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>", "\u2581", "a", "<stop>"]
    vocabulary = {"model": "llama", "tokens": tokens, "scores": [0.0] * 9, "token_type": [3] * 6 + [1, 1, 3]}
    vocabulary |= {"bos_token_id": 2, "eos_token_id": 1, "eos_token_ids": [1, 8], "add_padding_token": False}
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    checkpoint = Checkpoint.open(write_blob(tmp_path / "blob", "gemma3", keys=keys))
    tokenizer = checkpoint.gguf.load_tokenizer()
    roles = "system", "user", "assistant", "user"
    chat = [{"role": role, "content": text} for role, text in zip(roles, ("S", "Q ", "A", "R"), strict=True)]
    assert tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) == (
        "<bos><start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
        "<start_of_turn>user\nR<end_of_turn>\n<start_of_turn>model\n"
    )
    assert tokenizer.encode("a a") == [2, 7, 6, 7]
    assert checkpoint.eos_tokens == {1, 5, 8}


@pytest.mark.parametrize(
    ("name", "stated", "meant"),
    [
        ("gpt_oss", {"pre": "default"}, {"pre": "gpt-4o"}),
        ("lfm2", {}, {"pre": "lfm2"}),
        ("gemma4", {"model": "llama", "pre": "gemma4"}, {"model": "gemma4"}),
        ("llama", {"tokens": ["a"] * 128_009 + ["<|eot_id|>"]}, {"pre": "llama-bpe"}),
    ],
)
def test_tokenizer_that_is_misnamed_is_the_familys(tmp_path, name, stated, meant):
    changes = BLOBS.get(name, {})
    keys = changes.get("keys", {}) | {f"tokenizer.ggml.{key}": value for key, value in stated.items()}
    metadata = Checkpoint.open(write_blob(tmp_path / "blob", name, **changes | {"keys": keys})).gguf.read_metadata()
    assert {key: metadata.get(f"tokenizer.ggml.{key}") for key in meant} == meant


def test_multi_token_module_under_ollamas_names_has_the_same_weights(tmp_path):
    """Its norms are stored without the 1 that is added to the model's own."""
    names = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    renamed = {f"blk.2.nextn.{old}": f"mtp.{new}" for old, new in (names | {"shared_head_norm": "norm"}).items()}
    blob = write_blob(
        *(tmp_path / "blob", "qwen3_5"),
        keys={"block_count": 2, "nextn_predict_layers": None, "attention.head_count_kv": [0, 2]},
        renamed=renamed | {r"^blk\.2\.": "mtp.layers.0."},
        edit=lambda name, tensor: tensor - 1 if name.startswith("mtp.") and "norm" in name else tensor,
    )
    load(blob)
    ours, usual = (open_tensors(Checkpoint.open(path), torch.float32) for path in (blob, FOLDER / "qwen3_5.gguf"))
    shapes = {"fc": (24, 48), "pre_fc_norm_hidden": (24,), "layers.0.input_layernorm": (24,)}
    for name, shape in (shapes | {"layers.0.mlp.up_proj": (16, 24), "layers.0.self_attn.k_norm": (16,)}).items():
        parts = [Part(f"mtp.{name}.weight", shape, (range(shape[0]),))]
        assert ours.holds(parts[0].name)
        assert torch.equal(ours.read(parts)[0], usual.read(parts)[0].float())


def test_tensor_for_arithmetic_that_we_lack_is_refused_before_any_packing(tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.runtime.loader._Packer._pack", lambda *_: pytest.fail("A matrix was packed."))
    with pytest.raises(ModelError, match=r"holds the tensor dense\.0\.weight"):  # as EmbeddingGemma's blob does
        load(write_blob(tmp_path / "blob", "gemma3", more={"dense.0.weight": np.ones((2, 3), np.float32)}))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_5", {"keys": {"ssm.v_head_reordered": False}}, "ssm.v_head_reordered"),
        ("olmo3", {"architecture": "olmo3", "keys": {"rope.freq_base": 0.0}}, r"lacks olmo2\.rope\.freq_base"),
        ("gpt_oss", GPT_OSS | {"keys": {"rope.scaling.factor": 0.0}}, r"lacks gpt-oss\.rope\.scaling\.factor"),
        # The first blobs of gpt-oss interleave the gate with the up projection.
        ("gpt_oss", GPT_OSS | {"renamed": {"ffn_gate_exps": "ffn_gate_up_exps"}}, "expert_feed_forward_length"),
    ],
)
def test_blob_whose_arithmetic_is_not_known_is_refused(tmp_path, name, changes, message):
    with pytest.raises(ModelError, match=message):
        Checkpoint.open(write_blob(tmp_path / "blob", name, **changes))
