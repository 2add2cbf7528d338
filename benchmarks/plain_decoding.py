"""How fast is plain decoding, beside another version of Forerun or beside transformers?

python benchmarks/plain_decoding.py HuggingFaceTB/SmolLM2-1.7B-Instruct --other ../old/.venv/bin/python

Each engine has a process of its own. They take turns on short runs, so that a ratio has many pairs behind it.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from scipy import stats

Run = Callable[[list[int], int], tuple[float, float]]
"""From a prompt and a number of tokens to write, the seconds until the first and those after it."""

TEXT = "Explain, step by step and with one worked example, how a compiler turns a loop into machine code. "


def forerun_engine(model: str) -> tuple[Run, int]:
    from forerun import LLM, SamplingParams

    llm = LLM(model, speculative_model=None, enable_prefix_caching=False, max_model_len=1024, max_num_seqs=1)

    def run(prompt: list[int], tokens: int) -> tuple[float, float]:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        times = llm.generate([prompt], params, use_tqdm=False)[0].metrics
        return times.first_token_time - times.arrival_time, times.finished_time - times.first_token_time

    return run, llm.engine.info.pass_bytes


def transformers_engine(model: str, dtype: str) -> tuple[Run, int]:
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    @torch.inference_mode()
    def run(prompt: list[int], tokens: int) -> tuple[float, float]:
        times, cache, new = [time.perf_counter()], None, torch.tensor([prompt])
        for _ in range(tokens):
            output = network(new, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache, new = output.past_key_values, output.logits.argmax(-1)
            times.append(time.perf_counter())
        return times[1] - times[0], times[-1] - times[1]

    return run, 0


def serve(model: str, engine: str) -> None:
    run, pass_bytes = forerun_engine(model) if engine == "forerun" else transformers_engine(model, engine)
    print(pass_bytes, flush=True)
    for line in sys.stdin:
        print(json.dumps(run(*json.loads(line))), flush=True)


def ratio(ours: list[float], theirs: list[float]) -> str:
    """Of the speeds: the geometric mean over the pairs, and its 95% interval."""
    logs = [math.log(other / own) for own, other in zip(ours, theirs, strict=True)]
    low, high = stats.t.interval(0.95, len(logs) - 1, statistics.fmean(logs), stats.sem(logs))
    return f"{math.exp(statistics.fmean(logs)):.3f} ({math.exp(low):.3f} to {math.exp(high):.3f})"


def compare(arguments: argparse.Namespace) -> None:
    from transformers import AutoTokenizer

    engines = {"this": (sys.executable, "forerun")} | {python: (python, "forerun") for python in arguments.other}
    engines |= {f"transformers {dtype}": (sys.executable, dtype) for dtype in arguments.transformers}
    prompt = AutoTokenizer.from_pretrained(arguments.model).encode(TEXT * arguments.prompt)[: arguments.prompt]
    times: dict[str, list[list[float]]] = {name: [] for name in engines}
    with ExitStack() as cleanup:
        children, pass_bytes = {}, {}
        for name, (python, engine) in engines.items():
            command = [python, __file__, arguments.model, "--serve", engine]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            children[name], pass_bytes[name] = cleanup.enter_context(child), int(child.stdout.readline())
        for turn in range(1 + arguments.rounds):  # the first warms up
            for name in list(engines)[:: -1 if turn % 2 else 1]:
                print(json.dumps([prompt, arguments.tokens]), file=children[name].stdin, flush=True)
                times[name].append(json.loads(children[name].stdout.readline()))

    columns = {name: [list(column) for column in zip(*runs[1:], strict=True)] for name, runs in times.items()}
    for name, (reading, writing) in columns.items():
        speed = (arguments.tokens - 1) / statistics.fmean(writing)
        line = f"{name}: reads {len(prompt) / statistics.fmean(reading):.1f} tokens/s, writes {speed:.2f} tokens/s"
        print(line + (f", {speed * pass_bytes[name] / 1e9:.1f} GB/s of weights" if pass_bytes[name] else ""))
        if name != "this":
            ours = columns["this"]
            print(f"  this over it: reading {ratio(ours[0], reading)}, writing {ratio(ours[1], writing)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--other", nargs="+", default=[], metavar="PYTHON", help="of another version's environment")
    parser.add_argument("--transformers", nargs="+", default=[], choices=["bfloat16", "float32"])
    parser.add_argument("--prompt", type=int, default=96, help="its tokens")
    parser.add_argument("--tokens", type=int, default=13, help="to write in each run")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.model, arguments.serve)
    else:
        compare(arguments)


if __name__ == "__main__":
    main()
