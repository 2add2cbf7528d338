import dataclasses
import json
import logging
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from forerun import InputError, SamplingParams, StructuredOutputsParams
from forerun.compat.vllm import engine_config
from forerun.config import SpeculationConfig
from forerun.config.sampling import checked_copy


def engine(**arguments):
    return engine_config(**{"model": "some/model", **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"temperature": -0.1}, "temperature must be at least 0"),
        ({"temperature": float("nan")}, "temperature must be a finite number"),
        ({"temperature": 10**400}, "temperature must be a finite number"),
        ({"temperature": "0.7"}, "temperature must be a number"),
        ({"top_p": 0}, "top_p must be above 0 and at most 1"),
        ({"top_k": -2}, "top_k"),
        ({"n": True}, "n must be a whole number"),
        ({"n": 10**5000}, "n must be at least 1 and at most 1,024"),
        ({"seed": 1.5}, "seed"),
        ({"ignore_eos": 1}, "ignore_eos must be true or false"),
        ({"max_tokens": 0}, "prompt_logprobs"),
        ({"min_tokens": 17}, r"min_tokens \(17\) must not exceed max_tokens \(16\)"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop": "a" * 4097}, "longer than 4,096"),
        ({"stop": ["a", 1]}, "Each entry of stop must be text"),
        ({"stop": ["a"] * 257}, "at most 256"),
        ({"stop": "\ud800"}, "stop must be valid Unicode, with no lone surrogate, not"),
        ({"stop": 1}, "stop must be text or a list or None, not 1"),
        ({"logit_bias": {1: "much"}}, "Each value of logit_bias must be a number, not 'much'"),
        ({"prediction": "a\udfff"}, "lone surrogate"),
        ({"stop_token_ids": [1.0]}, "stop_token_ids"),
        ({"logit_bias": {"the": 1}}, "key of logit_bias"),
        ({"logit_bias": {1: float("nan")}}, "finite"),
        ({"json_schema": {"const": float("nan")}}, "not valid JSON"),
        ({"json_schema": {"const": "\ud800"}}, "not valid JSON"),
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"regex": "a"}, "json_schema": {}}, "only one constraint"),
        ({"structured_outputs": {}}, "none of them"),
        ({"structured_outputs": {"choice": []}}, "choice is empty"),
        ({"structured_outputs": {"choice": "ab"}}, "choice must be a list"),
        ({"structured_outputs": {"json": "[1]"}}, "must be a JSON schema"),
        ({"structured_outputs": {"json": {}, "whitespace_pattern": " "}}, "one layout"),
        ({"best_of": 3, "n": 2}, "best_of must be None or 1, not 3"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"output_kind": 1}, "output_kind must be one of"),
    ],
)
def test_bad_sampling_settings_are_refused_by_name(arguments, message):
    with pytest.raises(InputError, match=message):
        SamplingParams(**arguments)


def test_sampling_settings_take_a_normal_form():
    params = SamplingParams(stop="end", top_k=np.int64(3), temperature=1, logit_bias={"5": -1e9, 6: 2})
    assert (params.stop, params.logit_bias) == (["end"], {5: -100.0, 6: 2.0})
    assert (type(params.top_k), type(params.temperature)) == (int, float)


def test_settings_do_not_change_with_the_lists_they_were_given():
    stops = ["a"]
    params = SamplingParams(stop=stops)
    stops.append("b")
    assert params.stop == ["a"]


def test_sampling_settings_can_be_changed_cloned_and_still_hashed():
    params = SamplingParams(temperature=0)
    assert {params: "found"}[SamplingParams(temperature=0.0)] == "found"
    params.stop, params.structured_outputs = ["a"], StructuredOutputsParams(choice=["b"])
    clone = params.clone()
    params.stop.append("c")
    params.structured_outputs.choice.append("d")
    assert clone == SamplingParams(temperature=0, stop="a", structured_outputs={"choice": ["b"]}) != params
    assert SamplingParams(**json.loads(json.dumps(dataclasses.asdict(clone)))) == clone
    with pytest.raises(InputError, match="Did you mean 'max_tokens'"):
        params.max_token = 5


def test_subclasses_of_sampling_settings_are_cloned_as_they_are():
    @dataclasses.dataclass
    class Tagged(SamplingParams):
        tag: str = ""

        def __post_init__(self):
            super().__post_init__()
            self.tag += "!"

    class Greedy(SamplingParams):
        def __init__(self):
            super().__init__(temperature=0)
            self.note = "mine"

    tagged = Tagged("a", stop="b").clone()
    assert (tagged.tag, tagged.stop) == ("a!", ["b"])
    greedy = Greedy().clone()
    assert (greedy.temperature, greedy.note) == (0, "mine")


def test_a_requests_copy_is_checked_and_frozen():
    params = SamplingParams()
    params.top_p = 2
    with pytest.raises(InputError, match="top_p must be above 0 and at most 1"):
        checked_copy(params)
    with pytest.raises(dataclasses.FrozenInstanceError):
        checked_copy(SamplingParams()).top_p = 0.5


def test_an_empty_stop_string_stops_nothing():
    assert [SamplingParams(stop=stop).stop for stop in ("", [""], ["", "a"])] == [None, None, ["a"]]


def test_a_choice_is_greedy_unless_a_temperature_is_given():
    choice = StructuredOutputsParams(choice=["a", "b"])
    assigned = SamplingParams()
    assigned.structured_outputs = choice
    for params in (SamplingParams(structured_outputs=choice), assigned.clone(), dataclasses.replace(assigned, n=2)):
        assert checked_copy(params).temperature == 0
    assert checked_copy(SamplingParams(structured_outputs=choice, temperature=1.0)).temperature == 1
    assert checked_copy(SamplingParams(structured_outputs={"regex": "a|b"})).temperature == 1


def test_any_memory_for_learning_asks_for_it_even_the_default_amount():
    config = engine(learn_memory_gb=2)
    assert (config.learns, config.speculation.model, config.learning_bytes) == (True, "[self]", 2_000_000_000)
    assert not engine().learns


def test_vllms_sampling_settings_are_taken_where_they_change_nothing():
    idle = {"best_of": 2, "bad_words": [], "logits_processors": None, "detokenize": False}
    assert SamplingParams(n=2, **idle) == SamplingParams(n=2, best_of=1) == SamplingParams(n=2)


def test_settings_survive_pickling_and_replacing():
    config = engine(speculative_config={"shape": [2, 1]})
    assert pickle.loads(pickle.dumps(config)).speculation.shape == (2, 1)
    assert dataclasses.replace(config, speculative_config=None).speculation.shape is None
    assert pickle.loads(pickle.dumps(SamplingParams(stop="a"))) == SamplingParams(stop=["a"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": ""}, "model is empty"),
        ({"speculative_modle": None}, "Did you mean 'speculative_model'"),
        ({"dtype": "int8"}, "dtype must be one of 'auto'"),
        ({"quantization": "awq"}, "'int8', 'int4'"),
        ({"gpu_memory_utilization": 1.5}, "at most 1"),
        ({"pipeline_parallel_size": 2}, "tensor_parallel_size alone"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype must be one of 'auto', 'int8'"),
        ({"hf_token": "hf_a b"}, "^hf_token must be a Hugging Face token, which is one word of ASCII. Copy it again.$"),
        ({"hf_overrides": print}, "hf_overrides must be a dictionary"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"enforce_eager": "yes"}, "true or false"),
        ({"speculative_model": "[self]", "speculative_config": {"revision": "main"}}, "has no draft model"),
        ({"speculative_model": None, "num_speculative_tokens": 3}, "speculation is off"),
        ({"speculative_model": "none", "speculative_config": {"lookup": True}}, "speculation is off"),
        ({"speculative_model": None, "speculative_config": {"model": "a"}}, "Give only one"),
        ({"speculative_model": "a", "speculative_config": {"method": "ngram"}}, "does not go with"),
        ({"num_speculative_tokens": 3, "speculative_config": {"num_speculative_tokens": 4}}, "Give only one"),
        ({"speculative_model": "[ngram]", "speculative_model_quantization": "int8"}, "no draft model"),
        ({"speculative_config": {"method": "medusa"}}, "method must be"),
        ({"speculative_model": "self", "speculative_config": {"method": "mtp"}}, "does not go with"),
        ({"speculative_config": {"shap": [1]}}, "Did you mean 'shape'"),
        ({"speculative_config": {"shape": "chain"}}, "needs its length"),
        ({"speculative_config": {"shape": [2, 0]}}, "at least 1"),
        ({"speculative_config": {"shape": [2, 2, 2, 2, 2, 1]}}, "more than 62"),
        ({"speculative_config": {"shape": [1, 1], "num_speculative_tokens": 1}}, "2 deep"),
        ({"speculative_config": {"prompt_lookup_min": 3, "prompt_lookup_max": 2}}, "must not exceed"),
        ({"speculative_config": {"lookup": False, "prompt_lookup_max": 2}}, "lookup is false"),
        ({"ngram_prompt_lookup_max": 3, "speculative_config": {"prompt_lookup_max": 2}}, "differ"),
    ],
)
def test_bad_engine_settings_are_refused_by_name(arguments, message):
    with pytest.raises(InputError, match=message):
        engine(**arguments)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, {"model": "auto"}),
        ({"speculative_model": "none"}, {"model": None}),
        ({"speculative_model": Path("draft"), "speculative_max_model_len": 9}, {"model": "draft", "max_model_len": 9}),
        ({"speculative_config": {"method": "draft_model", "model": "a"}}, {"model": "a"}),
        ({"speculative_config": {"method": "qwen3_next_mtp"}}, {"model": "auto", "method": "mtp"}),
        ({"speculative_model": "[ngram]", "ngram_prompt_lookup_max": 3}, {"model": "[ngram]", "prompt_lookup_max": 3}),
        (
            {"speculative_config": {"method": "ngram", "prompt_lookup_min": 5}},
            {"model": "[ngram]", "prompt_lookup_min": 5, "prompt_lookup_max": 5},
        ),
        (
            {"num_speculative_tokens": 3, "speculative_config": {"shape": "chain"}},
            {"num_speculative_tokens": 3, "shape": (1, 1, 1)},
        ),
        ({"speculative_config": {"shape": [2, 2, 2, 2, 2]}}, {"shape": (2, 2, 2, 2, 2)}),
    ],
)
def test_flat_arguments_and_the_dictionary_merge(arguments, expected):
    assert engine(**arguments).speculation == SpeculationConfig(**expected)


@pytest.mark.parametrize(
    ("given", "length"), [("32k", 32_000), ("32K", 32_768), ("25.6k", 25_600), ("90", 90), (-1, None), ("auto", None)]
)
def test_a_length_may_be_spelled_as_in_vllm(given, length):
    assert engine(max_model_len=given).max_model_len == length


def test_harmless_vllm_arguments_get_one_notice(caplog):
    with caplog.at_level(logging.INFO, "forerun"):
        config = engine(dtype="half", trust_remote_code=True, swap_space=4, pipeline_parallel_size=1)
    assert config == engine(dtype="float16")
    [notice] = caplog.messages
    assert all(name in notice for name in ("trust_remote_code", "swap_space", "pipeline_parallel_size"))


def test_a_bad_argument_is_refused_before_torch_or_transformers_is_imported():
    script = (
        "import sys, forerun\n"
        "try: forerun.LLM('some/model', dtype='int3')\n"
        "except forerun.InputError: print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
