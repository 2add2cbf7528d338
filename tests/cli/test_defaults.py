"""The settings that `generate` and `chat` use where no flag is typed."""

import json
import shutil

import pytest

from forerun.bench.peers.endpoint import Endpoint
from tests.cli.scripted import script
from tests.jobs.conftest import asked as asked
from tests.server.scripted import scripted_server


@pytest.mark.parametrize("command", ["generate", "chat"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (0.6, 20, None)),
        (["--temperature", 1, "--top-k", 0, "--max-tokens", 16], (1.0, 0, 16)),
        (["--choice", "Yes", "--choice", "No"], (0.0, 20, None)),
        (["--choice", "Yes", "--choice", "No", "--temperature", 1], (1.0, 20, None)),
    ],
)
def test_the_models_own_defaults_hold_where_no_flag_is_typed(
    forerun, tiny_target, tmp_path, monkeypatch, asked, command, flags, expected
):
    script(monkeypatch, "Yes")
    model = shutil.copytree(tiny_target, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_k": 20}))
    assert forerun(command, model, *flags, stdin=b"Hi\n").status == 0
    assert [(params.temperature, params.top_k, params.max_tokens) for _, params in asked] == [expected]


@pytest.mark.parametrize(
    ("flags", "expected"), [([], {}), (["--temperature", 1, "--top-k", 0], {"temperature": 1.0, "top_k": -1})]
)
def test_a_server_is_sent_only_the_flags_that_were_typed(forerun, tiny_target, monkeypatch, flags, expected):
    bodies, request = [], Endpoint.request
    monkeypatch.setattr(Endpoint, "request", lambda *arguments: bodies.extend(arguments[2:]) or request(*arguments))
    with scripted_server(tiny_target) as server:
        server.worker.text = "Yes"
        assert forerun("chat", "--url", f"http://127.0.0.1:{server.port}", *flags, stdin=b"Hi\n").out == "Yes\n"
    [body] = bodies
    assert {
        key: body[key] for key in body.keys() - {"model", "user", "messages", "stream", "stream_options"}
    } == expected


@pytest.mark.parametrize("path", ["/llm", "/llm/", "/llm/v1", "/llm/v1/"])
def test_a_server_under_a_root_path_is_found(forerun, tiny_target, path):
    with scripted_server(tiny_target, root_path="/llm") as server:
        server.worker.text = "Yes"
        assert forerun("chat", "--url", f"http://127.0.0.1:{server.port}{path}", stdin=b"Hi\n").out == "Yes\n"
