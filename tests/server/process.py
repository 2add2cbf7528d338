"""A real `forerun serve` process, and ways to talk to a server that the openai package does not offer."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 600


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


class Endpoint:
    def __init__(self, port, key="none"):
        self.port = port
        self.key = key
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0)

    def send(self, path, body=None, **headers):
        """A connection on which the request has gone out. A dictionary is sent as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"} | headers
        connection.request(
            "GET" if body is None else "POST", path, json.dumps(body) if isinstance(body, dict) else body, headers
        )
        return connection

    def call(self, path, body=None, **headers):
        """The status, and the answer as JSON if it is that."""
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.getheader("content-type", "") else text

    def metric(self, name, **labels):
        samples = (
            each for family in text_string_to_metric_families(self.call("/metrics")[1]) for each in family.samples
        )
        values = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
        assert values, f"no metric {name}"
        return sum(values)


@contextmanager
def running_server(*arguments, key, log, prelude=""):
    program = f"{prelude}\nfrom forerun.cli import main; main()"
    command = [sys.executable, "-c", program, "serve", *arguments, "--port", "0"]
    environment = os.environ | {"FORERUN_API_KEY": "", "VLLM_API_KEY": key}
    with log.open("w") as sink, subprocess.Popen(command, stdout=sink, stderr=sink, env=environment) as process:

        def announcement():
            assert process.poll() is None, log.read_text()
            return re.search(r"http://127\.0\.0\.1:(\d+)/v1", log.read_text())

        try:
            endpoint = Endpoint(int(wait_until(announcement)[1]), key)
            endpoint.process, endpoint.log = process, log
            with endpoint.client:
                yield endpoint
        finally:
            process.kill()
