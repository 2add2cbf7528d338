import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.errors import ModelError
from forerun.ops import create_ops
from forerun.runtime.batch import Guess, Segment, build_batch
from forerun.runtime.spec import read_spec
from tests.oracle import TEXT, assert_close, load, load_oracle, new_runner, oracle_logits, our_logits, run_pass
from tests.tiny import FAMILIES, write_tiny_model

ORIGINAL = {"original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "llama-2": ("llama", {"num_key_value_heads": None, "dtype": "float16"}),
    "llama-3": ("llama", {"rope_scaling": LLAMA3, "rope_theta": 5e5, "tie_word_embeddings": True, "dtype": "bfloat16"}),
    "rope-parameters": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    "linear-rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "dynamic-rope": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "yarn-tuned": ("llama", {"rope_scaling": YARN | {"beta_fast": 8, "truncate": False, "attention_factor": 1.3}}),
    "yarn-mscale": ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "head-dim": ("llama", {"head_dim": 48, "num_key_value_heads": 1}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "odd-sizes": ("llama", {"hidden_size": 96, "num_attention_heads": 6, "intermediate_size": 200, "vocab_size": 333}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "mistral-layer-types": ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 16}),
    "qwen2-window-off": ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    "qwen2-late-window": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "qwen3-layer-types": ("qwen3", {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3-bias-tied": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 96, "scale_attn_by_inverse_layer_idx": True}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False}),
}


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.triton)])
def ops(request):
    return request.getfixturevalue("triton_ops") if request.param == "cuda" else create_ops(request.param)


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    family, overrides = VARIANTS[request.param]
    folder = write_tiny_model(tmp_path_factory.mktemp("variant"), family, **overrides)
    return folder, load_oracle(folder)


def test_two_texts_fed_in_chunks_over_scattered_pages_match_transformers(variant, ops):
    folder, oracle = variant
    model = load(folder, ops)
    runner, other = new_runner(model), TEXT[::-1]
    first, second = [], []
    for start, end in [(0, 21), (21, 22), (22, 64), (64, 70)]:
        segments = Segment([9, 2, 14, 0, 5], start, TEXT[start:end]), Segment([1, 8, 3, 15, 7], start, other[start:end])
        logits = run_pass(runner, *segments)
        first.append(logits[: end - start])
        second.append(logits[end - start :])
    assert_close(torch.cat(first), oracle_logits(oracle, TEXT))
    assert_close(torch.cat(second), oracle_logits(oracle, other))


def test_each_node_of_a_tree_gets_the_logits_of_its_own_path(variant, ops):
    folder, oracle = variant
    model = load(folder, ops)
    runner, table, text = new_runner(model), [4, 1, 6], TEXT[:30]
    paths = [(10,), (11,), (10, 12), (11, 13), (10, 14), (11, 13, 15)]
    guesses = [Guess(path[-1], sum(1 << paths.index(path[: n + 1]) for n in range(len(path)))) for path in paths]
    run_pass(runner, Segment(table, 0, text[:-1]))
    logits = run_pass(runner, Segment(table, len(text) - 1, text[-1:], guesses))
    assert_close(logits, torch.stack([oracle_logits(oracle, [*text, *path])[-1] for path in [(), *paths]]))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_layers_run_in_two_ranges_give_the_same_bits_as_in_one(tiny_target, backend):
    model = load(tiny_target, create_ops(backend))
    state, batch = new_runner(model).cache.state, build_batch([Segment(range(5), 0, TEXT)])
    x = model.run_layers(model.rows(model.embeddings, batch.tokens), batch, state, range(1))
    assert not torch.equal(model.logits(x), our_logits(model))
    assert torch.equal(model.logits(model.run_layers(x, batch, state, range(1, 2))), our_logits(model))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("dtype", "quantization", "error"),
    [("float16", None, 0.003), ("bfloat16", None, 0.02), ("float32", "int8", 0.05), ("float32", "int4", 0.3)],
)
def test_smaller_storage_stays_near_the_float32_logits(tmp_path, backend, family, dtype, quantization, error):
    folder = write_tiny_model(tmp_path, family)
    expected = oracle_logits(load_oracle(folder))
    logits = our_logits(load(folder, create_ops(backend), dtype, quantization=quantization))
    assert 1e-5 < (logits - expected).norm() / expected.norm() < error


def test_gpt2_loads_without_the_transformer_prefix_and_with_saved_masks(tmp_path, caplog):
    folder = write_tiny_model(tmp_path, "gpt2")
    expected = oracle_logits(load_oracle(folder))
    path = folder / "model.safetensors"
    tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool)}, path)
    caplog.clear()
    assert_close(our_logits(load(folder)), expected)
    assert not caplog.records


def test_yarn_lengthens_the_context(tmp_path):
    folder = write_tiny_model(tmp_path, "qwen2", max_position_embeddings=128, rope_scaling=YARN)
    assert read_spec(Checkpoint.open(folder)).context == 512


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"model_type": "mamba"}, "architecture 'mamba'.*llama, mistral"),
        ("llama", {"model_type": None}, "model_type.*missing"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act to "gelu"'),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "short_factor.*8 positive numbers"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor.*missing"),
        ("llama", {"rope_scaling": YARN, "rope_theta": 1}, "rope_theta.*other than 1.*it is 1"),
        ("llama", {"rope_parameters": YARN | {"rope_theta": 1.0}}, "rope_theta in rope_parameters.*it is 1.0"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling.*an object"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ("llama", {"hidden_size": None}, "hidden_size.*missing"),
        ("llama", {"num_hidden_layers": "2"}, "num_hidden_layers.*whole number"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads.*at least 1"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads.*divisor"),
        ("llama", {"head_dim": 15}, "head_dim.*even"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps.*positive"),
        ("llama", {"tie_word_embeddings": "no"}, "tie_word_embeddings.*true or false"),
        ("mistral", {"sliding_window": -1}, "sliding_window"),
        ("qwen3", {**WINDOW, "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 5}, "n_head.*divisor"),
    ],
)
def test_config_that_cannot_run_is_refused_without_reading_weights(tmp_path, family, change, message):
    folder = write_tiny_model(tmp_path, family)
    (folder / "model.safetensors").write_bytes(b"")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(ModelError, match=message):
        read_spec(Checkpoint.open(folder))


@pytest.mark.weights
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_weights_match_transformers(name):
    checkpoint = Checkpoint.open(name)
    checkpoint.fetch_weights()
    tokens = AutoTokenizer.from_pretrained(checkpoint.folder).encode(
        "A pass of the target reads every weight once, however many tokens it scores, so a few more are free."
    )
    expected = oracle_logits(load_oracle(checkpoint.folder), tokens)
    for backend in ("reference", "cpu"):
        assert_close(our_logits(load(name, create_ops(backend), "float32"), tokens), expected, tolerance=2e-3)

    # Some instruction sets round the activations to bfloat16, as transformers does with all of them.
    ours = our_logits(load(name, create_ops("cpu"), "bfloat16"), tokens)
    theirs = oracle_logits(load_oracle(checkpoint.folder).bfloat16(), tokens).float()
    assert (ours - expected).norm() < (theirs - expected).norm()
