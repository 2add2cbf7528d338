"""What does a speculative step cost the host, when the models' passes cost nothing?

The whole engine runs, with a draft model and lookup. Each model's pass is a look-up in a table of logits, whose time
is subtracted, as is that of the kernels that sample and move keys. The controller is told that passes cost what an 8B
target's and a 1B drafter's should on an H100, so it grows the trees that it would grow there.
Times are the CPU time of the engine's thread.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.processes import temporary_folder
from benchmarks.settings import Settings
from benchmarks.tables import MISSING, number, table
from forerun import LLM, SamplingParams
from forerun.engine.thread import EngineThread
from forerun.ops.cpu import CpuOps
from forerun.runtime.cost import PassCost
from forerun.runtime.model import Model, Replayed
from forerun.runtime.runner import Runner
from forerun.worker import Worker
from tests.tiny import write_tiny_model

REQUESTS = (1, 32)
_VOCABULARY, _PROMPT, _ROUNDS_PER_REPEAT = 1024, 300, 5
_TARGET, _DRAFT = 2, 1  # The models are told apart by their numbers of layers.
_PASS_SECONDS = {
    _TARGET: {1: 6.0e-3, 32: 6.3e-3, 64: 6.6e-3, 128: 7.6e-3},
    _DRAFT: {1: 0.8e-3, 32: 0.85e-3, 64: 0.9e-3, 128: 1.1e-3},
}


class _Stopwatch:
    """Adds up the steps in which all of `requests` decode, without their kernels."""

    def __init__(self) -> None:
        self.requests = 0
        self.totals: Counter[str] = Counter()
        self._subtracted = 0.0

    @contextmanager
    def installed(self) -> Iterator[None]:
        # Some tokens are common, and the drafter's logits stray from the target's. A token's followers go by it
        # alone, so phrases recur, and only sampling keeps the text from looping.
        random = np.random.default_rng(0)
        target = 2 * random.gumbel(size=(_VOCABULARY, _VOCABULARY)) - 2 * np.log(np.arange(_VOCABULARY) + 10)
        draft = target + random.normal(0, 1.2, target.shape)
        logits = {_TARGET: target.astype(np.float32), _DRAFT: draft.astype(np.float32)}
        run, step, observe, last = Worker.run, EngineThread._step, PassCost.observe, []

        def tokens_as_states(model: Model, batch: Any, *_: Any, **__: Any) -> Replayed:
            return Replayed(torch.from_numpy(batch.arrays()[0]), None)

        def noting(worker: Worker, plan: Any) -> Any:
            last[:] = plan, run(worker, plan)
            return last[1]

        def timed(thread: EngineThread) -> None:
            self._subtracted, began = 0.0, time.thread_time()
            step(thread)
            seconds = time.thread_time() - began - self._subtracted
            plan, result = last
            if len(plan.chunks) == self.requests and all(chunk.count == 1 for chunk in plan.chunks):
                self.totals.update(steps=1, seconds=seconds, guesses=sum(len(own.guesses) for own in result.sequences))

        replacements = {
            (Model, "run"): self._untimed(tokens_as_states),
            (Model, "logits"): self._untimed(lambda model, x: torch.from_numpy(logits[model.spec.layers][x.numpy()])),
            (CpuOps, "sample"): self._untimed(CpuOps.sample),
            (CpuOps, "move"): self._untimed(CpuOps.move),
            (Runner, "measure"): lambda runner: PassCost(_PASS_SECONDS[runner.model.spec.layers]),
            (PassCost, "observe"): lambda cost, load, seconds: observe(cost, load, cost.seconds(load)),
            (Worker, "run"): noting,
            (EngineThread, "_step"): timed,
        }
        with ExitStack() as patches:
            for (owner, name), replacement in replacements.items():
                patches.enter_context(mock.patch.object(owner, name, replacement))
            yield

    def _untimed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            began = time.thread_time()
            result = function(*arguments, **options)
            self._subtracted += time.thread_time() - began
            return result

        return call


def measure(settings: Settings, model: str) -> Figures:
    """It writes its own models. It has one thread, since beside a GPU no other spins while Python runs."""
    watch, sizes = _Stopwatch(), {"vocab_size": _VOCABULARY, "max_position_embeddings": _PROMPT + settings.tokens}
    most = max(REQUESTS)
    with (
        temporary_folder(settings.scratch) as folder,
        watch.installed(),
        LLM(
            write_tiny_model(folder / "target", num_hidden_layers=_TARGET, **sizes),
            speculative_model=str(write_tiny_model(folder / "draft", num_hidden_layers=_DRAFT, **sizes)),
            **{"device": "cpu", "threads": 1, "num_gpu_blocks_override": 2048},
            **{"max_num_seqs": most, "max_num_batched_tokens": most * _PROMPT},
        ) as llm,
    ):
        figures = {}
        for requests in REQUESTS:
            seeds = range(1 + _ROUNDS_PER_REPEAT * settings.repeats)
            _, *rounds = (_round(llm, watch, requests, seed, settings.tokens) for seed in seeds)  # the first warms up
            figures[str(requests)] = {
                "ms": statistics.median(1e3 * each["seconds"] / each["steps"] for each in rounds),
                "guesses": statistics.fmean(each["guesses"] / each["steps"] for each in rounds),
            }
        return figures


def _round(llm: LLM, watch: _Stopwatch, requests: int, seed: int, tokens: int) -> Counter[str]:
    """Alone, four requests follow one another."""
    watch.requests, watch.totals = requests, Counter()
    prompts = (np.random.default_rng(seed).zipf(1.2, (max(requests, 4), _PROMPT)) % _VOCABULARY).tolist()
    params = SamplingParams(temperature=0.7, seed=seed, max_tokens=tokens, ignore_eos=True)
    for first in range(0, len(prompts), requests):
        llm.generate(prompts[first : first + requests], params, use_tqdm=False)
    llm.reset_prefix_cache()  # which also waits for the last step
    return watch.totals


def _table(results: Results) -> str:
    ((_, figures),) = results
    rows = [
        [count, *([number(figures[count][key]) for key in ("ms", "guesses")] if figures else [MISSING])]
        for count in map(str, REQUESTS)
    ]
    return table(["Requests at once", "Host time of a step, ms", "Guesses in a step"], rows)


PART = Part("host-time", [Unit("Tables of logits", "an H100's costs", measure)], {"host-time": _table})
