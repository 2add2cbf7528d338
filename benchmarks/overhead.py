"""How much of speculative decoding is spent outside the models' kernels, by the length of the context?

python benchmarks/overhead.py HuggingFaceTB/SmolLM2-1.7B-Instruct --contexts 400 4000
"""

import argparse
import itertools
import time
from pathlib import Path
from typing import Any
from unittest import mock

from forerun import LLM, SamplingParams
from forerun.bench import read_workload
from forerun.ops.cpu import _core

KERNELS = ("embed", "run", "linear")  # sampling and rollback count as overhead, though they run in the core too


class TimedCore:
    seconds = 0.0

    def __init__(self, *arguments: Any, core: Any = _core.Core) -> None:
        self._core = core(*arguments)

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._core, name)

        def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = function(*arguments)
            TimedCore.seconds += time.perf_counter() - began
            return result

        return timed if name in KERNELS else function


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--input", type=Path, help="prompts whose text fills the context")
    parser.add_argument("--contexts", type=int, nargs="+", default=[400, 4000])
    arguments = parser.parse_args()
    with mock.patch.object(_core, "Core", TimedCore):
        llm = LLM(arguments.model)
    tokenizer = llm.engine.tokenizer
    text = tokenizer.encode("\n\n".join(row.conversation()[-1]["content"] for row in read_workload(arguments.input)))

    print("context  prefill tokens/s  decoding tokens/s  tokens/pass  outside the kernels")
    for context in arguments.contexts:
        notes = tokenizer.decode(list(itertools.islice(itertools.cycle(text), context - 40)))
        prompt = llm.template.encode([{"role": "user", "content": f"{notes}\n\nDescribe the requests above."}])
        llm.reset_prefix_cache()
        began = time.perf_counter()
        updates = llm.stream(prompt, SamplingParams(temperature=0, max_tokens=96, ignore_eos=True))
        first, kernels_before = next(updates).time, TimedCore.seconds
        later = list(updates)
        seconds, tokens = later[-1].time - first, sum(len(update.token_ids) for update in later)
        print(
            f"{len(prompt):7} {len(prompt) / (first - began):17.1f} {tokens / seconds:18.1f}"
            f" {tokens / len(later):12.2f} {1 - (TimedCore.seconds - kernels_before) / seconds:20.1%}"
        )


if __name__ == "__main__":
    main()
