"""What does speculation bring to a server whose requests arrive at random?

    python benchmarks/arrivals.py MODEL --input PROMPTS --per-task 4 --load 0.5

The capacity is the rate at which plain decoding serves all the prompts when they are asked at once. They are then sent
at a share of that rate, at the same random times with and without speculation. The prefix cache is off.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from served import CHAT, Served, events, serving

from forerun.bench import read_workload
from forerun.files import Row


class Answer(NamedTuple):
    text: str
    tokens: int
    wait: float
    """Seconds to the first token."""
    rest: float
    """Seconds from there to the last."""


def send(server: Served, rows: list[Row], times: list[float], **fields: object) -> list[Answer]:
    began = time.perf_counter()

    def ask(row: Row, at: float) -> Answer:
        body = {"messages": row.conversation(), "temperature": 0, "stream_options": {"include_usage": True}}
        time.sleep(max(began + at - time.perf_counter(), 0))
        with server.send(CHAT, body | fields | {"stream": True}) as connection:
            *chunks, (last, usage) = ((time.perf_counter(), chunk) for chunk in events(connection.getresponse()))
        deltas = [(moment, chunk["choices"][0]["delta"]) for moment, chunk in chunks]
        first = next(moment for moment, delta in deltas if "role" not in delta)
        text = "".join(delta.get("content") or "" for _, delta in deltas)
        return Answer(text, usage["usage"]["completion_tokens"], first - began - at, last - first)

    with ThreadPoolExecutor(len(rows)) as clients:
        return list(clients.map(ask, rows, times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--input", type=Path, help="prompts, in place of the built-in ones")
    parser.add_argument("--per-task", type=int)
    parser.add_argument("--load", type=float, default=0.5, help="the share of the capacity")
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments = parser.parse_args()
    dice, rows = random.Random(0), read_workload(arguments.input, arguments.per_task)
    dice.shuffle(rows)
    with serving(arguments.model, ["--no-enable-prefix-caching", "--generation-config", "vllm"]) as server:
        expected = send(server, rows, [0.0] * len(rows), max_tokens=arguments.max_tokens, speculate=False)
        seconds = max(answer.wait + answer.rest for answer in expected)
        print(f"The capacity is {len(rows) / seconds:.2f} requests a second.")
        times = sorted(dice.uniform(0, seconds / arguments.load) for _ in rows)
        for speculate in (True, False):
            answers = send(server, rows, times, max_tokens=arguments.max_tokens, speculate=speculate)
            if [answer.text for answer in answers] != [answer.text for answer in expected]:
                raise SystemExit("A text differed from plain decoding's.")
            token = statistics.median(answer.rest / (answer.tokens - 1) for answer in answers if answer.tokens > 1)
            wait = statistics.median(answer.wait for answer in answers)
            print(f"speculate={speculate}: the medians are {1e3 * token:.0f} ms a token and {wait:.2f} s to the first.")


if __name__ == "__main__":
    main()
