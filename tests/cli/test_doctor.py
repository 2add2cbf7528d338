import json
import re
from unittest import mock

import pytest
import torch

from forerun.bench import shapes
from forerun.ops.cuda.platform import CudaPlatform
from forerun.startup.selfcheck import Finding
from tests.families.cases import config_of
from tests.gpu import DEVICE


def test_doctor_names_the_machine_and_the_back_end_and_says_why_there_is_no_gpu(forerun):
    ended = forerun("doctor")
    assert ended.status == 0
    assert f"torch {torch.__version__.partition('+')[0]}" in ended.out
    assert re.search(r"^GPU: +none to use: .+\nBack end: +cpu on cpu$", ended.out, re.MULTILINE)


@pytest.mark.triton
def test_doctor_lists_the_checks_and_fails_if_one_does(forerun, triton_ops, monkeypatch):
    findings = [Finding("matrix products", None), Finding("attention", "it differs")]
    monkeypatch.setattr("forerun.startup.selfcheck.self_check", lambda *_: findings)
    ended = forerun("doctor", "--backend", "cuda", "--device", DEVICE, "--quantization", "int4")
    assert ended.status == 1
    assert re.search(r"int4 weights.*\n +ok +matrix products\n +FAILED +attention: it differs\n", ended.out)


def test_doctor_times_a_shape_and_quotes_no_acceptance(forerun, tiny_target):
    ended = forerun("doctor", "--time", tiny_target)
    assert ended.status == 0
    assert re.search(r"Plain: +[\d.]+ tokens/s.*\nTree: +32 nodes take [\d.]+ ms and one row", ended.out)
    assert re.search(r"Prompt: +64 tokens take [\d.]+ ms.* in PyTorch: \d+% of its speed$", ended.out)
    assert "accept" not in ended.out and "target" not in ended.out.partition("Plain:")[2]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_doctor_times_windows_experts_and_recurrent_state(forerun, tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps(config_of(family)))
    ended = forerun("doctor", "--time", tmp_path)
    assert ended.status == 0 and "32 nodes take" in ended.out


def test_on_a_gpu_the_times_are_held_against_the_targets(forerun, monkeypatch):
    a100 = mock.Mock(memory_clock_rate=1_215_000, memory_bus_width=5120)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: a100)
    bandwidth, tiles = CudaPlatform(torch.device("cuda")).rated_bandwidth(), {"64x64": None, "128x128": "it differs"}
    prompt = shapes.PromptTimes(2048, 0.16, 0.12)
    times = shapes.ShapeTimes("cuda", 512, 15e9, 0.012, 0.010, 0.012, bandwidth, prompt, tiles)
    monkeypatch.setattr(shapes, "time_shape", lambda config: times)
    plain, tree, prompt, kept, dropped = forerun("doctor", "--time", "llama-3-8b").out.splitlines()[-5:]
    assert "80% of the card's 1555 GB/s" in plain and plain.endswith("is met)")
    assert "1.20 times" in tree and tree.endswith("is MISSED)")
    assert "12800 tokens/s" in prompt and "cuBLAS: 75% of its speed" in prompt and prompt.endswith("is met)")
    assert kept.endswith("64x64: the same bits") and dropped.endswith("do without it, since it differs")


@pytest.mark.parametrize(
    "arguments", [("doctor", "--device", "tpu"), ("bench", "llama-3-8b", "--load-format", "dummy")]
)
def test_bad_settings_are_refused_before_anything_is_printed(forerun, arguments):
    ended = forerun(*arguments)
    assert (ended.status, ended.out) == (2, "")
