"""Starts `forerun serve` on loopback and talks to it, with a client too light to take a core from it."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from forerun.cli.options import KEY_VARIABLES

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


@dataclass(frozen=True)
class Served:
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    def send(self, path: str, body: dict[str, Any] | str | None = None) -> closing[http.client.HTTPConnection]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        text = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, text, {"Content-Type": "application/json"})
        return closing(connection)

    def metrics(self) -> dict[str, float]:
        """Each metric, summed over its labels."""
        with self.send("/metrics") as connection:
            text = connection.getresponse().read().decode()
        totals: dict[str, float] = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0.0) + sample.value
        return totals


def events(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    """A stream's chunks. An error, or a stream that breaks off, raises."""
    if response.status != 200:
        raise RuntimeError(f"HTTP {response.status}: {response.read().decode()}")
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise RuntimeError(chunk["error"]["message"])
            yield chunk
    raise RuntimeError("The stream ended without [DONE].")


@contextmanager
def serving(model: str, flags: Sequence[str], setup: str = "") -> Iterator[Served]:
    """`setup` is Python code that the server's process runs first."""
    program = f"{setup}\nfrom forerun.cli import main; main()"
    command = [sys.executable, "-c", program, "serve", model, "--port", "0", *flags]
    environment = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    with (
        tempfile.NamedTemporaryFile(prefix="forerun-", suffix=".log") as sink,
        subprocess.Popen([*command, "--disable-uvicorn-access-log"], stderr=sink, env=environment) as process,
    ):
        log = Path(sink.name)
        try:
            while not (announced := re.search(r"http://127\.0\.0\.1:(\d+)/v1", log.read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield Served(process, int(announced[1]), log)
        finally:
            process.kill()
