"""What an EAGLE-3 costs beside an 8B model, both in int4 with random weights: a tree's drafting, and the first token.

python benchmarks/eagle3_cost.py
"""

import time
from statistics import median

import torch

from forerun import SamplingParams
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.dummy import RandomTensors
from forerun.config import EngineConfig
from forerun.config.model_fields import Fields
from forerun.drafters.published.eagle3 import Eagle3
from forerun.drafters.published.network import Design, Network
from forerun.drafters.published.target import Target
from forerun.drafters.top_k import TopK
from forerun.runtime.spec import Storages
from forerun.speculation.fixed import FixedShape
from forerun.startup import load_worker
from forerun.step import MAX_GUESSES, Admission, Chunk, StepPlan

SHAPES = [(1, 1, 1, 1), (2, 1, 1, 1), (2, 2, 1, 1)]
PROMPT, PAGES, VOCABULARY, ROUNDS = 48, 16, 32_000, 6


class RandomDrafter(RandomTensors):
    def integers(self, name, length):
        return torch.arange(length)  # offsets to every second token


def load():
    config = EngineConfig(model="llama-3-8b", load_format="dummy", quantization="int4", num_gpu_blocks_override=PAGES)
    checkpoint = Checkpoint.open_dummy(config.model)
    worker = load_worker(config, checkpoint, checkpoint.load_tokenizer())
    model, own = worker.runner.model, checkpoint.config | {"num_hidden_layers": 1, "draft_vocab_size": VOCABULARY}
    kind = Eagle3("random", Fields(own, "its config"), Target(checkpoint, model.spec))
    storages = Storages.of(kind.dtype, "int4")
    design = Design(kind, RandomDrafter(torch.bfloat16, model.ops.device), storages, storages)
    print(
        f"Weights read in a pass: {model.pass_bytes / 1e9:.2f} GB. Drafter: {design.weight_bytes(False) / 1e9:.2f} GB."
    )
    network = Network(design, worker.runner, kind.dtype)
    return worker, kind.drafter(kind, network, TopK(model.ops, 4), PAGES * 16, sharing=True)


def step(worker, drafter, shape, plan):
    """The result, and the seconds of the whole step. Without a shape there is no drafter."""
    worker.policy, worker.observers = (FixedShape(drafter, shape), [drafter]) if shape else (None, [])
    began = time.perf_counter()
    result = worker.run(plan)
    return result, time.perf_counter() - began


def measure(worker, drafter):
    pages, params = list(range(PAGES)), SamplingParams(temperature=0)
    first, plain, drafting = {False: [], True: []}, [], {shape: [] for shape in SHAPES}
    after_pass = {False: [], True: []}  # far steadier than the difference of two passes
    for turn in range(2 * ROUNDS):
        drafts = turn % 4 in (1, 2)  # neither always goes first
        admission = Admission(turn, list(range(PROMPT)), PROMPT, 200, params, 0, 0, frozenset())
        plan = StepPlan([Chunk(turn, 0, PROMPT, pages)], [admission])
        result, seconds = step(worker, drafter, drafts and SHAPES[0], plan)
        first[drafts].append(seconds)
        after_pass[drafts].append(seconds / result.target_seconds - 1)
        length = PROMPT
        for shape in SHAPES:
            result, seconds = step(
                worker, drafter, drafts and shape, StepPlan([Chunk(turn, length, 1, pages, MAX_GUESSES)])
            )
            length += len(result.sequences[0].tokens)
            (drafting[shape] if drafts else plain).append(result.draft_seconds if drafts else seconds)
        worker.run(StepPlan([], released=[turn]))
    print(f"A plain step: {1000 * median(plain):.0f} ms")
    for shape, seconds in drafting.items():
        print(f"Drafting {list(shape)}: {1000 * median(seconds):.0f} ms, {median(seconds) / median(plain):.1%}")
    ratios = ", ".join(f"{late / early:.3f}" for early, late in zip(first[False], first[True], strict=True))
    print(f"First token of {PROMPT}: {median(first[False]):.2f} s, and {median(first[True]):.2f} s with it ({ratios})")
    print(f"Work after its pass: {median(after_pass[False]):.2%} of it, and {median(after_pass[True]):.2%} with it")


if __name__ == "__main__":
    measure(*load())
