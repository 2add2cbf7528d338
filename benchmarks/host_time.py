"""What does a speculative step cost the host, when the models' passes cost nothing?

python benchmarks/host_time.py --against /path/to/another/environment/bin/python

The whole engine runs, with a draft model and lookup. Each model's pass is a look-up in a table of logits, whose time
is subtracted, as is that of the kernels that sample and move keys. The controller is told that passes cost what an 8B
target's and a 1B drafter's should on an H100, so it grows the trees that it would grow there.
Times are the CPU time of the engine's thread.
"""

import argparse
import cProfile
import json
import os
import pstats
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

VOCABULARY = 1024
PROMPT, ANSWER = 300, 64
TARGET_SECONDS = {1: 6.0e-3, 32: 6.3e-3, 64: 6.6e-3, 128: 7.6e-3}
DRAFT_SECONDS = {1: 0.8e-3, 32: 0.85e-3, 64: 0.9e-3, 128: 1.1e-3}


class Bench:
    """An engine of whichever Forerun this interpreter has. That may be as old as commit 1d5e469."""

    def __init__(self, folder: Path, shape: list[int] | None, profile: cProfile.Profile | None) -> None:
        import numpy as np
        import torch

        from forerun import LLM
        from forerun.ops.cpu import CpuOps
        from forerun.runtime.cost import PassCost
        from forerun.runtime.model import Model, Replayed
        from forerun.runtime.runner import Runner
        from forerun.worker import Worker

        sys.path.append(str(Path(__file__).parents[1]))
        from tests.tiny import write_tiny_model

        self.totals: Counter[str] = Counter()
        self._requests, self._subtracted, self._passes = 0, 0.0, 0
        # Some tokens are common, and the drafter's logits stray from the target's.
        random = np.random.default_rng(0)
        target = 2 * random.gumbel(size=(VOCABULARY, VOCABULARY)) - 2 * np.log(np.arange(VOCABULARY) + 10)
        tables = {2: target, 1: target + random.normal(0, 1.2, target.shape)}  # by the model's layers
        tables = {layers: table.astype(np.float32) for layers, table in tables.items()}
        self._prompts = lambda count, seed: np.random.default_rng(seed).zipf(1.2, (count, PROMPT)) % VOCABULARY

        def states(batch: Any) -> Any:
            """A token's followers go by it alone. So phrases recur, and only sampling keeps the text from looping."""
            self._passes += 1
            return torch.from_numpy(batch.arrays()[0])  # the tokens

        def logits(model: Any, x: Any) -> Any:
            return torch.from_numpy(tables[model.spec.layers][x.numpy()])

        Model.run = self._untimed(lambda model, batch, *_, **__: Replayed(states(batch), None))
        Model.logits = self._untimed(logits)
        for kernel in {"sample", "choose", "move"} & vars(CpuOps).keys():  # an older Forerun has the second name
            setattr(CpuOps, kernel, self._untimed(getattr(CpuOps, kernel)))
        Runner.measure = lambda runner: PassCost(TARGET_SECONDS if runner.model.spec.layers == 2 else DRAFT_SECONDS)
        observe = PassCost.observe
        PassCost.observe = lambda cost, load, seconds: observe(cost, load, cost.seconds(load))

        try:
            from forerun.engine.thread import EngineThread as Loop
        except ModuleNotFoundError:
            from forerun.engine.loop import Loop
        run, step, last = Worker.run, Loop._step, []

        def noting(worker: Any, plan: Any) -> Any:
            last[:] = plan, run(worker, plan)
            return last[1]

        def timed(loop: Any) -> None:
            self._subtracted, self._passes = 0.0, 0
            began = time.thread_time()
            profile.runcall(step, loop) if profile else step(loop)
            seconds = time.thread_time() - began - self._subtracted
            plan, result = last
            if len(plan.chunks) == self._requests and all(chunk.count == 1 for chunk in plan.chunks):
                guesses = sum(len(each.guesses) for each in result.sequences)
                tokens = sum(len(each.tokens) for each in result.sequences)
                self.totals.update(steps=1, seconds=seconds, guesses=guesses, tokens=tokens, levels=self._passes - 1)

        Worker.run, Loop._step = noting, timed
        sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 1024}
        self._llm = LLM(
            write_tiny_model(folder / "target", **sizes),
            speculative_model=str(write_tiny_model(folder / "draft", num_hidden_layers=1, **sizes)),
            speculative_config={"shape": shape} if shape else {},
            device="cpu",
            max_num_seqs=32,
            num_gpu_blocks_override=2048,
            max_num_batched_tokens=32 * PROMPT,
        )

    def _untimed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            began = time.thread_time()
            result = function(*arguments, **options)
            self._subtracted += time.thread_time() - began
            return result

        return call

    def round(self, requests: int, seed: int, temperature: float) -> dict[str, float]:
        """Totals over the steps in which all the requests decode. Alone, four requests follow one another."""
        from forerun import SamplingParams

        self._requests, self.totals = requests, Counter()
        engine, ended, text = self._llm.engine, threading.Semaphore(0), []
        params = SamplingParams(temperature=temperature, seed=seed, max_tokens=ANSWER, ignore_eos=True)

        def hear(update: Any) -> None:
            text.append(update.token_ids)
            if update.finish_reason:
                ended.release()

        prompts = self._prompts(max(requests, 4), seed).tolist()
        for first in range(0, len(prompts), requests):
            batch = [engine.prepare(prompt, params, hear) for prompt in prompts[first : first + requests]]
            engine.start(batch)
            for _ in batch:
                ended.acquire()
        self._llm.reset_prefix_cache()  # which also waits for the last step
        return {**self.totals, "text": sum(map(sum, text))}


def compare(commands: dict[str, list[str]], arguments: argparse.Namespace) -> None:
    """The sides take turns, on the same prompts. The first round only warms them up."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    sides = {name: subprocess.Popen([*command, "--side"], **pipes) for name, command in commands.items()}
    print("requests  side     ms a step (least to most)  guesses  draft passes  tokens  share of the other's time")
    for requests in arguments.requests:
        rounds: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
        for seed in range(arguments.rounds + 1):
            for name, side in sides.items():
                print(json.dumps([requests, seed, arguments.temperature]), file=side.stdin, flush=True)
                rounds[name].append(json.loads(side.stdout.readline()))
            if len({each[-1]["text"] for each in rounds.values()}) > 1:
                sys.exit("The two sides wrote different tokens.")
        times = {name: [1e3 * each["seconds"] / each["steps"] for each in rounds[name][1:]] for name in sides}
        for name, own in times.items():
            total = sum(map(Counter, rounds[name][1:]), Counter())
            guesses, levels, tokens = (total[key] / total["steps"] for key in ("guesses", "levels", "tokens"))
            share = statistics.median(a / b for a, b in zip(own, times.get("other", own), strict=True))
            print(
                f"{requests:8}  {name:5} {statistics.median(own):12.2f} ({min(own):5.2f} to {max(own):5.2f})"
                f" {guesses:8.1f} {levels:13.2f} {tokens:7.2f} {share:10.3f}"
            )
    for side in sides.values():
        side.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", metavar="PYTHON", help="the interpreter of an environment with another Forerun")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32], choices=range(1, 33), metavar="N")
    parser.add_argument("--shape", type=int, nargs="+", metavar="WIDTH", help="also time trees of this fixed shape")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--profile", action="store_true", help="list the dearest functions instead")
    parser.add_argument("--side", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["FORERUN_NUM_THREADS"] = "1"  # as beside a GPU, no other thread spins while Python runs
    if not (arguments.side or arguments.profile):
        commands = {"this": [sys.executable, __file__]}
        if arguments.shape:
            commands["fixed"] = [*commands["this"], "--shape", *map(str, arguments.shape)]
        if arguments.against:
            commands["other"] = [arguments.against, __file__]
        compare(commands, arguments)
        return
    with tempfile.TemporaryDirectory() as folder:
        profile = cProfile.Profile() if arguments.profile else None
        bench = Bench(Path(folder), arguments.shape, profile)
        for line in sys.stdin if arguments.side else ():
            print(json.dumps(bench.round(*json.loads(line))), flush=True)
        for requests in arguments.requests if profile else ():
            print(bench.round(requests, 0, arguments.temperature))
            pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(90)
            profile.clear()


if __name__ == "__main__":
    main()
