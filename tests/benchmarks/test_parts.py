"""Each part measures a tiny model, and its tables show what it measured."""

import dataclasses
import json

import pytest

from benchmarks import pages
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.parts import PARTS, earlier_answers, headline, host_time, quantized, qwen4, restart, start
from benchmarks.record import Record, hardware_here
from benchmarks.settings import Settings
from benchmarks.tables import MISSING
from benchmarks.timing import differing, prompts_by_repeat
from forerun.bench import Reply, Run
from forerun.errors import GenerationError, InputError
from tests.benchmarks import llama_cpp_mock
from tests.checkpoints.gguf.writing import write_gguf
from tests.tiny import write_tiny_model

TINY_QWEN4 = {
    **{"vocab_size": 512, "eos_token_id": 1, "hidden_size": 64, "num_attention_heads": 2, "head_dim": 32},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    **{"hc_lowrank": 32, "ple_embed_dim": 64},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With no stop token, so that every answer has a speed."""
    folder = tmp_path_factory.mktemp("model")
    return write_tiny_model(folder, max_position_embeddings=4352, eos_token_id=0)


@pytest.fixture
def settings(model, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    rows = [{"task": task, "prompt": f"{task} {number}, " * 40} for task in ("code", "math") for number in (1, 2)]
    prompts.write_text("\n".join(map(json.dumps, rows)))
    mock = llama_cpp_mock.install(tmp_path / "llama.cpp", write_gguf(tmp_path / "tiny.gguf", model))
    return Settings(prompts, 6, 2, LlamaCpp.find(mock, tmp_path / "gguf"), tmp_path / "scratch")


@pytest.fixture(autouse=True)
def smaller(monkeypatch):
    """test_command.py has the new processes, which take seconds each."""
    for module in (start, restart):
        monkeypatch.setattr(module, "in_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr("forerun.bench.machine._PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(restart, "PROMPT", 200)
    monkeypatch.setattr(host_time, "_ROUNDS_PER_REPEAT", 1)
    monkeypatch.setattr(earlier_answers, "TOKENS", 6)
    monkeypatch.setattr(qwen4, "CONFIG", qwen4.CONFIG | TINY_QWEN4)
    monkeypatch.setattr(qwen4, "HEAD_ROWS", 101)
    monkeypatch.setattr(qwen4, "ROW_WIDTH", 4)


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.name)
def test_a_part_leaves_no_figure_of_its_tables_unmeasured(part, settings, model, tmp_path):
    by_variant = {unit.variant: unit for unit in part.units}  # Units of one variant differ only in their model.
    figures = {variant: unit.measure(settings, str(model)) for variant, unit in by_variant.items()}
    parts = {part.name: {unit.name: figures[unit.variant] for unit in part.units}}
    Record(hardware_here(), settings.described(), parts).write(tmp_path / "figures.json")
    record = Record.read(tmp_path / "figures.json")
    for name in part.tables:
        assert MISSING in pages.blocks(Record())[name]
        assert MISSING not in pages.blocks(record)[name]
    assert (MISSING not in pages.chart(record)) == (part is headline.PART)
    assert not any(settings.scratch.glob("*"))


def test_llama_cpps_fastest_setting_goes_on_and_is_asked_no_prompt_twice(settings, model, tmp_path):
    figures = headline.measure(settings, str(model), bits=4)
    assert (figures["weights"], figures["llama_cpp"]["setting"]) == ("Q4_K_M", llama_cpp_mock.FASTEST)
    assert (figures["answers"], figures["differing"], len(figures["over_llama_cpp"]["by_repeat"])) == (4, 0, 2)
    asked = [(setting, prompt[:6]) for setting, prompt in llama_cpp_mock.questions(tmp_path / "llama.cpp")]
    later = [("ngram-simple", prompt) for prompt in ("code 1", "code 2", "math 1", "math 2")]
    assert sorted(asked) == [("ngram-mod", "code 1"), ("ngram-mod", "math 1"), *later]


def test_without_llama_cpp_four_bits_are_int4(settings, model):
    figures = headline.measure(dataclasses.replace(settings, llama_cpp=None), str(model), bits=4)
    assert (figures["weights"], figures["llama_cpp"], figures["over_llama_cpp"]) == ("int4", None, None)


def test_a_file_has_the_perplexity_of_its_checkpoint_beside_that_of_llama_cpp(settings, model):
    checkpoint, file = (quantized.measure(settings, str(model), weights) for weights in ("BF16", "Q8_0"))
    assert file["perplexity"] == pytest.approx(checkpoint["perplexity"], rel=0.01)  # The mock quantizes nothing.
    assert file["llama_cpp_perplexity"] == llama_cpp_mock.PERPLEXITY


def test_a_text_that_leaves_plain_decodings_is_counted():
    def run(mode, tokens):
        return Run(mode, 0, 0, [], [Reply("", len(tokens), 1, 0, 1, 2, token_ids=tokens)])

    runs = [run("plain", [1, 2]), run("default", [1, 2, 3]), run("plain", [1, 2]), run("default", [1, 5, 3])]
    assert differing(runs, "default") == 1


def test_repeats_end_when_the_prompts_do(settings):
    repeats = prompts_by_repeat(dataclasses.replace(settings, repeats=5), "model")
    assert [[row.line for row in rows] for rows in repeats] == [[1, 3], [2, 4]]


def test_a_folder_without_llama_cpp_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no llama-server"):
        LlamaCpp.find(tmp_path, tmp_path)


def test_a_failed_conversion_leaves_no_file_to_be_trusted(settings, model, tmp_path):
    (tmp_path / "llama.cpp/converted").unlink()
    with pytest.raises(GenerationError, match="FileNotFoundError"):
        settings.llama_cpp.file(str(model), "Q4_K_M")
    assert not any(settings.llama_cpp.files.glob("*.gguf"))
