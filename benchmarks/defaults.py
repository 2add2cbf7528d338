"""What does a model gain at the default settings? Times each answer beside plain decoding of the same prompt.

    python benchmarks/defaults.py MODEL PROMPTS [--quantization int4] [--temperature 0.8]

PROMPTS is JSON Lines with a `task` and a `prompt`. A repeat takes the next prompt of each task, from an empty prefix
cache. Plain decoding's speed does not depend on the text, so it writes only a few tokens, and reuses the prompt. With
--paired, both write as many tokens and read the prompt, in alternating order, for ratios near 1 and the first token.
"""

import argparse
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from forerun import LLM, SamplingParams

PLAIN_TOKENS = 13


class Run(NamedTuple):
    tokens: int
    """After the first, like the passes and the seconds."""
    passes: int
    seconds: float
    first_token: float


def answer(llm: LLM, prompt: str, params: SamplingParams) -> Run:
    messages = [{"role": "user", "content": prompt}]
    (output,) = llm.chat(messages, params, use_tqdm=False, chat_template_kwargs={"enable_thinking": False})
    times = output.metrics
    seconds, wait = times.finished_time - times.first_token_time, times.first_token_time - times.arrival_time
    return Run(len(output.outputs[0].token_ids) - 1, output.speculation.passes - 1, seconds, wait)


def speed(runs: Sequence[Run]) -> float:
    return sum(run.tokens for run in runs) / sum(run.seconds for run in runs)


def gain(pairs: Sequence[tuple[Run, Run]]) -> float:
    return speed([default for default, _ in pairs]) / speed([plain for _, plain in pairs])


def interval(ratios: Sequence[float]) -> str:
    """The geometric mean, and two standard errors on either side."""
    logs = [math.log(ratio) for ratio in ratios]
    mean, error = statistics.fmean(logs), 2 * statistics.stdev(logs) / math.sqrt(len(logs))
    return f"{math.exp(mean):.2f} ({math.exp(mean - error):.2f} to {math.exp(mean + error):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--quantization")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--paired", action="store_true")
    arguments = parser.parse_args()
    tasks = defaultdict(list)
    for row in map(json.loads, arguments.prompts.read_text(encoding="utf-8").splitlines()):
        tasks[row["task"]].append(row["prompt"])

    llm, pairs = LLM(arguments.model, quantization=arguments.quantization), defaultdict(list)
    for repeat in range(arguments.repeats):
        for task, prompts in tasks.items():
            runs = {}
            for speculate in (False, True) if arguments.paired and repeat % 2 else (True, False):
                is_whole = speculate or arguments.paired
                if is_whole:
                    llm.reset_prefix_cache()
                tokens = arguments.tokens if is_whole else PLAIN_TOKENS
                params = SamplingParams(
                    temperature=arguments.temperature, seed=repeat, max_tokens=tokens, speculate=speculate
                )
                runs[speculate] = answer(llm, prompts[repeat % len(prompts)], params)
            pairs[task].append((runs[True], runs[False]))

    every = [pair for own in pairs.values() for pair in own]
    tokens_a_pass = sum(default.tokens for default, _ in every) / sum(default.passes for default, _ in every)
    print(f"Plain: {speed([plain for _, plain in every]):.1f} tokens a second. Tokens a pass: {tokens_a_pass:.2f}.")
    repeats = ", ".join(f"{gain(own):.2f}" for own in zip(*pairs.values(), strict=True))
    print(f"Over plain: {gain(every):.2f}. By repeat: {repeats}.")
    print("By task:", ", ".join(f"{task} {gain(own):.2f}" for task, own in pairs.items()))
    if arguments.paired:
        for task, own in (pairs | {"all": every}).items():
            print(f"Paired, {task}: {interval([gain([pair]) for pair in own if pair[0].tokens])}")
        print("First token:", interval([default.first_token / plain.first_token for default, plain in every]))


if __name__ == "__main__":
    main()
