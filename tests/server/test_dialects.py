"""Requests as the clients of other servers write them."""

import json

import pytest

from forerun.config.structured import Constraint
from tests.server.scripted import scripted_server

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
BODIES = {CHAT: {"messages": [{"role": "user", "content": "a"}]}, COMPLETE: {"prompt": "a"}}
SCHEMA = {"type": "boolean"}


@pytest.fixture(scope="module")
def served(tiny_target):
    with scripted_server(tiny_target, override_generation_config={"max_new_tokens": 9}) as server:
        server.worker.text = "true"
        yield server


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"max_tokens": 3.0, "top_k": 40.0, "n": 2.0}, {"max_tokens": 3, "top_k": 40, "n": 2}),
        ({"seed": 7.0, "stop_token_ids": [5.0, 6]}, {"seed": 7, "stop_token_ids": [5, 6]}),
        ({"max_tokens": -1}, {"max_tokens": None}),
        ({"max_tokens": 5, "max_completion_tokens": -1.0}, {"max_tokens": None}),
        ({"max_completion_tokens": 7}, {"max_tokens": 7}),
        ({"seed": -1}, {"seed": None}),
        ({"repeat_penalty": 1.3, "n_predict": 4}, {"repetition_penalty": 1.3, "max_tokens": 4}),
        ({"repeat_penalty": 1.3, "repetition_penalty": 1.3, "repeat_last_n": -1}, {"repetition_penalty": 1.3}),
        ({"json_schema": SCHEMA}, {"json_schema": SCHEMA}),
        ({"json_schema": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
        ({"grammar": 'root ::= "true"'}, {"constraint": Constraint("grammar", 'root ::= "true"')}),
        ({"regex": "t.*"}, {"constraint": Constraint("regex", "t.*")}),
        ({"guided_choice": ["true"]}, {"constraint": Constraint("choice", ["true"])}),
        ({"no_stop_trim": True}, {"include_stop_str_in_output": True}),
        ({"format": "json"}, {"json_schema": {"type": "object"}}),
        ({"options": {"num_predict": 5, "temperature": 0.5, "num_gpu": 9}}, {"max_tokens": 5, "temperature": 0.5}),
        (
            {"grammar": "", "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "repeat_last_n": 64, "format": ""}
            | {"cache_prompt": True, "keep_alive": "5m", "priority": 1},
            {"max_tokens": 9, "json_schema": None},
        ),
    ],
)
def test_a_field_reaches_the_engine_under_our_name(served, path, fields, settings):
    assert served.call(path, BODIES[path] | fields)[0] == 200
    params = served.worker.admitted[-1].params
    assert repr({name: getattr(params, name) for name in settings}) == repr(settings)


def test_token_ids_may_be_written_as_whole_floats(served):
    assert served.call(COMPLETE, {"prompt": [[5.0, 6]]})[0] == 200
    assert repr(served.worker.admitted[-1].tokens) == "[5, 6]"


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"max_tokens": 3.5}, "max_tokens"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"top_k": True}, "top_k"),
        ({"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "guided_regex"),
        ({"dry_multiplier": 0.8}, "dry_multiplier"),
        ({"think": False}, "think"),
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"max_tokens": 3, "n_predict": 4}, "n_predict"),
        ({"tools": [{"function": {"name": "go"}}]}, "tools"),
    ],
)
def test_a_field_that_cannot_be_obeyed_is_refused_by_name(served, fields, name):
    status, answer = served.call(COMPLETE, BODIES[COMPLETE] | fields)
    assert (status, answer["error"]["param"]) == (400, name)
    assert name in answer["error"]["message"]
