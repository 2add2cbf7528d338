"""A tokenizer.json is loaded as it is. The tokenizers library, reading that file alone, is the oracle."""

import json
import random

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from tokenizers import pre_tokenizers

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.corrections import tokenization_was_corrected
from forerun.text.tokenizer import Tokenizer
from tests.tiny import write_tiny_model

REAL_MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "allenai/OLMo-2-0425-1B-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "openai-community/gpt2",
]
PIECES = [
    *"0179 \t\n.:",
    "2024",
    "\n\n",
    "\n\n\n",
    "\r\n",
    "    ",
    " the",
    " in",
    "Mix",
    "'S",
    "e\u0301",
    "日本",
    "<|im_end|>",
]


def assert_tokens_are_the_files(ours, folder):
    saved, draw = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json"), random.Random(0)
    for text in ["Steps:\n\n1. Mix", *("".join(draw.choices(PIECES, k=draw.randint(1, 30))) for _ in range(300))]:
        expected = saved.encode(text).ids
        assert ours.encode(text) == ours.hf.encode(text) == expected, repr(text)
        assert ours.decode(expected, False) == saved.decode(expected, False)


def model_of_class(folder, name):
    """Its tokenizer cuts a text at each "n", as no class of transformers does."""
    write_tiny_model(folder)
    saved = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    saved.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("n", "isolated"), saved.pre_tokenizer])
    saved.save(f"{folder}/tokenizer.json")
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": name}))
    return folder


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer", "GemmaTokenizer"])
def test_the_files_rules_hold_whatever_class_the_config_names(tmp_path, name):
    checkpoint = Checkpoint.open(model_of_class(tmp_path, name))
    for _start in ("first", "from the cache"):
        assert_tokens_are_the_files(checkpoint.load_tokenizer(), tmp_path)


def test_roles_that_the_files_leave_to_the_class_are_known(tmp_path):
    write_tiny_model(tmp_path, "gpt2")
    (tmp_path / "tokenizer_config.json").write_text("{}")
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.eos_token == tokenizer.conventions.bos_token == tokenizer.vocabulary()["<|endoftext|>"]


@pytest.mark.parametrize(("name", "corrected"), [("GPT2Tokenizer", True), ("PreTrainedTokenizerFast", False)])
def test_tokenization_counts_as_corrected_where_the_class_gives_other_tokens(tmp_path, name, corrected):
    assert tokenization_was_corrected(Checkpoint.open(model_of_class(tmp_path, name))) == corrected


@pytest.mark.weights
@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_models_get_the_tokens_of_their_files(name):
    folder = snapshot_download(name, allow_patterns=["*config.json", "tokenizer.json", "special_tokens_map.json"])
    assert_tokens_are_the_files(Tokenizer(folder), folder)
