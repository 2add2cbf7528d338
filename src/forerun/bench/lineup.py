"""Forerun's own modes in a benchmark: plain decoding and each drafter, on one copy of the target."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import cycle, islice

from forerun.bench.local import EngineMode
from forerun.bench.steps import Step, StepRecorder
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig, SamplingParams
from forerun.engine import Engine
from forerun.engine.executor import Executor, start_executor
from forerun.llm import LLM
from forerun.ops import create_ops
from forerun.ops.platform import Memory
from forerun.ops.types import Storage
from forerun.paging.layout import CacheSizes
from forerun.runtime.footprint import Footprint
from forerun.runtime.runner import Runner
from forerun.runtime.sample_text import sample_tokens
from forerun.runtime.spec import read_spec
from forerun.startup import load_worker
from forerun.startup.loader import ModelLoader
from forerun.startup.selfcheck import checked
from forerun.text.tokenizer import Tokenizer

_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
_STEPS_EACH = 2


class Lineup(ExitStack):
    """Engines that take turns, and so can share the target's weights and cache. Leaving it closes them.

    Ranks and an asynchronous drafter hold their models in other processes, so with those there is one engine.
    """

    def __init__(self) -> None:
        super().__init__()
        self.modes: dict[str, EngineMode] = {}
        self._recorders: dict[LLM, StepRecorder] = {}
        self._loader: _SharedLoader | None = None

    def add(self, name: str, config: EngineConfig) -> None:
        """The first to be added sizes the cache, so it should be the one with the largest drafter."""
        recorders = []

        def start(config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Executor:
            recorders.append(StepRecorder(self._start(config, checkpoint, tokenizer)))
            return recorders[0]

        llm = self.enter_context(LLM.around(Engine(config, start)))
        self.modes[name], self._recorders[llm] = EngineMode(llm), recorders[0]

    def add_plain(self, name: str, like: str) -> None:
        """The mode `like`, with speculation turned off for each request."""
        self.modes[name] = EngineMode(self.modes[like].llm, speculate=False)

    def take_steps(self, name: str) -> list[Step]:
        """Those that this mode's engine has run since they were last taken."""
        return self._recorders[self.modes[name].llm].take()

    def time_every_size(self, name: str) -> list[Step]:
        """Plain steps of all sizes: a whole chunk of a prompt, then a full batch that dwindles to one sequence."""
        llm = self.modes[name].llm
        config, info = llm.engine.config, llm.engine.info
        pages = info.cache.window_pages or info.pages
        most = min(info.cache.states or config.max_num_seqs, config.max_num_batched_tokens, max(pages // 4, 1))
        sizes = [*(size for size in _BATCHES if size < most), most]
        lengths = [1 + _STEPS_EACH * sum(size > place for size in sizes) for place in range(most)]

        def run(prompts: list[list[int]], lengths: Sequence[int]) -> None:
            llm.reset_prefix_cache()
            params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, speculate=False) for n in lengths]
            llm.generate(prompts, params, use_tqdm=False)

        # Rows that are alike would choose the same experts, and a step would seem cheaper than it is.
        text = sample_tokens(llm.engine.tokenizer, llm.engine.vocab_size)
        openings = dict.fromkeys([*text, *range(min(most, llm.engine.vocab_size))])
        self.take_steps(name)
        run([list(islice(cycle(text or openings), min(config.max_num_batched_tokens, info.max_model_len - 1)))], [1])
        run([[token] for token in islice(cycle(openings), most)], lengths)
        return self.take_steps(name)

    def _start(self, config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Executor:
        if not config.in_process:
            return start_executor(config, checkpoint, tokenizer)
        if self._loader is None:
            ops = checked(create_ops(config.backend, config.device, config.threads), config, read_spec(checkpoint))
            self._loader = _SharedLoader(config, ops)
        else:
            first = next(iter(self.modes.values())).llm.engine.info
            config = dataclasses.replace(config, num_gpu_blocks_override=first.pages, max_model_len=first.max_model_len)
            self._loader.config = config
        return load_worker(config, checkpoint, tokenizer, self._loader)


class _SharedLoader(ModelLoader):
    """Loads the target once."""

    _held = 0  # bytes of the target and its cache, once they are loaded
    _target: Runner | None = None

    def memory(self) -> Memory:
        memory = super().memory()
        return memory._replace(total=memory.total + self._held, available=memory.available + self._held)

    def load(self, checkpoint: Checkpoint, dtype: Storage, quantization: Storage | None, sizes: CacheSizes) -> Runner:
        if self._target is None:
            self._target = super().load(checkpoint, dtype, quantization, sizes)
            model = self._target.model
            self._held = model.nbytes + Footprint.of(model.spec, self._target.cache.dtype, dtype).cache_bytes(sizes)
        return self._target
