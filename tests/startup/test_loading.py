"""Which drafter is chosen, and what happens when memory is short."""

import json
import logging

import pytest

from forerun import LLM
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.errors import InputError, ModelError
from forerun.runtime.spec import read_spec
from forerun.startup import budget
from forerun.startup.loading import load_worker
from tests.families.cases import config_of
from tests.tiny import CONTEXT, write_tiny_model


@pytest.fixture
def sibling(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "forerun")
    return lambda folder: monkeypatch.setattr("forerun.drafters.model_spec.sibling_of", lambda spec: str(folder))


@pytest.fixture
def memory(monkeypatch):
    """Leaves this many bytes for weights and caches."""
    return lambda free: monkeypatch.setattr(
        "forerun.ops.platform.memory_limit", lambda: (1 << 40, budget._WORKSPACE + free)
    )


@pytest.fixture(scope="module")
def large_drafter(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("large"), intermediate_size=8192)


@pytest.fixture
def general(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "forerun")
    return lambda name: monkeypatch.setattr("forerun.drafters.model_spec.general_drafter_for", lambda *_: str(name))


def test_auto_takes_the_general_drafter_only_if_no_sibling_can_be_had(
    tiny_target, tiny_drafter, large_drafter, tmp_path, sibling, general, caplog
):
    general(large_drafter)
    for folder, expected in (tiny_drafter, "draft model"), (tmp_path, f"general drafter in {large_drafter}"):
        sibling(folder)
        caplog.clear()
        assert LLM(tiny_target).engine.info.drafters.count("model") == 1
        assert f"Speculating with the {expected}" in caplog.text
    assert any("Speculating" in line and str(tmp_path) in line for line in caplog.messages), "why there is no sibling"


@pytest.mark.parametrize("cause", ["There is no room", "nobody/nothing"])
def test_without_room_or_offline_lookup_stands_in_after_one_line(
    tiny_target, large_drafter, general, memory, monkeypatch, caplog, cause
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    general(large_drafter if "room" in cause else cause)
    memory(1_000_000)
    drafters = LLM(tiny_target).engine.info.drafters
    assert "lookup" in drafters and "model" not in drafters
    (line,) = (line for line in caplog.messages if cause in line or "Speculating" in line)
    assert cause in line and "lookup" in line


def test_auto_takes_the_sibling_and_says_so(tiny_target, tiny_drafter, sibling, caplog):
    sibling(tiny_drafter)
    assert {"lookup", "model"} <= set(LLM(tiny_target).engine.info.drafters)
    assert caplog.text.count("Speculating with") == 1
    assert str(tiny_drafter) in caplog.text


def test_auto_goes_on_with_lookup_if_the_sibling_cannot_be_had(tiny_target, tmp_path, sibling, caplog):
    sibling(tmp_path)
    drafters = LLM(tiny_target).engine.info.drafters
    assert "lookup" in drafters and "model" not in drafters
    assert "with lookup" in caplog.text and str(tmp_path) in caplog.text


def test_auto_goes_on_with_lookup_if_the_sibling_fails_while_it_loads(tiny_target, tmp_path, sibling, caplog):
    folder = write_tiny_model(tmp_path)
    (folder / "tokenizer.json").write_text("{")  # which is read only after the target has loaded
    sibling(folder)
    with LLM(tiny_target) as llm:
        assert llm.engine.info.drafters == ("grammar", "lookup")
    assert "Going on without the draft model" in caplog.text


def test_auto_goes_on_with_lookup_if_the_sibling_does_not_fit(tiny_target, large_drafter, sibling, memory, caplog):
    sibling(large_drafter)
    memory(1_000_000)
    assert "model" not in LLM(tiny_target).engine.info.drafters
    assert "without the draft model: There is no room" in caplog.text


def test_a_named_drafter_that_does_not_fit_is_refused(tiny_target, large_drafter, memory):
    memory(1_000_000)
    with pytest.raises(ModelError, match="no room for the draft model"):
        LLM(tiny_target, speculative_model=str(large_drafter))


def test_a_target_that_does_not_fit_is_refused_but_loads_quantized(large_drafter, memory):
    memory(5_000_000)
    with pytest.raises(ModelError, match=r"does not fit.*Quantize"):
        LLM(large_drafter)
    assert LLM(large_drafter, quantization="int8").engine.info.weight_bytes < 5_000_000


def test_auto_goes_on_with_lookup_if_the_sibling_is_damaged(tiny_target, tmp_path, sibling, caplog):
    weights = write_tiny_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    sibling(tmp_path)
    assert "model" not in LLM(tiny_target).engine.info.drafters
    assert "model.safetensors" in caplog.text


def test_auto_does_not_shorten_the_context_to_fit_its_drafter(tiny_target, tiny_drafter, sibling, memory):
    sibling(tiny_drafter)
    memory(900_000)
    assert LLM(tiny_target).engine.info.max_model_len == CONTEXT
    assert LLM(tiny_target, speculative_model=str(tiny_drafter)).engine.info.max_model_len < CONTEXT


@pytest.mark.parametrize("idle", [{"max_children": 2}, {"lookup": True}, {"prompt_lookup_max": 3}])
def test_settings_that_a_fixed_shape_would_ignore_are_refused(tiny_target, idle):
    with pytest.raises(InputError, match="shape fixes the tree"):
        LLM(tiny_target, speculative_config={"model": str(tiny_target), "shape": [1], **idle})


def test_gpt_oss_as_published_runs_in_bfloat16_though_its_config_names_no_type(tmp_path):
    config = config_of("gpt_oss", hidden_size=64, intermediate_size=32, quantization_config={"quant_method": "mxfp4"})
    (tmp_path / "model.safetensors").touch()
    for named, expected in [({}, "bfloat16"), ({"torch_dtype": "float32"}, "float32")]:
        (tmp_path / "config.json").write_text(json.dumps(config | named))
        assert read_spec(Checkpoint.open(tmp_path)).dtype == expected


def test_threads_go_ahead_of_the_environment_variable(tiny_target, monkeypatch):
    monkeypatch.setenv("FORERUN_NUM_THREADS", "2")
    checkpoint = Checkpoint.open(tiny_target)
    config = EngineConfig(model=tiny_target, threads=1, speculative_model=None, backend="cpu")
    assert load_worker(config, checkpoint, checkpoint.load_tokenizer()).runner.model.ops.threads == 1


def test_by_default_the_cache_on_a_cpu_is_no_larger_than_the_weights(tiny_target):
    with LLM(tiny_target, speculative_model=None, device="cpu") as llm:
        info = llm.engine.info
    assert info.max_model_len == CONTEXT and 0.9 * info.weight_bytes < info.cache_bytes < 1.1 * info.weight_bytes
