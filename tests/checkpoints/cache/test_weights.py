"""A model from the cache against one that was packed with the cache turned off."""

import gc
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from forerun import LLM, SamplingParams
from forerun.checkpoints.cache import keys
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.ops.cpu import CpuOps, backend, instruction_sets
from forerun.runtime.loader import load_parameters
from forerun.runtime.spec import Storages, read_spec
from tests.checkpoints.gguf.writing import write_gguf
from tests.checkpoints.quantized.test_formats import write_model as write_quantized
from tests.checkpoints.test_lora import QUERY, random, write_adapter
from tests.oracle import load, our_logits
from tests.tiny import write_tiny_model

CONVERTED = Path(__file__).parents[1] / "gguf" / "converted"
TOKENS = list(range(3, 23))
FACTORS = {f"{QUERY}.lora_A.weight": random(4, 64), f"{QUERY}.lora_B.weight": random(64, 4)}


def logits(model, isa=None, **options):
    return our_logits(load(model, CpuOps(isa), **options), TOKENS)


def uncached(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_PACKED_GB", "0")
        return logits(model, **options)


@pytest.fixture
def packs(monkeypatch):
    """Gains an item whenever a matrix is packed."""
    calls, pack = [], CpuOps.pack
    monkeypatch.setattr(CpuOps, "pack", lambda *arguments: calls.append(1) or pack(*arguments))
    return calls


def mixed_formats(folder):
    """The keys alone stay floats, so that one matrix has pieces in two formats."""
    name = "model.layers.0.self_attn.k_proj."

    def edit(tensors):
        return {key: each for key, each in tensors.items() if name not in key} | {f"{name}weight": random(64, 64)}

    return write_quantized(folder, "awq", edit=edit, modules_to_not_convert=["k_proj"])


SOURCES = {
    "bfloat16": (write_tiny_model, {"dtype": "bfloat16"}),
    "int4": (write_tiny_model, {"quantization": "int4"}),
    "biases and a tied table": (lambda folder: write_tiny_model(folder, "gpt2"), {"quantization": "int8"}),
    "adapter": (lambda folder: write_adapter(folder / "lora", write_tiny_model(folder), FACTORS), {}),
    "GGUF": (lambda folder: write_gguf(folder / "model.gguf", write_tiny_model(folder), Type.Q4_1), {}),
    "experts": (lambda folder: CONVERTED / "gpt_oss.gguf", {}),
    "reordered columns": (lambda folder: write_quantized(folder, "gptq-scattered"), {}),
    "two formats in a matrix": (mixed_formats, {}),
}


@pytest.mark.parametrize("source", SOURCES)
def test_second_start_packs_nothing_and_gives_the_same_bits(tmp_path, packs, caplog, source):
    write, options = SOURCES[source]
    path = write(tmp_path / "model")
    expected = uncached(path, **options)
    assert torch.equal(logits(path, **options), expected)
    packs.clear()
    model = load(path, CpuOps(), **options)
    assert torch.equal(our_logits(model, TOKENS), expected)
    assert not packs
    assert not caplog.records
    assert (model.embeddings is model.output) == bool(model.spec.output.tied_to)


def test_each_setting_that_changes_the_bytes_has_an_entry_of_its_own(tiny_target, cache):
    settings = [{}, {"dtype": "float16"}, {"quantization": "int8"}, {"quantization": "int4"}]
    settings += [{"isa": isa} for isa in instruction_sets()[1:]]
    for options in settings:
        assert torch.equal(logits(tiny_target, **options), uncached(tiny_target, **options))
    assert len(list(cache.glob("*.packed"))) == len(settings)


def test_each_rank_finds_its_own_part(tiny_target, packs):
    checkpoint, ops = Checkpoint.open(tiny_target), CpuOps()

    def part(rank):
        matrices = load_parameters(
            checkpoint, read_spec(checkpoint).part(rank, 2), ops, Storages.of("float32")
        ).matrices
        return [array.tobytes() for matrix in matrices.values() for array in ops.export(matrix)[1]]

    first = [part(0), part(1)]
    packs.clear()
    assert [part(0), part(1)] == first
    assert first[0] != first[1]
    assert not packs


@pytest.mark.parametrize(("module", "name"), [(backend, "_BUILD"), (keys, "_CODE")])
def test_another_build_packs_anew(tiny_target, monkeypatch, packs, module, name):
    logits(tiny_target)
    packs.clear()
    monkeypatch.setattr(module, name, "another")
    logits(tiny_target)
    assert packs


def test_one_weight_changed_in_place_is_seen_though_the_files_time_is_set_back(tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    path, before = folder / "model.safetensors", logits(folder)
    status, data = path.stat(), path.read_bytes()
    with open(path, "r+b") as file:
        file.seek(data.index(load_file(path)[f"{QUERY}.weight"].numpy().tobytes()))
        file.write(bytes(4))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert torch.equal(logits(folder), uncached(folder))
    assert not torch.equal(logits(folder), before)


def test_adapter_and_its_scale_count(tiny_target, tmp_path):
    base, adapter = logits(tiny_target), write_adapter(tmp_path / "lora", tiny_target, FACTORS)
    weak, path = logits(adapter), adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 32}))
    assert torch.equal(logits(adapter), uncached(adapter))
    assert not torch.equal(weak, base)
    assert not torch.equal(weak, logits(adapter))


def test_second_start_gives_the_same_warning_of_unused_tensors(tmp_path, caplog):
    path = write_tiny_model(tmp_path / "model") / "model.safetensors"
    save_file(load_file(path) | {"stray.weight": random(2, 2)}, path)
    for _ in range(2):
        logits(path.parent)
    first, second = caplog.messages
    assert first == second
    assert "1 tensors" in first


def test_cache_that_cannot_be_written_costs_one_notice_and_no_second_packing(tiny_target, cache, packs, caplog):
    expected, count = uncached(tiny_target), len(packs)
    cache.parent.write_text("a file where the folder should be")
    assert torch.equal(logits(tiny_target), expected)
    assert len(packs) == 2 * count
    (notice,) = caplog.messages
    assert str(cache) in notice


@pytest.mark.skipif(sys.platform != "linux", reason="psutil lists mappings only there")
def test_weights_are_the_files_pages_and_outlive_it_until_the_model_is_dropped(tiny_target, cache):
    def mapped():
        return [each for each in psutil.Process().memory_maps() if str(cache) in each.path]

    model = load(tiny_target, CpuOps())
    (mapping,) = mapped()
    assert mapping.rss >= model.nbytes
    assert mapping.anonymous == 0
    shutil.rmtree(cache)
    gc.collect()
    assert torch.equal(our_logits(model, TOKENS), uncached(tiny_target))
    del model
    gc.collect()
    assert not mapped()


@pytest.mark.slow
def test_another_process_writes_the_same_text_from_the_cache_alone(tiny_target, tiny_drafter, monkeypatch):
    # A tokenizer that an earlier test left alive would be reused, and never written to this test's cache.
    monkeypatch.setattr("forerun.checkpoints.cache.tokenizer._in_use", {})
    script = """
import sys
from forerun import LLM, SamplingParams
from forerun.ops.cpu import CpuOps
CpuOps.pack = None
llm = LLM(sys.argv[1], speculative_model=sys.argv[2])
(output,) = llm.chat([{"role": "user", "content": "the cat"}], SamplingParams(seed=1, max_tokens=20, ignore_eos=True))
print(output.outputs[0].token_ids)
assert "transformers" not in sys.modules, "seconds of imports are back on the way to a first token"
"""
    with LLM(tiny_target, speculative_model=str(tiny_drafter)) as llm:
        params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
        (output,) = llm.chat([{"role": "user", "content": "the cat"}], params)
    printed = subprocess.check_output([sys.executable, "-c", script, tiny_target, tiny_drafter], text=True)
    assert printed == f"{output.outputs[0].token_ids}\n"
