import json
import shutil

import pytest

from tests.server.process import running_server
from tests.server.scripted import scripted_server

KEY = "a-test-key"


@pytest.fixture(scope="session")
def server(tiny_target, tiny_drafter, tmp_path_factory):
    """One real process, started as a vLLM user would start it. Its fixed tree makes it guess at every step."""
    folder = shutil.copytree(tiny_target, tmp_path_factory.mktemp("served") / "model")
    settings = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").write_text(json.dumps(settings | {"top_k": 40, "max_new_tokens": 24}))
    flags = [
        "--served-model-name",
        "tiny",
        "alias",
        "--speculative_model",
        tiny_drafter,
        "--trust-remote-code",
        "-tp",
        "1",
    ]
    flags += ["--speculative-config", '{"shape": [2, 1, 1]}', "--max-num-seqs", "8"]
    with running_server(folder, *flags, key=KEY, log=folder.parent / "log") as process:
        yield process


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture
def scripted(tiny_target):
    with scripted_server(tiny_target) as server:
        yield server
