"""What does each model gain at the defaults, over plain decoding and over llama.cpp at its best?"""

import statistics
from collections.abc import Sequence
from functools import partial

from benchmarks.models import LARGE, SMOL_135M, SMOL_360M, weights_at
from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.settings import Settings
from benchmarks.tables import MISSING, number, unit_table, with_range, worst_task
from benchmarks.timing import (
    DEFAULT,
    LLAMA_CPP,
    PLAIN,
    differing,
    engines,
    gain,
    llama_cpp_servers,
    replies,
    time_against_llama_cpp,
)
from forerun.bench import Run
from forerun.bench.summary import decoding_speed


def measure(settings: Settings, model: str, bits: int) -> Figures:
    weights = weights_at(settings, bits)
    with llama_cpp_servers(settings, model, weights) as servers, engines(settings, model, weights) as own:
        runs, best = time_against_llama_cpp(settings, model, own, servers)
        drafters = own[DEFAULT].llm.engine.info.drafters
    return {
        "weights": weights,
        "drafters": list(drafters),
        "default": _speeds(runs, DEFAULT),
        "plain": _speeds(runs, PLAIN),
        "llama_cpp": best and _speeds(runs, LLAMA_CPP) | {"setting": best},
        "over_plain": gain(runs, DEFAULT),
        "over_llama_cpp": best and gain(runs, DEFAULT, LLAMA_CPP),
        "answers": len(replies(runs, DEFAULT)),
        "differing": differing(runs, DEFAULT),
    }


def _speeds(runs: Sequence[Run], mode: str) -> Figures:
    own = replies(runs, mode)
    waits = [reply.first - reply.asked for reply in own]
    return {
        "tokens_per_second": decoding_speed([[reply] for reply in own]),
        "prompt_tokens_per_second": sum(reply.prompt_tokens for reply in own) / sum(waits),
        "first_token_ms": 1e3 * statistics.median(waits),
    }


def _headline(results: Results) -> str:
    def cells(figures: Figures) -> list[str]:
        engines = [figures[key] for key in ("default", "plain", "llama_cpp")]
        speeds = [number(engine and engine["tokens_per_second"]) for engine in engines]
        gains = [with_range(figures[key]) for key in ("over_plain", "over_llama_cpp")]
        return [*speeds, *gains, worst_task(figures["over_plain"])]

    header = ["Model", "Weights", "Tokens a second", "Plain", "llama.cpp's best", "Over plain", "Over llama.cpp"]
    return unit_table([*header, "Worst task, over plain"], results, cells)


def _details(results: Results) -> str:
    def cells(figures: Figures) -> list[str]:
        own, peer = figures["default"], figures["llama_cpp"]
        return [
            number(figures["over_plain"]["tokens_per_pass"]),
            number(own["first_token_ms"]),
            number(own["prompt_tokens_per_second"]),
            *([number(peer["prompt_tokens_per_second"]), f"`{peer['setting']}`"] if peer else [MISSING]),
        ]

    header = ["Model", "Weights", "Tokens a pass", "First token, ms", "Prompt tokens a second", "In llama.cpp"]
    text = unit_table([*header, "Its best setting"], results, cells)
    if not (measured := [figures for _, figures in results if figures]):
        return text
    answers, other = (sum(figures[key] for figures in measured) for key in ("answers", "differing"))
    return f"{text}\n\nOf {answers} answers, {other or 'none'} differed from plain decoding's text."


PART = Part(
    "headline",
    [
        Unit(model, f"{bits} bits", partial(measure, bits=bits))
        for model in (SMOL_135M, SMOL_360M, *LARGE)
        for bits in (16, 4)
    ],
    {"headline": _headline, "details": _details},
)
