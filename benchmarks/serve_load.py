"""Measures a server that it starts on loopback. The prefix cache is off, and the runs of each pair are interleaved.

    python benchmarks/serve_load.py [--model MODEL] [--speculative-model DRAFTER] [--parts load api edit]

load  Throughput with and without speculation at 1, 2, 4 and 16 clients, and whether the seeded texts agree.
api   One streaming client against the Python API. It loads a second copy of the model.
edit  A small edit to a 60-line file, with `prediction` against plain decoding.

It exits with status 1 if texts that should agree do not.
"""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from served import CHAT, Served, events, serving

TEMPERATURE = 0.7
PROMPTS = [
    "Explain how a refrigerator works.",
    "Write a Python class for a queue.",
    "Tell a story about a lighthouse.",
    "How do I bake bread?",
    "Describe the water cycle in detail.",
    "Write a SQL tutorial on joins.",
    "Plan three days in Lisbon.",
    "Why did Rome fall?",
    "Solve 3x + 7 = 31 step by step.",
    "Write a cover letter for a nurse.",
    "Compare trains and planes.",
    "Implement merge sort in JavaScript.",
    "How do vaccines work?",
    "Give ten tips for better sleep.",
    "Explain the rules of chess.",
    "Write a long poem about autumn.",
]
FILE = '''\
import json


class Shelf:
    """Counts the items in a shop."""

    def __init__(self):
        self.counts = {}
        self.limit = 100

    def add(self, name, count):
        if count < 1:
            raise ValueError("bad count")
        total = self.count(name) + count
        if total > self.limit:
            raise ValueError("no room")
        self.counts[name] = total

    def remove(self, name, count):
        left = self.count(name) - count
        if left < 0:
            raise ValueError("too few")
        if left == 0:
            del self.counts[name]
        else:
            self.counts[name] = left

    def count(self, name):
        return self.counts.get(name, 0)

    def total(self):
        return sum(self.counts.values())

    def names(self):
        return sorted(self.counts)

    def save(self, path):
        with open(path, "w") as file:
            json.dump(self.counts, file)

    def load(self, path):
        with open(path) as file:
            self.counts = json.load(file)


def report(shelf):
    for name in shelf.names():
        print(name, shelf.count(name))


def main():
    shelf = Shelf()
    shelf.add("apple", 12)
    shelf.add("pear", 5)
    shelf.remove("apple", 2)
    report(shelf)


if __name__ == "__main__":
    main()
'''
EDIT = f"```python\n{FILE}```\n\nRename the method `remove` to `take`. Reply with the whole file and nothing else."

Json = dict[str, Any]


@dataclass(frozen=True)
class Run:
    text: str
    tokens: int
    began: float
    first: float
    last: float


def conversation(prompt: str) -> list[Json]:
    return [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": prompt}]


def stream(server: Served, prompt: str, **fields: Any) -> Run:
    body = {"messages": conversation(prompt), "stream": True, "stream_options": {"include_usage": True}} | fields
    began, times, text = time.perf_counter(), [], ""
    with server.send(CHAT, body) as connection:
        for chunk in events(connection.getresponse()):
            if chunk["choices"] and "role" not in (delta := chunk["choices"][0]["delta"]):
                times.append(time.perf_counter())
                text += delta.get("content", "")
    return Run(text, chunk["usage"]["completion_tokens"], began, times[0], times[-1])


def decoding_speed(runs: Sequence[Run]) -> float:
    """Tokens after the first over the time after the first."""
    return sum(run.tokens - 1 for run in runs) / sum(run.last - run.first for run in runs)


def throughput(bursts: Sequence[Sequence[Run]]) -> float:
    """All tokens over the time from the first request to the last token, prompts included."""
    seconds = sum(max(run.last for run in runs) - min(run.began for run in runs) for runs in bursts)
    return sum(run.tokens for runs in bursts for run in runs) / seconds


def measure_load(server: Served, arguments: argparse.Namespace) -> Json:
    texts: dict[int, set[str]] = {}
    levels = []

    def ask(number: int, speculate: bool) -> Run:
        sampling = {"temperature": TEMPERATURE, "seed": number, "max_tokens": arguments.tokens}
        run = stream(server, PROMPTS[number], speculate=speculate, **sampling)
        texts.setdefault(number, set()).add(run.text)
        return run

    print("clients  plain tok/s  speculative tok/s  ratio  ratio after first token  plain against plain")
    for clients in arguments.clients:
        bursts: dict[bool, list[list[Run]]] = {False: [], True: []}
        for turn in range(arguments.rounds):
            numbers = [(turn * clients + client) % len(PROMPTS) for client in range(clients)]
            for speculate in (False, True) if turn % 2 == 0 else (True, False):
                with ThreadPoolExecutor(clients) as pool:
                    bursts[speculate].append(list(pool.map(ask, numbers, [speculate] * clients)))
        plain, fast = throughput(bursts[False]), throughput(bursts[True])
        decoding = {mode: decoding_speed([run for runs in bursts[mode] for run in runs]) for mode in bursts}
        after_first = decoding[True] / decoding[False]
        control = throughput(bursts[False][-1:]) / throughput(bursts[False][:1])
        print(f"{clients:7}  {plain:11.1f}  {fast:17.1f}  {fast / plain:5.2f}  {after_first:23.2f}  {control:19.2f}")
        speeds = {"plain": plain, "speculative": fast, "ratio_after_first_token": after_first, "control": control}
        levels.append({"clients": clients, **speeds})
    return {"levels": levels, "same_text": all(len(found) == 1 for found in texts.values())}


def measure_api(server: Served, arguments: argparse.Namespace) -> Json:
    from forerun import LLM, SamplingParams

    with LLM(arguments.model, speculative_model=arguments.speculative_model, enable_prefix_caching=False) as llm:

        def direct(prompt: str, **sampling: Any) -> Run:
            began = time.perf_counter()
            tokens = llm.template.encode(conversation(prompt))
            updates = list(llm.stream(tokens, SamplingParams(**sampling)))
            text, count = "".join(each.text for each in updates), sum(len(each.token_ids) for each in updates)
            return Run(text, count, began, updates[0].time, updates[-1].time)

        def served(prompt: str, **sampling: Any) -> Run:
            return stream(server, prompt, **sampling)

        direct(PROMPTS[-1], temperature=TEMPERATURE, seed=0, max_tokens=arguments.tokens)
        runs: dict[Any, list[Run]] = {direct: [], served: []}
        for number, prompt in enumerate(PROMPTS[: 3 * arguments.rounds]):
            for way in (direct, served) if number % 2 == 0 else (served, direct):
                runs[way].append(way(prompt, temperature=TEMPERATURE, seed=number, max_tokens=arguments.tokens))
    api, client = decoding_speed(runs[direct]), decoding_speed(runs[served])
    print(f"Python API {api:.1f} tok/s, one streaming client {client:.1f} tok/s: {client / api:.2f} of it")
    same = [run.text for run in runs[direct]] == [run.text for run in runs[served]]
    return {"python_api": api, "streaming_client": client, "same_text": same}


def measure_edit(server: Served, arguments: argparse.Namespace) -> Json:
    sampling = {"temperature": 0, "max_tokens": 520}
    predicted = stream(server, EDIT, prediction={"type": "content", "content": FILE}, **sampling)
    plain = stream(server, EDIT, speculate=False, **sampling)
    slow, fast = decoding_speed([plain]), decoding_speed([predicted])
    lines, edited = len(plain.text.splitlines()), "def take(" in plain.text
    print(f"Edit: {plain.tokens} tokens in {lines} lines; the model {'made' if edited else 'did not make'} the change")
    print(f"plain {slow:.1f} tok/s, with prediction {fast:.1f} tok/s: {fast / slow:.2f} times")
    found = {"plain": slow, "predicted": fast, "tokens": plain.tokens, "edited": edited}
    return found | {"same_text": plain.text == predicted.text}


def main() -> None:
    parts = {"api": measure_api, "load": measure_load, "edit": measure_edit}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--speculative-model", default="auto")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--clients", nargs="+", type=int, choices=range(1, 17), default=[1, 2, 4, 16], metavar="N")
    parser.add_argument("--tokens", type=int, default=64, help="most tokens of each answer in load and api")
    parser.add_argument(
        "--rounds", type=int, default=2, help="pairs of runs at each load; api runs three times as many"
    )
    parser.add_argument("--output", type=Path, help="also write the figures here, as JSON")
    arguments = parser.parse_args()
    if arguments.rounds < 2 or arguments.tokens < 2:
        parser.error("--rounds and --tokens must be at least 2")

    results: Json = {}
    flags = ["--speculative-model", arguments.speculative_model, "--no-enable-prefix-caching"]
    with serving(arguments.model, [*flags, "--generation-config", "vllm"]) as server:
        stream(server, PROMPTS[-1], temperature=TEMPERATURE, seed=0, max_tokens=arguments.tokens)
        for name in arguments.parts:
            results[name] = parts[name](server, arguments)
            print(f"{name}: the texts {'agree' if results[name]['same_text'] else 'DIFFER'}\n", flush=True)
    if arguments.output:
        settings = {name: getattr(arguments, name) for name in ("model", "speculative_model", "tokens", "rounds")}
        arguments.output.write_text(json.dumps({"version": 1, **settings, **results}, indent=2) + "\n")
    sys.exit(0 if all(result["same_text"] for result in results.values()) else 1)


if __name__ == "__main__":
    main()
