"""How long does a short request wait behind a long prompt, and how much later is the long one for it?

python benchmarks/fairness.py HuggingFaceTB/SmolLM2-135M-Instruct

Short requests arrive one at a time, at random moments all along the long prompt. Two runs of one can differ by
more than a short request costs, so the steps that carry a short answer are compared with the steps just before them.
"""

import argparse
import random
import time
from collections.abc import Iterator
from concurrent.futures import Future
from statistics import median

from forerun import LLM, SamplingParams

PROBE_TOKENS = 3
STEPS_BETWEEN = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--long", type=int, default=4000, help="tokens of the long prompt")
    parser.add_argument("--short", type=int, nargs="+", default=[8, 16, 32], help="tokens of the short prompts")
    parser.add_argument("--answer", type=int, default=64, help="tokens of the answer whose cost is reported")
    parser.add_argument("--repeats", type=int, default=3, help="how many long prompts")
    return parser.parse_args()


def greedy(max_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def probe(llm: LLM, prompt: list[int]) -> tuple[float, float]:
    """The seconds to a request's first token, and those of each later step."""
    began = time.perf_counter()
    first, *later = (update.time for update in llm.stream(prompt, greedy(PROBE_TOKENS)))
    return first - began, (later[-1] - first) / len(later)


def lone_steps(llm: LLM, prompt: list[int]) -> Iterator[float]:
    """Start a long prompt. Until it is read, let it take a few steps alone and yield their mean time."""
    done: Future[object] = Future()
    llm.engine.submit(prompt, greedy(1), done.set_result)
    while True:
        before = llm.engine.stats()
        while (now := llm.engine.stats()).steps < before.steps + STEPS_BETWEEN and not done.done():
            time.sleep(0.01)
        if done.done():
            return
        yield (now.step_seconds - before.step_seconds) / (now.steps - before.steps)


def main() -> None:
    arguments = parse_arguments()
    llm, draw = LLM(arguments.model), random.Random(0)

    def prompt(length: int) -> list[int]:
        """Of random tokens, which the prefix cache cannot know."""
        return [draw.randrange(llm.engine.vocab_size) for _ in range(length)]

    idle = {length: median(probe(llm, prompt(length))[0] for _ in range(7)) for length in arguments.short}
    waits: dict[int, list[float]] = {length: [] for length in arguments.short}
    extras, taken, began = [], 0.0, time.perf_counter()
    for _ in range(arguments.repeats):
        for step in lone_steps(llm, prompt(arguments.long)):
            time.sleep(draw.uniform(0, step))
            length = arguments.short[len(extras) % len(arguments.short)]
            wait, shared_step = probe(llm, prompt(length))
            waits[length].append(wait / idle[length])
            extras.append(shared_step - step)
            taken += idle[length] + (PROBE_TOKENS - 1) * extras[-1]
    alone = (time.perf_counter() - began - taken) / arguments.repeats

    print(f"The long prompt takes {alone:.1f} s. Each token of a short answer adds {median(extras) * 1e3:.1f} ms.")
    print("tokens  idle ms  arrivals  median wait  worst wait  long prompt later by")
    for length, ratios in waits.items():
        if ratios:
            later = (idle[length] + (arguments.answer - 1) * median(extras)) / alone
            print(
                f"{length:6} {idle[length] * 1e3:8.0f} {len(ratios):9} {median(ratios):11.1f}x {max(ratios):10.1f}x"
                f" {later:21.1%}"
            )


if __name__ == "__main__":
    main()
