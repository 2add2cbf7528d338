"""Times a model's shape with random weights: plain decoding against the memory's bandwidth, and a tree against a row.

The weights' values touch these figures only through the choice of experts. They decide how often guesses are accepted,
so nothing here speculates.
"""

import statistics
import time
from dataclasses import dataclass, replace
from itertools import cycle, islice
from queue import SimpleQueue

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig, SamplingParams
from forerun.engine import Engine
from forerun.errors import GenerationError, InputError
from forerun.outputs import Update
from forerun.runtime.batch import Guess, Segment
from forerun.runtime.runner import Runner
from forerun.startup import load_worker
from forerun.step import StateSlots, pages_for
from forerun.text.tokenizer import Tokenizer
from forerun.worker import Worker

TREE_NODES = 32
_CONTEXT = 512
_TOKENS = 64
_ROUNDS = 15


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


def time_shape(config: EngineConfig) -> ShapeTimes:
    workers: list[Worker] = []

    def start(config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Worker:
        workers.append(load_worker(config, checkpoint, tokenizer))
        return workers[0]

    engine = Engine(replace(config, load_format="dummy", max_num_seqs=1), start)
    try:
        context = min(_CONTEXT, engine.info.max_model_len - _TOKENS)
        if context < 1:
            raise InputError(f"Timing needs a context of more than {_TOKENS} tokens. Choose another shape.")
        token_seconds = _decode(engine, [token % engine.vocab_size for token in range(context)])
        # The engine is idle and will run nothing more, so its cache is free to use.
        runner = workers[0].runner
        row_seconds, tree_seconds = _passes(runner, context)
    finally:
        engine.close()
    info, bandwidth = engine.info, rated_bandwidth(runner.model.ops.device)
    return ShapeTimes(info.backend, context, info.pass_bytes, token_seconds, row_seconds, tree_seconds, bandwidth)


def rated_bandwidth(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    return 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8 or None  # two transfers a cycle; kHz; bits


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
    sizes, tokens = runner.cache.sizes, cycle(range(runner.model.spec.vocab_size))
    pages = range(pages_for(context + TREE_NODES))
    window_pages = [page % sizes.window_pages for page in pages] if sizes.window else None
    text = Segment(pages, 0, list(islice(tokens, context)), (), window_pages, StateSlots(0) if sizes.states else None)
    runner.run([text], [])
    ancestries = [0]  # of a binary tree, whose root is text
    for node in range(1, TREE_NODES):
        ancestries.append(ancestries[(node - 1) // 2] | 1 << node - 1)

    def seconds(nodes: int) -> float:
        guesses = [Guess(next(tokens), ancestry) for ancestry in ancestries[1:nodes]]
        segment = text._replace(start=context, text=[next(tokens)], guesses=guesses)
        began = time.perf_counter()
        runner.run([segment], range(segment.rows)).logits[0, 0].item()  # reading a logit waits for the device
        return time.perf_counter() - began

    rows, trees = zip(*((seconds(1), seconds(TREE_NODES)) for _ in range(_ROUNDS)), strict=True)
    return statistics.median(rows), statistics.median(trees)
