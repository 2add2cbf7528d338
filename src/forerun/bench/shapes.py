"""Times a model's shape with random weights: plain decoding, a tree against a row, and a prompt against cuBLAS.

The weights' values touch these figures only through the choice of experts. They decide how often guesses are accepted,
so nothing here speculates.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig, SamplingParams
from forerun.engine import Engine
from forerun.errors import GenerationError, InputError
from forerun.outputs import Update
from forerun.paging.layout import StateSlots, pages_for
from forerun.runtime.batch import Segment, TreeSlots
from forerun.runtime.runner import Runner
from forerun.startup import load_worker
from forerun.text.tokenizer import Tokenizer
from forerun.worker import Worker

TREE_NODES = 32
_CONTEXT = 512
_TOKENS = 64
_ROUNDS = 15
_PROMPT = 2048
_PROMPT_ROUNDS = 5


class PromptTimes(NamedTuple):
    tokens: int
    seconds: float
    """Of the whole pass, with attention and the last row's logits."""
    library_seconds: float
    """Of PyTorch's products alone at the layers' shapes. On a card they are cuBLAS's, in 16 bits."""


@dataclass(frozen=True)
class ShapeTimes:
    backend: str
    context: int
    pass_bytes: int
    token_seconds: float
    """Of plain decoding through the engine: scheduling, the pass and sampling."""
    row_seconds: float
    tree_seconds: float
    """Of one pass with every node's logits, as `row_seconds` is with one row's."""
    bandwidth: float | None
    """The card's rated bytes a second. None on a CPU."""
    prompt: PromptTimes
    tiles: Mapping[str, str | None]
    """For each larger tile of the CUDA back end that the model tried, why some product does without it."""


def time_shape(config: EngineConfig) -> ShapeTimes:
    workers: list[Worker] = []

    def start(config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Worker:
        workers.append(load_worker(config, checkpoint, tokenizer))
        return workers[0]

    engine = Engine(replace(config, load_format="dummy", max_num_seqs=1, max_num_batched_tokens=_PROMPT), start)
    try:
        context = min(_CONTEXT, engine.info.max_model_len - _TOKENS)
        if context < 1:
            raise InputError(f"Timing needs a context of more than {_TOKENS} tokens. Choose another shape.")
        token_seconds = _decode(engine, [token % engine.vocab_size for token in range(context)])
        # The engine is idle and will run nothing more, so its cache is free to use.
        runner = workers[0].runner
        row_seconds, tree_seconds = _passes(runner, context)
        prompt = _prompt(runner, engine.info.max_model_len)
    finally:
        engine.close()
    info, ops = engine.info, runner.model.ops
    times = token_seconds, row_seconds, tree_seconds
    bandwidth = ops.platform.rated_bandwidth()
    return ShapeTimes(info.backend, context, info.pass_bytes, *times, bandwidth, prompt, ops.tile_faults())


def _decode(engine: Engine, prompt: list[int]) -> float:
    updates: SimpleQueue[Update] = SimpleQueue()
    engine.submit(prompt, SamplingParams(temperature=0, max_tokens=_TOKENS, ignore_eos=True), updates.put)
    first = last = updates.get()
    while last.finish_reason is None:
        last = updates.get()
    if last.error is not None:
        raise GenerationError(last.error)
    return (last.time - first.time) / (_TOKENS - 1)


def _passes(runner: Runner, context: int) -> tuple[float, float]:
    """Medians, with the two taking turns. Each row has another token, so that it chooses experts of its own."""
    tokens = cycle(range(runner.model.spec.vocab_size))
    text = _text(runner, list(islice(tokens, context)), room=TREE_NODES)
    runner.run([text], [])
    paths: list[tuple[int, ...]] = [()]  # of a binary tree, whose root is text
    for node in range(1, TREE_NODES):
        paths.append((*paths[(node - 1) // 2], node))

    def seconds(nodes: int) -> float:
        guesses = [(next(tokens), mask) for _, mask in TreeSlots().place(paths[1:nodes])]
        segment = text._replace(start=context, text=[next(tokens)], guesses=guesses)
        began = time.perf_counter()
        runner.run([segment], range(segment.rows)).logits[0, 0].item()  # reading a logit waits for the device
        return time.perf_counter() - began

    rows, trees = zip(*((seconds(1), seconds(TREE_NODES)) for _ in range(_ROUNDS)), strict=True)
    return statistics.median(rows), statistics.median(trees)


def _prompt(runner: Runner, longest: int) -> PromptTimes:
    """Medians, with the two taking turns. The library gets a dense product for each expert that a row chooses."""
    spec, ops = runner.model.spec, runner.model.ops
    rows = min(ops.platform.bulk_rows, _PROMPT, longest)
    text = _text(runner, [token % spec.vocab_size for token in range(rows)])
    counts: Counter[tuple[int, int]] = Counter()
    for matrix, share in spec.body.multiplied():
        counts[matrix.rows, matrix.inputs] += round(share * max(matrix.experts, 1))
    random = partial(torch.randn, dtype=getattr(torch, ops.platform.library_dtype), device=ops.device)
    operands = {shape: (random(rows, shape[1]), random(shape)) for shape in counts}

    def library() -> Tensor:
        for shape in counts.elements():
            result = functional.linear(*operands[shape])
        return result

    def seconds(work: Callable[[], Tensor]) -> float:
        began = time.perf_counter()
        work()[0, 0].item()
        return time.perf_counter() - began

    works = (lambda: runner.run([text], [rows - 1]).logits), library
    _, *rounds = (tuple(map(seconds, works)) for _ in range(1 + _PROMPT_ROUNDS))  # the first warms up
    ours, theirs = zip(*rounds, strict=True)
    return PromptTimes(rows, statistics.median(ours), statistics.median(theirs))


def _text(runner: Runner, tokens: list[int], room: int = 0) -> Segment:
    sizes, pages = runner.cache.sizes, range(pages_for(len(tokens) + room))
    window_pages = [page % sizes.window_pages for page in pages] if sizes.window else None
    return Segment(pages, 0, tokens, (), window_pages, StateSlots(0) if sizes.states else None)
