"""Tables of n-gram embeddings, which stay in their files."""

import json
import os
import shutil

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun.checkpoints.ngrams import FileRows, Shard
from forerun.errors import ModelError
from tests.families.cases import build, config_of
from tests.oracle import TEXT, assert_close, load, our_logits

MODULE = "model.layers.0.ple.ple_embedding"
TABLE = f"{MODULE}.ngram_embedding"


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return build(tmp_path_factory.mktemp("qwen4"), config_of("qwen4_exp"))


@pytest.fixture
def edited(case, tmp_path):
    """Gives a copy of the model with other tensors. None leaves one out."""

    def write(changes, **fields):
        shutil.copytree(case.folder, tmp_path, dirs_exist_ok=True)
        tensors = load_file(case.folder / "model.safetensors") | changes
        save_file({name: each for name, each in tensors.items() if each is not None}, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(config_of("qwen4_exp", **fields)))
        return tmp_path

    return write


def shards_of(case):
    return {name: each for name, each in load_file(case.folder / "model.safetensors").items() if TABLE in name}


@pytest.mark.parametrize(
    "fields", [{}, {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128] * 2}}]
)
def test_a_table_in_fp8_is_multiplied_by_its_one_scale(case, edited, fields, caplog):
    codes = {name: (each * 64).to(torch.float8_e4m3fn) for name, each in shards_of(case).items()}
    expected = our_logits(load(edited({name: each.float() / 64 for name, each in codes.items()})))
    assert_close(
        our_logits(load(edited(codes | {f"{TABLE}.weight_scale": torch.tensor([1 / 64])}, **fields))), expected
    )
    assert not caplog.records


def test_the_hashes_are_the_checkpoints_whatever_the_configs_seed(case, edited):
    assert_close(our_logits(load(edited({}, seed=7))), case.logits(tuple(TEXT)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{TABLE}.shard_1.weight": None}, "a part of it is missing"),
        ({f"{TABLE}.shard_0.weight": None}, "lacks the tensor .*ngram_embedding"),
        ({f"{TABLE}.shard_2.weight": torch.zeros(96, 4)}, r"shard_2.* holds \[96, 4\].* rows of 5"),
        ({f"{TABLE}.shard_0.weight": torch.zeros(96, 5, dtype=torch.float8_e4m3fn)}, "one weight_scale"),
        ({f"{MODULE}.layer_multipliers": None}, "lacks the tensor .*layer_multipliers"),
        ({f"{MODULE}.layer_multipliers": torch.ones(3, dtype=torch.bfloat16)}, "3 whole numbers"),
        ({f"{MODULE}.ngram_heads_vocab_sizes": torch.zeros(6, dtype=torch.int64)}, "do not fit"),
    ],
)
def test_a_damaged_table_is_refused_by_name(edited, changes, message):
    with pytest.raises(ModelError, match=message):
        load(edited(changes))


def test_rows_from_all_over_a_large_table_take_no_memory_and_a_cut_file_is_named(tmp_path):
    path, count = tmp_path / "table", 1 << 22
    path.touch()
    os.truncate(path, count * 4096)  # sparse
    rows, before = (
        FileRows([Shard(path, 0, count)], 4096, lambda data: data.view(np.float32)),
        psutil.Process().memory_info(),
    )
    for numbers in np.arange(0, count, 512).reshape(-1, 64):  # 32 MB of them
        assert not rows(numbers).any()
    assert psutil.Process().memory_info().rss - before.rss < 8 << 20
    os.truncate(path, 100)
    with pytest.raises(ModelError, match="table was cut short"):
        rows(np.array([0]))
