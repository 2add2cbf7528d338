"""What does one pass of a model cost, by the number of rows?

python benchmarks/pass_cost.py HuggingFaceTB/SmolLM2-1.7B-Instruct --rows 1 6 8 128
"""

import argparse
import statistics
import time

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.ops.cpu import CpuOps
from forerun.runtime.batch import Segment, build_batch
from forerun.runtime.loader import load_model
from forerun.runtime.spec import read_spec
from forerun.step import PAGE_SLOTS

MOST_SCORED_ROWS = 32  # a longer pass is a prefill, which needs the logits of its last row only


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 6, 8, 12, 24, 128])
    parser.add_argument("--context", type=int, default=200, help="tokens already in the cache")
    parser.add_argument("--repeats", type=int, default=5, help="the median is shown")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    checkpoint, ops = Checkpoint.open(arguments.model), CpuOps()
    spec = read_spec(checkpoint)
    checkpoint.fetch_weights()
    started = time.perf_counter()
    model = load_model(checkpoint, ops, spec.dtype, arguments.quantization)
    print(f"{ops.isa}, {ops.threads} threads; loaded in {time.perf_counter() - started:.1f} s")

    table = range((arguments.context + max(arguments.rows)) // PAGE_SLOTS + 1)
    pages = ops.new_pages(spec.layers, len(table), spec.kv_heads, spec.head_dim, getattr(torch, spec.dtype))
    pages.keys.fill_(0.1)
    pages.values.fill_(0.1)

    def scored(rows: int) -> int:
        return rows if rows <= MOST_SCORED_ROWS else 1

    def time_pass(rows: int) -> float:
        batch = build_batch([Segment(table, arguments.context, [row % spec.vocab_size for row in range(rows)])])
        started = time.perf_counter()
        x = model.embed(batch)
        model.run(x, pages, batch)
        model.logits(x[-scored(rows) :])
        return time.perf_counter() - started

    # Row counts take turns, so that a drift in the machine's speed touches them all alike.
    rounds = [[time_pass(rows) for rows in arguments.rows] for _ in range(arguments.repeats)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]

    matrices = [matrix for block in model.blocks for matrix in (block.qkv, block.out, block.up, block.down)]
    weight_bytes = sum(matrix.nbytes for matrix in matrices) + model.output.nbytes
    weights = sum(matrix.inputs * matrix.outputs * (2 if matrix.activation == "swiglu" else 1) for matrix in matrices)
    print("rows        ms  against first   GB/s  GFLOP/s  (weights only)")
    for rows, seconds in zip(arguments.rows, medians, strict=True):
        flops = 2 * (rows * weights + scored(rows) * model.output.inputs * model.output.outputs)
        print(
            f"{rows:4} {seconds * 1e3:9.2f} {seconds / medians[0]:14.2f}"
            f" {weight_bytes / seconds / 1e9:6.1f} {flops / seconds / 1e9:8.0f}"
        )


if __name__ == "__main__":
    main()
