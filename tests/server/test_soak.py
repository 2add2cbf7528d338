"""A real server with three language models and an embedding model, under a budget that holds two of the three."""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from forerun.config import EngineConfig
from forerun.llm import start_engine
from tests.server.process import running_server, wait_until
from tests.server.scripted import serving
from tests.tiny import write_tiny_model

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
STORY = [{"role": "user", "content": "Tell a story."}]
ASKED = [
    ("/v1/completions", {"prompt": "Once", "max_tokens": 12, "seed": 1, "n": 2}),
    ("/v1/chat/completions", {"messages": STORY, "max_tokens": 12, "seed": 2}),
    ("/v1/chat/completions", {"messages": STORY, "seed": 3, "guided_regex": "[a-z]{3}", "temperature": 1}),
    ("/v1/messages", {"messages": STORY, "max_tokens": 12, "temperature": 0}),
    ("/v1/responses", {"input": STORY, "max_output_tokens": 16, "temperature": 0}),
]


def texts(server, model, path, body):
    status, answer = server.call(path, body | {"model": model})
    assert (status, answer.get("model")) == (200, model), answer
    return re.findall(r'"(?:text|content)": ("(?:[^"\\]|\\.)*")', json.dumps(answer))


def answers_alone(name, config):
    with serving(start_engine(config), name) as server:
        return [texts(server, name, *each) for each in ASKED]


def run_client(server, expected, seed, requests):
    """Mixed requests, of which some are wrong and some are given up: before the model has loaded, or in mid-stream."""
    chance, vectors = random.Random(seed), []
    for _ in range(requests):
        model, turn = chance.choice(list(expected)), chance.randrange(len(ASKED) + 4)
        endless = {"model": model, "prompt": "Once", "max_tokens": 400, "ignore_eos": True, "stream": True}
        if turn < len(ASKED):
            assert texts(server, model, *ASKED[turn]) == expected[model][turn]
        elif turn == len(ASKED):
            server.send("/v1/completions", endless).close()
        elif turn == len(ASKED) + 1:
            with closing(server.send("/v1/completions", endless)) as connection:
                assert connection.getresponse().readline().startswith((b"data:", b":"))
        elif turn == len(ASKED) + 2:
            for name, tokens, status in (model, 10**7, 400), ("embed", 1, 400), ("unlisted", 1, 404), ("lost", 1, 503):
                assert server.call("/v1/completions", {"model": name, "prompt": [tokens]})[0] == status
        else:
            vectors.append(server.client.embeddings.create(model="embed", input="A text.").data[0].embedding)
    return vectors


def soak(server, expected, clients, requests):
    """The server's resident bytes before, at their peak and once all models have left."""
    process = psutil.Process(server.process.pid)
    resident, most_loaded = [process.memory_info().rss], 0
    with ThreadPoolExecutor(clients) as threads:
        runs = [threads.submit(run_client, server, expected, seed, requests) for seed in range(clients)]
        while not all(run.done() for run in runs):
            time.sleep(0.05)
            resident.append(process.memory_info().rss)
            loaded = {card["id"] for card in server.call("/v1/models")[1]["data"] if card["loaded"]}
            most_loaded = max(most_loaded, len(loaded & expected.keys()))
    first, *others = [vector for run in runs for vector in run.result()]
    assert others and all(vector == pytest.approx(first, abs=1e-6) for vector in others)
    wait_until(lambda: not server.metric("forerun:model_reserved_bytes"))
    assert most_loaded == 2 and "to make room" in server.log.read_text() and "Traceback" not in server.log.read_text()
    return resident[0], max(resident), process.memory_info().rss


@pytest.mark.slow
@pytest.mark.weights
def test_mixed_requests_get_a_lone_models_answers_and_the_memory_comes_back(tmp_path):
    pytest.importorskip("sentence_transformers")
    # Each has 100 MB of weights, and reserves a cache of 1.4 GB that it hardly touches.
    wide, pages = {"hidden_size": 512, "intermediate_size": 7680, "num_key_value_heads": 4}, 10_700
    folders = {name: str(write_tiny_model(tmp_path / name, seed=seed, **wide)) for seed, name in enumerate("abc")}
    expected = {name: answers_alone(name, EngineConfig(model=folder)) for name, folder in folders.items()}
    assert expected["a"] != expected["b"] != expected["c"] and all(expected["a"])
    models = [{"model": folders[name], "served-model-name": name, "num-gpu-blocks-override": pages} for name in "abc"]
    models += [{"model": EMBEDDER, "served-model-name": "embed"}]
    models += [{"model": str(tmp_path / "lost"), "served-model-name": "lost"}]
    (file := tmp_path / "models.yaml").write_text(json.dumps({"memory-gb": 5, "idle-timeout": 2, "models": models}))
    with running_server("--config", file, key="key", log=tmp_path / "log") as server:
        before, peak, after = soak(server, expected, clients=3, requests=12)
    assert before + 200e6 < peak < 5e9 and after < before + 90e6
