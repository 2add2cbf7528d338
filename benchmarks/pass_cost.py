"""What does one pass of a model cost, by the number of rows?

python benchmarks/pass_cost.py HuggingFaceTB/SmolLM2-1.7B-Instruct --rows 1 6 8 128

A pass of up to 32 rows is a token and a binary tree of guesses, and its time includes the commit of the deepest path.
A longer one reads a prompt. With --dummy, a config is enough and the weights are random.
"""

import argparse
import statistics
import time
from itertools import count, cycle, islice

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.ops.cpu import CpuOps
from forerun.paging.layout import CacheSizes, StateSlots, pages_for
from forerun.runtime.batch import Guess, Segment
from forerun.runtime.cache import KVCache
from forerun.runtime.loader import load_model
from forerun.runtime.runner import Runner
from forerun.runtime.sample_text import use_sample_text
from forerun.runtime.spec import read_spec

MOST_NODES = 32
ORDINARY_BYTE = 0x3C  # repeated, it is a modest number in every type of cache


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--dummy", action="store_true")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--kv-cache-dtype", choices=["int8"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 6, 8, 12, 24, 128])
    parser.add_argument("--context", type=int, default=200, help="tokens already in the cache")
    parser.add_argument("--repeats", type=int, default=5, help="the median is shown")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    checkpoint, ops = (Checkpoint.open_dummy if arguments.dummy else Checkpoint.open)(arguments.model), CpuOps()
    spec = read_spec(checkpoint)
    checkpoint.fetch_weights()
    started = time.perf_counter()
    model = load_model(checkpoint, ops, spec.dtype, arguments.quantization)
    print(f"{ops.isa}, {ops.threads} threads; loaded in {time.perf_counter() - started:.1f} s")

    table = range(pages_for(arguments.context + max(arguments.rows)))
    sizes = CacheSizes(len(table), spec.window, len(table), 1)
    runner = Runner(model, KVCache(ops, spec, sizes, arguments.kv_cache_dtype or spec.dtype))
    use_sample_text(runner, checkpoint.load_tokenizer())
    for pages in runner.cache.state.pages.values():
        pages.keys.view(torch.uint8).fill_(ORDINARY_BYTE)
        pages.values.view(torch.uint8).fill_(ORDINARY_BYTE)
    for states in runner.cache.state.recurrent.values():
        states.committed.fill_(0.1)
    turns = count()

    def time_pass(rows: int) -> float:
        first = next(turns)  # other tokens each time, which choose other experts
        tokens = list(islice(cycle(runner.sample_text), first, first + rows))
        segment, ancestries = Segment(table, arguments.context, tokens, state=StateSlots(0)), [0]
        if rows <= MOST_NODES:
            for node in range(1, rows):
                ancestries.append(ancestries[(node - 1) // 2] | 1 << node - 1)
            segment = segment._replace(text=tokens[:1], guesses=list(map(Guess, tokens[1:], ancestries[1:])))
        started = time.perf_counter()
        runner.run([segment], range(rows - len(ancestries), rows))
        runner.cache.commit(segment, [guess for guess in range(rows) if ancestries[-1] >> guess & 1])
        return time.perf_counter() - started

    # Row counts take turns, so that a drift in the machine's speed touches them all alike.
    rounds = [[time_pass(rows) for rows in arguments.rows] for _ in range(arguments.repeats)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]

    print("rows        ms  against first   GB/s  GFLOP/s  (GB/s counts the weights that one row reads)")
    for rows, seconds in zip(arguments.rows, medians, strict=True):
        flops = rows * spec.pass_flops + (rows if rows <= MOST_NODES else 1) * 2 * spec.output.size
        print(
            f"{rows:4} {seconds * 1e3:9.2f} {seconds / medians[0]:14.2f}"
            f" {model.pass_bytes / seconds / 1e9:6.1f} {flops / seconds / 1e9:8.0f}"
        )


if __name__ == "__main__":
    main()
