"""The soak's first part: mixed requests from many clients, over a cache small enough to preempt."""

import json
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import psutil

from tests.soak.served import CHAT, COMPLETE, Served, events, serving

REQUESTS, CLIENTS, PAGES = 2000, 16, 12
HANG_SECONDS = 180
MOST_GROWTH_MIB = 16
"""Over the second half of the run, by when allocators and caches have settled."""

OPENINGS = ["The sea is", "def add(a, b):", "1, 2, 3, 4, 5,", "日本語の", "Once upon a time", "Dear Sam,", "A cat"]
ANSWER = {
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "type": "object",
    "additionalProperties": False,
}
BAD_BODIES: list[dict[str, Any] | str] = [
    '{"prompt": "a',
    '{"prompt": "a", "top_p": NaN}',
    {"prompt": "\ud800"},
    {"prompt": ""},
    {"prompt": [10**9]},
    {"prompt": [1] * 9000, "stream": True},
    {"prompt": "a", "n": 1000},
    {"prompt": "a", "logit_bias": {"-1": 1}},
    {"prompt": "a", "guided_json": {"type": "banana"}},
]
KINDS = dict(whole=20, stream=15, long=12, chat=8, score=5, schema=5, tool=2, predict=5, bad=14, leave=14)
"""Each kind's share of the requests, in percent."""
OUTGROW = -1
"""The number of the request that goes first and alone, and is certain to be preempted."""


def make_body(kind: str, dice: random.Random) -> dict[str, Any]:
    """One of few enough requests that each comes many times, under different loads."""
    variant = dice.randrange(3)
    opening = dice.choice(OPENINGS)
    body: dict[str, Any] = {"seed": variant, "temperature": 0.4 * variant, "max_tokens": (3, 6, 16)[variant]}
    if kind in ("chat", "tool"):
        body["messages"] = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": opening}]
    else:
        body["prompt"] = opening
    return (
        body
        | {
            "whole": {"n": 2 if variant == 1 else 1, "stop": ["\n\n"]},
            "stream": {"stream": True, "repetition_penalty": 1.2},
            "long": {"max_tokens": 44, "ignore_eos": True},
            "chat": {"logprobs": True, "top_logprobs": 2},
            "score": {"echo": True, "logprobs": 1, "max_tokens": variant % 2},
            "schema": {"guided_json": ANSWER, "max_tokens": 20},
            "tool": {
                "tools": [{"function": {"name": "go"}}],
                "tool_choice": {"function": {"name": "go"}},
                "max_tokens": 30,
            },
            "predict": {"prediction": {"type": "content", "content": " 6, 7, 8, 9, 10"}},
            "leave": {"stream": variant > 0, "max_tokens": 100, "ignore_eos": True},
        }[kind]
    )


class Soak:
    def __init__(self, server: Served) -> None:
        self.server = server
        self.kinds: Counter[str] = Counter()
        self.faults: list[str] = []
        self.repeats = 0
        self.memory: list[float] = []
        """The server's resident MiB after each request."""
        self._numbers: SimpleQueue[int] = SimpleQueue()
        self._texts: dict[str, str] = {}
        self._lock = threading.Lock()
        # Time is counted in sleeps that ended, so a machine that is suspended for a while shows no hang.
        self._ticks = 0
        self._began: dict[int, int] = {}

    def run(self, numbers: Iterable[int], clients: int) -> None:
        for number in numbers:
            self._numbers.put(number)
        threads = [threading.Thread(target=self._client, daemon=True) for _ in range(clients)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            time.sleep(1)
            with self._lock:
                self._ticks += 1
                hung = [number for number, tick in self._began.items() if self._ticks - tick > HANG_SECONDS]
            if hung:
                raise RuntimeError(f"Requests {hung} hang.\n{self.server.log.read_text()}")

    def _client(self) -> None:
        while True:
            try:
                number = self._numbers.get_nowait()
            except Empty:
                return
            dice = random.Random(number)
            (kind,) = ["outgrow"] if number == OUTGROW else dice.choices(list(KINDS), list(KINDS.values()))
            with self._lock:
                self._began[number] = self._ticks
            try:
                self._request(kind, dice)
            except Exception as error:
                self.faults.append(f"request {number} ({kind}): {error!r}")
            with self._lock:
                del self._began[number]
                self.kinds[kind] += 1
                self.memory.append(psutil.Process(self.server.process.pid).memory_info().rss / 2**20)

    def _outgrow_the_cache(self) -> None:
        """Two greedy samples that each come to need every page, so the second is preempted and must still agree.

        Admission leaves headroom, so the mixed requests alone preempt less than once in a hundred.
        """
        body = {"prompt": OPENINGS[0], "n": 2, "temperature": 0, "max_tokens": -1, "ignore_eos": True}
        with self.server.send(COMPLETE, body) as connection:
            first, second = map(_text, json.load(connection.getresponse())["choices"])
        if first != second:
            raise RuntimeError(f"the text {first!r} became {second!r} through a preemption")

    def _request(self, kind: str, dice: random.Random) -> None:
        if kind == "outgrow":
            self._outgrow_the_cache()
            return
        if kind == "bad":
            with self.server.send(COMPLETE, dice.choice(BAD_BODIES)) as connection:
                if (status := connection.getresponse().status) != 400:
                    raise RuntimeError(f"HTTP {status} for a bad request")
            return
        body = make_body(kind, dice)
        with self.server.send(
            CHAT if "messages" in body else COMPLETE, body | {"speculate": dice.random() < 0.8}
        ) as sent:
            if kind == "leave":
                if body["stream"]:
                    next(events(sent.getresponse()))
                else:
                    time.sleep(dice.random() * 0.3)
                return
            response = sent.getresponse()
            if body.get("stream") or response.status != 200:
                text = "".join(chunk["choices"][0]["text"] for chunk in events(response))
            else:
                text = "|".join(_text(choice) for choice in json.load(response)["choices"])
        if kind == "schema" and not isinstance(json.loads(text)["ok"], bool):
            raise RuntimeError(f"{text!r} does not fit the schema")
        if kind == "tool" and text != "go{}":
            raise RuntimeError(f"{text!r} is not the call")
        with self._lock:
            key = json.dumps(body)
            self.repeats += key in self._texts
            if self._texts.setdefault(key, text) != text:
                raise RuntimeError(f"the seeded text was {self._texts[key]!r} and is now {text!r}")


def _text(choice: dict[str, Any]) -> str:
    if "text" in choice:
        return choice["text"]
    calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return (choice["message"]["content"] or "") + "".join(call["name"] + call["arguments"] for call in calls)


def run(model: str, flags: Sequence[str]) -> dict[str, bool]:
    """Print what happened, and return the claims with whether they hold."""
    with serving(model, ["--num-gpu-blocks-override", str(PAGES), *flags]) as server:
        soak = Soak(server)
        soak.run([OUTGROW], 1)
        soak.run(range(REQUESTS), CLIENTS)
        for _ in range(HANG_SECONDS):
            metrics = server.metrics()
            still_open = metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"]
            if not still_open:
                break
            time.sleep(1)
        server.process.terminate()
        status, log = server.process.wait(), server.log.read_text()

    quarters = [soak.memory[len(soak.memory) * quarter // 4 - 1] for quarter in (1, 2, 3, 4)]
    counts = {name.removeprefix("vllm:").removesuffix("_total"): int(value) for name, value in metrics.items()}
    print(
        f"{soak.kinds.total():,} requests: " + ", ".join(f"{count} {kind}" for kind, count in soak.kinds.most_common())
    )
    print(
        f"{counts['generation_tokens']:,} tokens written, {counts['spec_decode_num_accepted_tokens']:,} guesses "
        f"accepted, {counts['num_preemptions']:,} preemptions, {soak.repeats:,} seeded texts compared"
    )
    print("Resident MiB after each quarter: " + ", ".join(f"{size:.1f}" for size in quarters))
    print(f"The server's CPU time: {metrics.get('process_cpu_seconds_total', 0):.0f} s")
    checks = {
        "every request got the right status and text": not soak.faults,
        "the cache was small enough to preempt": counts["num_preemptions"] > 0,
        "nothing is left running, and every page is free": not still_open and not metrics["vllm:kv_cache_usage_perc"],
        f"memory grew by under {MOST_GROWTH_MIB} MiB in the second half": quarters[3] - quarters[1] < MOST_GROWTH_MIB,
        "the log has no traceback, and SIGTERM gave status 0": "Traceback" not in log and status == 0,
    }
    if not all(checks.values()):
        print(*soak.faults[:20], log, sep="\n", file=sys.stderr)
    return checks
