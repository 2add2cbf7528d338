import json
from pathlib import Path

import pytest

from forerun.engine import Engine
from tests.cli.conftest import forerun as forerun


@pytest.fixture
def run(forerun, tiny_target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(input, output, *flags, model=tiny_target):
        return forerun("generate", model, "--input", input, "--output", output, *flags)

    return run


@pytest.fixture
def asked(monkeypatch):
    """The prompt's text and the settings of each request that reaches an engine."""
    requests, start = [], Engine.start

    def recording(engine, started):
        for first in (request.admissions[0] for request in started):
            requests.append((engine.tokenizer.decode(first.tokens, skip_special_tokens=False), first.params))
        start(engine, started)

    monkeypatch.setattr(Engine, "start", recording)
    return requests


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(name, key):
    return {record[key]: record for record in map(json.loads, Path(name).read_text().splitlines())}


def keep_lines(name, count):
    """As if the job had been killed."""
    kept = b"".join(Path(name).read_bytes().splitlines(keepends=True)[:count])
    Path(name).write_bytes(kept)
    return kept


def request(identity, body, url="/v1/chat/completions"):
    return {"custom_id": identity, "method": "POST", "url": url, "body": body}
