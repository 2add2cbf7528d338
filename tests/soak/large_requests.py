"""The soak's second part: what one large request costs a stream beside it, and what its refusal costs the server.

The work outside the model in a gap between two tokens is the gap, less the CPU time that the engine's thread spent in
the model's pass. Time in which that thread waits for the interpreter's lock or for a core counts as outside.
It needs Linux, and a model on the CPU.
"""

import json
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from forerun.server import limits
from tests.soak.served import CHAT, COMPLETE, Served, events, serving

MOST_GAP_SECONDS = 0.25
MOST_REFUSAL_SECONDS = 0.3
MOST_REFUSAL_MB = 100
STAY_SECONDS = 1.5
"""How long a client whose answer would take minutes stays once its request is taken."""

PROSE = "The harbour was quiet that morning, and the boats lay still on the grey water. "  # 17 tokens
USUAL = {"messages": 8, "tools": 4, "properties": 20, "prediction": 4000, "scored": 200}

Json = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    body: Json
    status: int = 200
    path: str = COMPLETE


def prose(size: int) -> str:
    return (PROSE * (size // len(PROSE) + 1))[:size]


def wide(properties: int) -> Json:
    return {"type": "object", "properties": {f"p{place}": {"type": "string"} for place in range(properties)}}


def chat(count: int, content: Any, **fields: Any) -> Json:
    roles = ("user", "assistant") * (count // 2) + ("user",) * (count % 2)
    return {"messages": [{"role": role, "content": content} for role in roles], **fields}


def called(values: list[Any]) -> Json:
    call = {"function": {"name": "go", "arguments": json.dumps({"values": values}, separators=(",", ":"))}}
    return {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]}


def writing(**fields: Any) -> Json:
    return {"prompt": "Fill in the form.", "max_tokens": 12, **fields}


def scored(tokens: int) -> Json:
    prompt = [100 + place * 7 % 1000 for place in range(tokens)]
    return {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 1}


def tools(count: int, properties: int) -> list[Json]:
    return [{"function": {"name": f"tool{place}", "parameters": wide(properties)}} for place in range(count)]


def combinations(count: int, width: int) -> Json:
    def choice(place: int) -> Json:
        return {"anyOf": [{"type": "object", "required": [f"k{place}_{option}"]} for option in range(width)]}

    return {"allOf": [choice(place) for place in range(count)]}


def past_the_limits(context: int) -> list[Case]:
    nearly_all, text = limits.MAX_BODY_BYTES - 50_000, limits.PROMPT_BYTES_PER_TOKEN * context
    parts = [{"type": "text", "text": "a word"}] * 4
    return [
        Case("a body of 4.2 MB", {"prompt": prose(limits.MAX_BODY_BYTES)}, 413),
        Case("a prompt of 4 MB", {"prompt": prose(nearly_all)}, 400),
        Case("a message of 4 MB", chat(1, prose(nearly_all)), 400, CHAT),
        Case("a message of 4 MB of control tokens", chat(1, "<|im_end|>" * (nearly_all // 10)), 400, CHAT),
        Case("a message of 390 kB of control tokens", chat(1, "<|im_end|>" * 39_000), 400, CHAT),
        Case("a message of 128 kB of control tokens", chat(1, "<|im_end|>" * 12_800), 400, CHAT),
        Case("a message of a control token and 128 kB of digits", chat(1, "<|im_end|>" + "7" * 128_000), 400, CHAT),
        Case("4,096 messages of four parts", chat(limits.MAX_MESSAGES, parts), 400, CHAT),
        Case("4,096 messages of one word", chat(limits.MAX_MESSAGES, "Hi"), 400, CHAT),
        Case("1,024 messages of a control token", chat(limits.FEW_MESSAGES, "<|im_end|>"), 400, CHAT),
        Case("arguments of 120,000 empty lists", called([[]] * 120_000), 400, CHAT),
        Case("arguments of 8,000 short strings", called(["<a>"] * 8000), 400, CHAT),
        Case("128 tools of 150 properties", chat(1, "Hi", tools=tools(limits.MAX_TOOLS, 150)), 400, CHAT),
        Case("128 tools of 100 properties", chat(1, "Hi", tools=tools(limits.MAX_TOOLS, 100)), 400, CHAT),
        Case("digits up to the limit of a prompt's bytes", {"prompt": "7" * text}, 400),
        Case("128 prompts that are each too long", {"prompt": ["7 " * 16_000] * limits.MAX_SAMPLES}, 400),
        Case("1,300,000 empty prompts", {"prompt": [[]] * 1_300_000}, 400),
        Case("99,000 empty prompts", {"prompt": [[]] * 99_000}, 400),
        Case("a prompt of 499,000 token ids", {"prompt": [1000] * 499_000, "echo": True}, 400),
        Case("99,000 stop strings", writing(stop=["a"] * 99_000), 400),
        Case("a schema of 19,000 properties", writing(guided_json=wide(19_000)), 400),
        Case("a schema of 2,000 properties, n=2", writing(guided_json=wide(2000), n=2), 400),
        Case("a schema of 499,000 constants", writing(guided_json={"enum": list(range(499_000))}), 400),
        Case("an allOf of ten anyOf of three", writing(guided_json=combinations(10, 3)), 400),
        Case("a schema that requires 10^9 items", writing(guided_json={"items": {"const": 1}, "minItems": 10**9}), 400),
        Case("a prediction of 4 MB", writing(prediction={"content": prose(nearly_all)}), 400),
        Case("4 MB to tokenize", {"prompt": prose(nearly_all)}, 400, "/tokenize"),
    ]


def at_ten_times_the_usual() -> list[Case]:
    size = {name: 10 * usual for name, usual in USUAL.items()}
    forced = {"tools": tools(size["tools"], 4), "tool_choice": "required", "stream": True}
    return [
        Case("80 messages of 50 tokens", chat(size["messages"], PROSE * 3, stream=True), path=CHAT),
        Case("a forced call of one of 40 tools", chat(1, "Hi", **forced), path=CHAT),
        Case("a schema of 200 properties", writing(guided_json=wide(size["properties"]))),
        Case("a prediction of 40 kB", writing(prediction={"content": prose(size["prediction"])})),
        Case("2,000 tokens scored with 20 logprobs", scored(size["scored"])),
    ]


def at_the_limits(context: int) -> list[Case]:
    many = limits.MAX_SAMPLES
    dictated = {"type": "array", "items": {"pattern": "^a{2000}$", "type": "string"}, "minItems": 4}
    sampling = {
        "n": 16,
        "logprobs": 20,
        "logit_bias": dict.fromkeys(range(limits.MAX_LISTED_TOKENS), 1),
        "stop_token_ids": list(range(40_000, 40_000 + limits.MAX_LISTED_TOKENS)),
        "stop": [f"{place:>{limits.MAX_STOP_LENGTH}}" for place in range(limits.MAX_STOP_STRINGS)],
        "repetition_penalty": 1.1,
        "min_tokens": 12,
    }
    tokenized = {"prompt": prose(limits.MAX_TOKENIZED_BYTES), "return_token_strs": True}
    return [
        Case("128 prompts of 32 kB", {"prompt": [prose(32_000)] * many, "stream": True}),
        Case("128 prompts of 3,900 token ids", {"prompt": [[1000] * 3900] * many, "stream": True}),
        Case("a schema of 2,000 properties", writing(guided_json=wide(2000))),
        Case("a schema of 512 properties, n=16", writing(guided_json=wide(512), n=16)),
        Case("an allOf of ten anyOf of two", writing(guided_json=combinations(10, 2))),
        Case(
            "a schema that dictates 8,000 characters, n=16",
            writing(guided_json={"anyOf": [dictated, {"const": [1]}]}, n=16),
        ),
        Case("a prediction of 256 KiB", writing(prediction={"content": "7 " * (limits.MAX_PREDICTION_BYTES // 2)})),
        Case("every sampling field at its limit", writing(**sampling)),
        Case("1 MiB to tokenize", tokenized, path="/tokenize"),
        Case("1 MiB of digits to tokenize", tokenized | {"prompt": "7" * limits.MAX_TOKENIZED_BYTES}, path="/tokenize"),
        Case("262,144 tokens to detokenize", {"tokens": [1000] * limits.MAX_DETOKENIZED_TOKENS}, path="/detokenize"),
        Case("the whole context scored with 20 logprobs", scored(context - 1)),
    ]


def record_passes(path: str) -> None:
    """Runs in the server: appends each pass's end and its thread's CPU seconds to a file."""
    from forerun.runtime.runner import Runner

    run = Runner.run

    def recorded(*arguments: Any, **options: Any) -> Any:
        began = time.thread_time()
        try:
            return run(*arguments, **options)
        finally:
            with open(path, "a") as passes:
                print(time.monotonic(), time.thread_time() - began, file=passes)

    Runner.run = recorded


def sender(server: Served, case: Case) -> Callable[[], None]:
    """Encodes first, since this process's own work must not hold up its reading of the stream."""
    body = json.dumps(case.body, separators=(",", ":"))

    def send() -> None:
        with server.send(case.path, body) as connection:
            response = connection.getresponse()
            if response.status != case.status:
                raise RuntimeError(f"{case.name}: HTTP {response.status}: {response.read(300).decode()}")
            if case.body.get("stream"):
                time.sleep(STAY_SECONDS)
            else:
                while response.read(2**20):
                    pass

    return send


@contextmanager
def stream_beside(server: Served) -> Iterator[list[float]]:
    """The times of a stream's tokens, from before the block to after it."""
    times: list[float] = []
    done = threading.Event()
    body = {"prompt": "1, 2,", "max_tokens": -1, "ignore_eos": True, "stream": True, "speculate": False, "logprobs": 0}

    def read() -> None:
        with server.send(COMPLETE, body) as connection:
            for _ in events(connection.getresponse()):
                times.append(time.monotonic())
                if done.is_set():
                    return

    def await_tokens(count: int) -> None:
        enough = len(times) + count
        while len(times) < enough:
            if not reader.is_alive():
                raise RuntimeError("The stream beside the request ended.")
            time.sleep(0.01)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    await_tokens(2)
    yield times
    await_tokens(4)
    done.set()
    reader.join()


def longest_gaps(times: Sequence[float], passes: Path) -> tuple[float, float]:
    """The longest gap, and the most work outside the model in any gap.

    A token needs one pass, so only one is taken off. More end within a gap only if the token was held up.
    """
    ended = [tuple(map(float, line.split())) for line in passes.read_text().splitlines()]
    gaps = [
        (later - earlier, max((seconds for end, seconds in ended if earlier < end <= later), default=0.0))
        for earlier, later in pairwise(times)
    ]
    return max(gap for gap, _ in gaps), max(gap - model for gap, model in gaps)


def refusal_cost(server: Served, send: Callable[[], None]) -> tuple[float, float]:
    """The idle server's CPU seconds, and how many MB its peak memory lies above what it held before."""
    process, files = psutil.Process(server.process.pid), Path(f"/proc/{server.process.pid}")
    (files / "clear_refs").write_text("5")  # resets the peak
    seconds, held = sum(process.cpu_times()[:2]), process.memory_info().rss
    send()
    peak = int(re.findall(r"VmHWM:\s*(\d+)", (files / "status").read_text())[0]) * 1024
    return sum(process.cpu_times()[:2]) - seconds, max(peak - held, 0) / 1e6


def run(model: str, flags: Sequence[str]) -> dict[str, bool]:
    """Print a line for each request, and return the claims with whether they hold."""
    with tempfile.NamedTemporaryFile(prefix="forerun-passes-") as passes:
        root = str(Path(__file__).parents[2])
        setup = f"import sys; sys.path.insert(0, {root!r}); from tests.soak import large_requests; "
        with serving(model, flags, f"{setup}large_requests.record_passes({passes.name!r})") as server:
            with server.send("/v1/models") as connection:
                context = json.load(connection.getresponse())["data"][0]["max_model_len"]
            refused = past_the_limits(context)
            costs = {case.name: refusal_cost(server, sender(server, case)) for case in refused}
            groups = {
                "Beside a small request": [Case("a prompt of five tokens", writing())],
                "Past the limits": refused,
                "Ten times the usual sizes": at_ten_times_the_usual(),
                "At the limits": at_the_limits(context),
            }
            worst = 0.0
            for title, cases in groups.items():
                print(f"\n{title:<50} {'gap ms':>7} {'outside':>7} {'CPU s':>6} {'MB':>4}")
                for case in cases:
                    send = sender(server, case)
                    with stream_beside(server) as times:
                        send()
                    gap, outside = longest_gaps(times, Path(passes.name))
                    worst = max(worst, outside)
                    cost = "{:6.2f} {:4.0f}".format(*costs[case.name]) if case.name in costs else ""
                    print(f"  {case.name:<48} {1000 * gap:7.0f} {1000 * outside:7.0f} {cost}", flush=True)
    seconds, megabytes = map(max, zip(*costs.values(), strict=True))
    return {
        f"no gap held more than {MOST_GAP_SECONDS} s of work outside the model": worst <= MOST_GAP_SECONDS,
        f"no refusal took more than {MOST_REFUSAL_SECONDS} CPU seconds": seconds <= MOST_REFUSAL_SECONDS,
        f"no refusal took more than {MOST_REFUSAL_MB} MB": megabytes <= MOST_REFUSAL_MB,
    }
