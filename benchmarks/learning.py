"""What does learning while serving bring, and what does it cost? Each experiment starts from an empty cache.

python benchmarks/learning.py idle MODEL --minutes 30 --input PROMPTS --per-task 2
    Leaves `forerun serve` alone, and then times the head that it has learnt against lookup and plain decoding.
python benchmarks/learning.py cost MODEL --minutes 10
    Sends requests at random moments of learning, and each again while learning is held. Also follows memory.
python benchmarks/learning.py wait MODEL --minutes 2
    Sends 100 requests at random moments of learning, and times each from its arrival to the start of its first pass.
    Also finds the longest stretch between two pauses, which is what a request could wait at the worst moment.
python benchmarks/learning.py narrow MODEL --minutes 30 [--input PROMPTS]
    One engine gets 300 requests of one kind and another gets none. Both heads are timed on further requests.
    A file needs more than 300 prompts. Without one, the requests ask for notes as JSON.
"""

import argparse
import gc
import json
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest.mock import patch

import extraction
import psutil
import rich
from served import serving

from forerun import LLM, SamplingParams
from forerun.bench import EngineMode, measure, read_workload, summarize
from forerun.bench.lineup import Lineup
from forerun.bench.machine import Machine
from forerun.bench.mode import Question, Reply
from forerun.bench.summary import decoding_speed
from forerun.bench.tables import speeds
from forerun.config import EngineConfig
from forerun.engine.idle import note_busy
from forerun.files import Row
from forerun.runtime.runner import Runner
from forerun.training.pausing import PausingModel, ServingPauser
from forerun.training.recorder import Recorder

NEW_REQUESTS = 20
TRIALS = 100


def idle(arguments: argparse.Namespace, scratch: Path) -> None:
    with serving(arguments.model, ["--speculative-model", "[self]"]) as server:
        time.sleep(60 * arguments.minutes)
        print(*(line for line in server.log.read_text().splitlines() if "Fitted" in line or "WARN" in line), sep="\n")
    compare(arguments, {"[self]": "[self]", "lookup": "[ngram]"}, read_workload(arguments.input, arguments.per_task))


def narrow(arguments: argparse.Namespace, scratch: Path) -> None:
    rows = read_workload(arguments.input or write_notes(scratch / "notes.jsonl", arguments.requests + NEW_REQUESTS))
    taught, new = rows[: arguments.requests], rows[arguments.requests :][:NEW_REQUESTS]
    if not new:
        raise SystemExit(f"The file needs more than {arguments.requests} prompts.")
    params = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    with LLM(arguments.model, learn_dir=scratch / "narrow", max_num_seqs=4) as llm:
        began = time.monotonic()
        llm.chat([row.conversation() for row in taught], params)
        time.sleep(60 * arguments.minutes)
        seconds = time.monotonic() - began  # the other may learn while this one was answering, too
    os.environ["FORERUN_CACHE"] = str(scratch / "general")
    with LLM(arguments.model, learn=True):
        time.sleep(seconds)
    compare(arguments, {"narrow": str(scratch / "narrow"), "general": "[self]", "lookup": "[ngram]"}, new)


def cost(arguments: argparse.Namespace, scratch: Path) -> None:
    params = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    questions = [Question(row.conversation(), params, False) for row in read_workload(arguments.input, 1)]
    note_busy(True)  # holds learning, as a request would
    with LLM(arguments.model, learn=True) as llm:
        mode, worker = EngineMode(llm), llm.engine._thread._core._executor

        def held(question: Question) -> Reply:
            note_busy(True)
            time.sleep(0.3)
            observers = worker.observers
            worker.observers = [each for each in observers if not isinstance(each, Recorder)]
            (reply,) = mode.answer([question])
            worker.observers = observers
            return reply

        def learning(question: Question) -> Reply:
            note_busy(False)
            time.sleep(random.uniform(0.1, 2 * arguments.gap))
            return mode.answer([question])[0]

        for question in questions:
            held(question)
        memory, end = [resident()], time.monotonic() + 60 * arguments.minutes
        threading.Thread(target=follow_memory, args=[memory], daemon=True).start()
        pairs = []
        while time.monotonic() < end:
            question = questions[len(pairs) // 2 % len(questions)]
            if len(pairs) % 2:  # the second run of a question finds the controller tuned to it
                pairs.append((learning(question), held(question)))
            else:
                pairs.append((held(question), learning(question))[::-1])
        print(llm.engine.stats().learning)
        print(f"Learning added at most {max(memory) - memory[0]:.2f} GB.")
    delays = sorted(1000 * ((ours.first - ours.asked) - (base.first - base.asked)) for ours, base in pairs)
    print(f"Of {len(pairs)} first tokens, the median was {statistics.median(delays):.0f} ms later.")
    print(f"The least delay, which is noise, was {delays[0]:.0f} ms, and the most {delays[-1]:.0f} ms.")
    ratios = [decoding_speed([[ours]]) / decoding_speed([[base]]) for ours, base in pairs if ours.later_tokens]
    margin = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"Decoding was {statistics.geometric_mean(ratios):.3f} ± {margin:.3f} times as fast.")


def wait(arguments: argparse.Namespace, scratch: Path) -> None:
    starts: list[float] = []  # of the passes for requests
    stretches: dict[str, tuple[float, float]] = {}  # the longest that ended at each line, by the clock and in CPU time
    resumed, run, pause = (0.0, 0.0), Runner.run, ServingPauser.__call__

    def timed_run(runner: Runner, *rest, **named):
        if not isinstance(runner.model, PausingModel):
            starts.append(time.monotonic())
        return run(runner, *rest, **named)

    def timed_pause(pauser: ServingPauser, seconds: float = 0.0) -> None:
        nonlocal resumed
        if resumed[0]:
            caller = sys._getframe(1)
            line = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
            stretch = time.monotonic() - resumed[0], time.thread_time() - resumed[1]
            stretches[line] = max(stretches.get(line, stretch), stretch)
        pause(pauser, seconds)
        resumed = time.monotonic(), time.thread_time()

    waits, draw = [], random.Random(0)
    with LLM(arguments.model, learn=True) as llm:
        gc.freeze()  # as `forerun serve` does
        with patch.object(Runner, "run", timed_run), patch.object(ServingPauser, "__call__", timed_pause):
            for trial in range(TRIALS):
                gap = draw.uniform(0.1, 1.9) * 60 * arguments.minutes / TRIALS
                starts.clear()
                arrival = time.monotonic() + gap  # a wait for the GIL on waking counts too
                time.sleep(gap)
                llm.generate(f"Question {trial}: why is the sky blue?", SamplingParams(max_tokens=1), use_tqdm=False)
                waits.append(1000 * (starts[0] - arrival))
        print(llm.engine.stats().learning)
    print(f"Of {TRIALS} requests, the median waited {statistics.median(waits):.0f} ms, and the worst {max(waits):.0f}.")
    for line, (seconds, cpu) in sorted(stretches.items(), key=lambda item: item[1], reverse=True)[:5]:
        print(f"Up to {1000 * seconds:.0f} ms ({1000 * cpu:.0f} of CPU time) passed before the pause at {line}.")


def compare(arguments: argparse.Namespace, drafters: dict[str, str], rows: list[Row]) -> None:
    params = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    with Lineup() as lineup:
        for name, drafter in drafters.items():
            lineup.add(
                name, EngineConfig(model=arguments.model, speculative_model=drafter, num_gpu_blocks_override=256)
            )
        lineup.add_plain("plain", like=next(iter(drafters)))
        summaries = summarize(measure(lineup.modes, rows, params), "plain")
    rich.print(speeds(summaries).for_terminal())
    overall = {summary.mode: summary.merit for summary in summaries if summary.task is None}
    first, second, *_ = drafters
    print(f"{first} is {overall[first] / overall[second]:.2f} times as fast as {second}.")
    if any(summary.differing for summary in summaries):
        raise SystemExit("A text differed from plain decoding's.")


def write_notes(path: Path, count: int) -> Path:
    draw, ask = random.Random(0), "Give this note's name, city, item, quantity and day as one JSON object."
    records = ({key: draw.choice(values) for key, values in extraction.FIELDS.items()} for _ in range(count))
    prompts = (f"{ask}\n\n{draw.choice(extraction.NOTES).format(**record)}" for record in records)
    path.write_text("".join(json.dumps({"task": "extraction", "prompt": prompt}) + "\n" for prompt in prompts))
    return path


def resident() -> float:
    return psutil.Process().memory_info().rss / 1e9


def follow_memory(samples: list[float]) -> None:
    while True:
        samples.append(resident())
        time.sleep(0.05)


def main() -> None:
    experiments = {each.__name__: each for each in (idle, cost, wait, narrow)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--input", type=Path, help="prompts, in place of the built-in ones")
    parser.add_argument("--per-task", type=int, help="for idle")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--gap", type=float, default=10, help="for cost: the mean seconds between requests")
    parser.add_argument("--requests", type=int, default=300, help="for narrow")
    arguments = parser.parse_args()
    print(Machine.here())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(FORERUN_CACHE=str(Path(scratch, "cache")), FORERUN_PACKED_GB="0")
        experiments[arguments.experiment](arguments, Path(scratch))


if __name__ == "__main__":
    main()
