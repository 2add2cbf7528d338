"""Times an agent that edits a file over several turns: Forerun, its plain decoding, and other servers.

    python benchmarks/agent.py [MODEL] [--peer NAME=URL] [--rounds N] [flags of forerun serve]

In each turn the model is asked for a change and writes the whole file again. Its answer, and the report that the file
was saved, are part of the next turn's prompt. The edit is text and no tool call, since servers describe tools in
different words, and every server must get the same prompt. The servers take turns, and the time is that from sending
each request to having its whole answer, prompts included.
"""

import argparse
import ast
import re
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import httpx2
from served import serving

SYSTEM = "You edit the user's file. Answer each request with the whole new file in one code block, and nothing else."
FILE = """\
import csv


def load(path):
    with open(path, newline="") as file:
        return [(row["item"], int(row["count"]), float(row["price"])) for row in csv.DictReader(file)]


def total(rows):
    return sum(count * price for _, count, price in rows)


def low_stock(rows):
    return [item for item, count, _ in rows if count < 5]


def report(path):
    rows = load(path)
    print(f"{len(rows)} items, worth {total(rows):.2f}")
    for item in low_stock(rows):
        print(f"Reorder {item}")
"""
REQUESTS = [
    "Rename the function total to stock_value, wherever it is used.",
    "Give low_stock a parameter limit, with the default 5, in place of the constant.",
    "Add a function dearest(rows) that returns the item with the highest price.",
    "Make report print the dearest item too.",
]
MAX_TOKENS = 320


@dataclass
class Session:
    """One server's run through the requests."""

    client: httpx2.Client
    messages: list[dict[str, str]] = field(default_factory=lambda: [{"role": "system", "content": SYSTEM}])
    file: str = FILE
    report: str = f"This is stock.py:\n```python\n{FILE}```"
    seconds: float = 0.0
    read: int = 0
    written: int = 0
    edits: int = 0

    def __post_init__(self) -> None:
        self.model = self.client.get("models").raise_for_status().json()["data"][0]["id"]
        self._ask([{"role": "user", "content": "Count to ten."}], max_tokens=16)  # to warm it up

    def take_turn(self, request: str) -> None:
        is_first = len(self.messages) == 1
        self.messages.append({"role": "user", "content": f"{self.report}\n\n{request}"})
        began = time.perf_counter()
        # llama.cpp's field keeps an earlier round's prompt from counting as cached.
        answer = self._ask(self.messages, max_tokens=MAX_TOKENS, cache_prompt=not is_first)
        self.seconds += time.perf_counter() - began
        text, usage = answer["choices"][0]["message"]["content"], answer["usage"]
        self.messages.append({"role": "assistant", "content": text})
        self.read += usage["prompt_tokens"] - (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        self.written += usage["completion_tokens"]
        self.report = self._save(text)

    def _ask(self, messages: list[dict[str, str]], **fields: Any) -> Any:
        body = {"model": self.model, "messages": messages, "temperature": 0, **fields}
        return self.client.post("chat/completions", json=body).raise_for_status().json()

    def _save(self, answer: str) -> str:
        """The file is only parsed, never run."""
        if not (block := re.search(r"```\w*\n(.*?)```", answer, re.DOTALL)):
            return "Your answer had no whole code block, so stock.py is unchanged."
        try:
            ast.parse(block[1])
        except SyntaxError as error:
            return f"stock.py is unchanged, since your file has an error in line {error.lineno}: {error.msg}."
        self.edits += block[1] != self.file
        self.file = block[1]
        return "stock.py is saved."


def run_round(model: str, flags: list[str], peers: dict[str, str]) -> dict[str, Session]:
    """Forerun's servers are new, so that neither its cache nor its drafters know an earlier round."""
    with ExitStack() as stack:
        urls = {
            name: f"http://127.0.0.1:{stack.enter_context(serving(model, [*flags, *more])).port}/v1"
            for name, more in (("Forerun, plain", ["--speculative-model", "none"]), ("Forerun", []))
        }
        sessions = {
            name: Session(stack.enter_context(httpx2.Client(base_url=url, timeout=1800, trust_env=False)))
            for name, url in (urls | peers).items()
        }
        for place, request in enumerate(REQUESTS):
            for session in list(sessions.values())[:: -1 if place % 2 else 1]:
                session.take_turn(request)
    return sessions


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL", help="a running server's /v1")
    parser.add_argument("--rounds", type=int, default=1)
    arguments, flags = parser.parse_known_args()
    if wrong := [peer for peer in arguments.peer if "=" not in peer]:
        parser.error(f"--peer takes NAME=URL, not {wrong[0]}")
    peers = dict(peer.split("=", 1) for peer in arguments.peer)

    print(
        "| Round | Server | Seconds | Of plain | Prompt tokens computed | Tokens written | Edits saved | Plain's text |"
    )
    print("|---" * 8 + "|")
    for number in range(1, arguments.rounds + 1):
        sessions = run_round(arguments.model, ["--max-model-len", "2048", "--max-num-seqs", "1", *flags], peers)
        plain = sessions["Forerun, plain"]
        for name, each in sessions.items():
            same = "yes" if each.messages == plain.messages else "no"
            print(
                f"| {number} | {name} | {each.seconds:.1f} | {each.seconds / plain.seconds:.2f} | {each.read} "
                f"| {each.written} | {each.edits} of {len(REQUESTS)} | {same} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
