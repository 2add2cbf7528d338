"""Times tensor parallelism and asynchronous drafting against one process, in interleaved runs.

    python benchmarks/scaling.py MODE... [--drafter MODEL] [--input FILE] [--max-tokens 48]

A mode is a place, then any of these, joined by commas: plain, chain=N, temperature=T. The first is the baseline.

    all     one process on all cores          ranks   two ranks on all cores
    one     one process on one core           async   the drafter on cores of its own
"""

import argparse
import functools
import os
from pathlib import Path
from unittest import mock

from forerun import LLM, SamplingParams
from forerun.bench import EngineMode, measure, read_workload, summarize

PLACES = {"all": {}, "one": {}, "ranks": {"tensor_parallel_size": 2}, "async": {"speculative_async": True}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modes", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", default="auto", help="the drafter's")
    parser.add_argument("--no-lookup", action="store_true")
    parser.add_argument("--input", type=Path, help="prompts, of which each task's first is used")
    parser.add_argument("--max-tokens", type=int, default=48)
    arguments = parser.parse_args()

    @functools.cache
    def load(place: str, chain: int) -> LLM:
        settings = {"model": arguments.drafter, "quantization": arguments.quantization}
        settings |= {"lookup": not arguments.no_lookup, "shape": [1] * chain or None}
        with mock.patch.dict(os.environ, {"FORERUN_NUM_THREADS": "1"} if place == "one" else {}):
            return LLM(arguments.model, speculative_config=settings, num_gpu_blocks_override=256, **PLACES[place])

    modes = {}
    for name in arguments.modes:
        place, *rest = name.split(",")
        options = dict(option.partition("=")[::2] for option in rest)
        llm = load(place, int(options.get("chain", 0)))
        modes[name] = EngineMode(
            llm, temperature=float(options.get("temperature", 0)), speculate="plain" not in options
        )

    runs = measure(modes, read_workload(arguments.input, per_task=1), SamplingParams(max_tokens=arguments.max_tokens))
    print(f"{'task':14}{'mode':34}{'tokens':>7}{'a second':>10}{'speed-up':>10}{'a pass':>8}{'ready':>9}  other texts")
    for row in summarize(runs):
        chosen = [run for run in runs if run.mode == row.mode and row.task in (None, run.task)]
        stats = [reply.speculation for run in chosen for reply in run.replies]
        hits, misses = sum(each.async_hits for each in stats), sum(each.async_misses for each in stats)
        ready = f"{hits}/{hits + misses}" if hits + misses else ""
        print(
            f"{row.task or 'all':14}{row.mode:34}{row.tokens:7}{row.tokens_per_second or 0:10.2f}"
            f"{row.speed_up or 0:10.2f}{row.tokens_per_pass or 0:8.2f}{ready:>9}  {len(row.differing)}"
        )


if __name__ == "__main__":
    main()
