"""What does each kind of quantization cost in perplexity and save in memory, and how fast are the smallest files?"""

import math
import statistics
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from benchmarks.models import BF16, Q4_K_M, SMOL_1_7B
from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.settings import Settings
from benchmarks.tables import MISSING, number, table
from benchmarks.timing import DEFAULT, LLAMA_CPP, PLAIN, engines, gain, llama_cpp_servers, time_against_llama_cpp
from forerun import LLM, SamplingParams
from forerun.errors import InputError

PIECE, PIECES = 512, 2
_FILES = ("Q8_0", Q4_K_M, "Q3_K_M", "Q2_K")
_TIMED = _FILES[2:]  # the headline has Q4_K_M


def measure(settings: Settings, model: str, weights: str) -> Figures:
    text = settings.text()
    peers = llama_cpp_servers(settings, model, weights) if weights in _TIMED else nullcontext({})
    with peers as servers, engines(settings, model, weights) as own:
        llm = own[PLAIN].llm
        figures = {"weights_mb": llm.engine.info.weight_bytes / 1e6, "perplexity": perplexity(llm, text)}
        if servers:
            runs, best = time_against_llama_cpp(replace(settings, repeats=1), model, own, servers)
            figures |= {"over_llama_cpp": gain(runs, DEFAULT, LLAMA_CPP), "llama_cpp_setting": best}
    if (llama_cpp := settings.llama_cpp) and weights in _FILES:
        figures["llama_cpp_perplexity"] = llama_cpp.perplexity(llama_cpp.file(model, weights), text, PIECE, PIECES)
    return figures


def perplexity(llm: LLM, text: str) -> float:
    """As llama-perplexity counts it: the text is cut into pieces, and each is scored after its middle token."""
    tokens = llm.engine.tokenizer.encode(text)
    if len(tokens) < PIECE * PIECES:
        raise InputError(f"Perplexity needs {PIECE * PIECES:,} tokens, but all the prompts have {len(tokens):,}.")
    pieces = [tokens[start : start + PIECE] for start in range(0, PIECE * PIECES, PIECE)]
    scores = [
        output.prompt_logprobs[place][output.prompt_token_ids[place]].logprob
        for output in llm.generate(pieces, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
        for place in range(PIECE // 2 + 1, PIECE)
    ]
    return math.exp(-statistics.fmean(scores))


def _table(results: Results) -> str:
    """Only the rows and columns that have figures, since most need llama.cpp."""

    def cells(figures: Figures) -> list[str]:
        scores = [f"{figures[key]:.2f}" for key in ("perplexity", "llama_cpp_perplexity") if key in figures]
        timed = figures.get("over_llama_cpp")
        speeds = [number(timed["tokens_per_second"]), number(timed["speed_up"])] if timed else []
        return [number(figures["weights_mb"]), *scores, *speeds]

    header = ["Weights", "MB in memory", "Perplexity", "In llama.cpp", "Tokens a second", "Over llama.cpp"]
    rows = [[unit.variant, *cells(figures)] for unit, figures in results if figures]
    return table(header[: max(map(len, rows))], rows) if rows else MISSING


PART = Part(
    "quantized",
    [
        Unit(SMOL_1_7B, weights, partial(measure, weights=weights), needs_llama_cpp=weights in _FILES)
        for weights in (BF16, "int4", *_FILES)
    ],
    {"quantized": _table},
)
