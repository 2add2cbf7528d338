"""What does one pass of a model cost, by the number of its rows?"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, cycle, islice

import torch

from benchmarks.models import BF16, Q4_K_M, SMOL_1_7B, SMOL_135M, engine_arguments
from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.settings import Settings
from benchmarks.tables import number, unit_table
from forerun.bench.machine import measure_bandwidth
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.ops.cpu import CpuOps
from forerun.paging.layout import CacheSizes, StateSlots, pages_for
from forerun.runtime.batch import Guess, Segment
from forerun.runtime.cache import KVCache
from forerun.runtime.loader import load_model
from forerun.runtime.runner import Runner
from forerun.runtime.sample_text import use_sample_text
from forerun.runtime.spec import read_spec

ROWS, PROMPT = (1, 4, 8, 12), 240
_ROUNDS_PER_REPEAT = 5
_ORDINARY_BYTE = 0x3C  # repeated, it is a modest number in every type of cache


def measure(settings: Settings, model: str, weights: str, context: int = 200) -> Figures:
    runner = _load(settings, model, weights, context + PROMPT)
    pages, spec, turns = range(pages_for(context + PROMPT)), runner.model.spec, count()

    def time_pass(rows: int) -> float:
        """A prompt, or a token and a binary tree of guesses with the commit of its last path."""
        first = next(turns)  # other tokens each time, which choose other experts
        tokens = list(islice(cycle(runner.sample_text), first, first + rows))
        segment, ancestries = Segment(pages, context, tokens, state=StateSlots(0)), [0]
        if rows != PROMPT:
            for node in range(1, rows):
                ancestries.append(ancestries[(node - 1) // 2] | 1 << node - 1)
            segment = segment._replace(text=tokens[:1], guesses=list(map(Guess, tokens[1:], ancestries[1:])))
        began = time.perf_counter()
        runner.run([segment], range(rows - len(ancestries), rows))
        runner.cache.commit(segment, [guess for guess in range(rows) if ancestries[-1] >> guess & 1])
        return time.perf_counter() - began

    trees = median_ms(time_pass, ROWS, settings)
    prompt = statistics.median(time_pass(PROMPT) for _ in range(settings.repeats))
    return {
        "ms": trees,
        "gb_per_second": runner.model.pass_bytes / trees["1"] / 1e6,
        "prompt_ms": 1e3 * prompt,
        "prompt_gop_per_second": (PROMPT * spec.pass_flops + 2 * spec.output.size) / prompt / 1e9,
        "bare_gb_per_second": measure_bandwidth(runner.model.ops) / 1e9,
    }


def median_ms(time_pass: Callable[[int], float], rows: Sequence[int], settings: Settings) -> dict[str, float]:
    """By the number of rows. They take turns, so that a drift in the machine's speed touches them all alike."""
    rounds = [[time_pass(each) for each in rows] for _ in range(_ROUNDS_PER_REPEAT * settings.repeats)]
    columns = zip(*rounds, strict=True)
    return {str(each): 1e3 * statistics.median(times) for each, times in zip(rows, columns, strict=True)}


def _load(settings: Settings, model: str, weights: str, length: int) -> Runner:
    """With a cache that seems to hold a text of this length."""
    arguments = engine_arguments(settings, model, weights)
    checkpoint, ops = Checkpoint.open(arguments["model"]), CpuOps()
    spec, pages = read_spec(checkpoint), pages_for(length)
    checkpoint.fetch_weights()
    loaded = load_model(checkpoint, ops, spec.dtype, arguments["quantization"])
    runner = Runner(loaded, KVCache(ops, spec, CacheSizes(pages, spec.window, pages, 1), spec.dtype))
    use_sample_text(runner, checkpoint.load_tokenizer())
    for layer in runner.cache.state.pages.values():
        layer.keys.view(torch.uint8).fill_(_ORDINARY_BYTE)
        layer.values.view(torch.uint8).fill_(_ORDINARY_BYTE)
    return runner


def _table(results: Results) -> str:
    def cells(figures: Figures) -> list[str]:
        one, *more = (figures["ms"][str(rows)] for rows in ROWS)
        return list(map(number, [one, *more, *(figures[key] for key in rates)]))

    rates = ("gb_per_second", "prompt_ms", "prompt_gop_per_second")
    header = ["Model", "Weights", "1 row, ms", *(f"{rows} rows" for rows in ROWS[1:]), "1 row, GB/s"]
    text = unit_table([*header, f"Prompt of {PROMPT}, ms", "Its GOP/s"], results, cells)
    bare = [figures["bare_gb_per_second"] for _, figures in results if figures]
    return f"{text}\n\nA bare sum in PyTorch reads {number(max(bare))} GB/s from this memory." if bare else text


def _unit(model: str, weights: str) -> Unit:
    return Unit(model, weights, partial(measure, weights=weights), needs_llama_cpp=weights == Q4_K_M)


PART = Part(
    "passes",
    [
        *(_unit(SMOL_1_7B, weights) for weights in (BF16, Q4_K_M, "int4")),
        Unit(SMOL_1_7B, "int4 after 4,000 tokens", partial(measure, weights="int4", context=4000)),
        *(_unit(SMOL_135M, weights) for weights in ("int8", "int4")),
    ],
    {"passes": _table},
)
