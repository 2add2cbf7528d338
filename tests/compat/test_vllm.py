"""An argument of vLLM means the same in Python and as a flag."""

import logging

import pytest

from forerun import InputError
from forerun.cli.vllm_flags import translate
from forerun.compat.vllm import engine_config
from forerun.config import EngineConfig


@pytest.mark.parametrize(
    ("name", "value", "flags"),
    [
        ("cpu_offload_gb", 8, "--cpu-offload-gb 8"),
        ("speculative_disable_by_batch_size", 4, "--speculative_disable_by_batch_size=4"),
        ("use_v2_block_manager", True, "--use-v2-block-manager"),
        ("enable_chunked_prefill", False, "--no-enable-chunked-prefill"),
        ("task", "generate", "--task generate"),
        ("data_parallel_size", 1, "-dp 1"),
    ],
)
def test_an_argument_without_effect_is_dropped_with_a_notice_in_both(caplog, capsys, name, value, flags):
    with caplog.at_level(logging.INFO, "forerun"):
        assert engine_config(model="m", **{name: value}) == EngineConfig(model="m")
    assert name in caplog.text
    assert translate(["m", *flags.split()]) == ["m"]
    assert f"--{name.replace('_', '-')} has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value", "flags"),
    [
        ("task", "classify", "--task classify"),
        ("pipeline_parallel_size", 2, "-pp 2"),
    ],
)
def test_a_value_that_cannot_be_obeyed_is_refused_in_both(name, value, flags):
    with pytest.raises(InputError, match=f"{name} must be"):
        engine_config(model="m", **{name: value})
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')} must be"):
        translate(["m", *flags.split()])


def test_only_the_server_takes_the_flags_of_an_encoder():
    assert translate(["m", "--runner", "pooling", "--task", "embed"]) == ["m"]
    with pytest.raises(InputError, match="runner must be"):
        engine_config(model="m", runner="pooling")
