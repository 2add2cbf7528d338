"""What does each part of speculation add, and is it ever slower? Every mode takes turns with plain decoding.

python benchmarks/speculation.py settings --input prompts.jsonl --per-task 2
"""

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import rich

from forerun import LLM, SamplingParams
from forerun.bench import Mode, measure, read_workload, report, summarize
from forerun.bench.machine import Machine
from forerun.models.checkpoint import Checkpoint
from forerun.worker import site

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chain(length: int) -> dict[str, Any]:
    return {"model": DRAFTER, "shape": [1] * length}


# The `speculative_config` of each mode.
EXPERIMENTS: dict[str, dict[str, dict[str, Any]]] = {
    "settings": {
        "default": {},
        "tree, no lookup": {"model": DRAFTER, "lookup": False},
        "lookup": {"model": "[ngram]"},
    }
    | {f"chain of {length}": chain(length) for length in range(1, 9)},
    # After `forerun train`.
    "self": {
        "lookup": {"model": "[ngram]"},
        "head, no lookup": {"model": "[self]", "lookup": False},
        "[self]": {"model": "[self]"},
        "int4 copy": {"model": TARGET, "quantization": "int4"},
    },
    # Without lookup, whose gain would hide a loss.
    "poor-drafters": {
        "GPT-2": {"model": "openai-community/gpt2", "lookup": False},
        "the target": {"model": TARGET, "quantization": "none", "lookup": False},
    },
}


def sharing(load: Callable[..., Any]) -> Callable[..., Any]:
    """Modes share one copy of each model's weights, so that ten of them fit in memory."""
    loaded = {}

    def load_once(checkpoint: Checkpoint, ops: Any, *storage: Any) -> Any:
        key = checkpoint.name, *storage
        if key not in loaded:
            loaded[key] = load(checkpoint, ops, *storage)
        return loaded[key]

    return load_once


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--input", type=Path, help="prompts, in place of the built-in ones")
    parser.add_argument("--per-task", type=int)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--control", action="store_true", help="also time plain against plain")
    arguments = parser.parse_args()

    rows = read_workload(arguments.input, arguments.per_task)
    params = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    with mock.patch.object(site, "load_model", sharing(site.load_model)):
        plain = Mode(LLM(TARGET, speculative_model=None), params)
        modes = {"plain": plain} | ({"control": dataclasses.replace(plain)} if arguments.control else {})
        for name, settings in EXPERIMENTS[arguments.experiment].items():
            modes[name] = Mode(LLM(TARGET, speculative_config=settings), params)
    summaries = summarize(measure(modes, rows), "plain")
    print(Machine.here())
    rich.print(report.table(summaries))
    if any(summary.differing for summary in summaries):
        raise SystemExit("A text differed from plain decoding's.")


if __name__ == "__main__":
    main()
