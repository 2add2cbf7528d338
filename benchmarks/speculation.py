"""What does each part of speculation add, and is it ever slower? Every mode takes turns with plain decoding.

python benchmarks/speculation.py settings --input prompts.jsonl --per-task 2
"""

import argparse
from pathlib import Path
from typing import Any

import rich

from forerun.bench import measure, read_workload, summarize
from forerun.bench.lineup import Lineup
from forerun.bench.machine import Machine
from forerun.bench.tables import speeds
from forerun.config import EngineConfig, SamplingParams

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
    with Lineup() as lineup:
        for name, settings in EXPERIMENTS[arguments.experiment].items():
            lineup.add(name, EngineConfig(model=TARGET, speculative_config=settings, num_gpu_blocks_override=256))
        for name in ["plain", "control"][: 1 + arguments.control]:
            lineup.add_plain(name, like=next(iter(lineup.modes)))
        summaries = summarize(measure(lineup.modes, rows, params), "plain")
    print(Machine.here())
    rich.print(speeds(summaries).for_terminal())
    if any(summary.differing for summary in summaries):
        raise SystemExit("A text differed from plain decoding's.")


if __name__ == "__main__":
    main()
