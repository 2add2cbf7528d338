"""Runs the frozen target over many scripts at once, and records what a head learns from."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.drafters.head.network import unit_scale
from forerun.ops import create_ops
from forerun.ops.noise import noise_key
from forerun.ops.types import Draw
from forerun.runtime.batch import Segment
from forerun.runtime.cache import Cache
from forerun.runtime.loader import load_model
from forerun.runtime.runner import Runner
from forerun.runtime.spec import read_spec
from forerun.startup.budget import Budget, Footprint, memory_of
from forerun.step import pages_for
from forerun.training.corpus import Lesson
from forerun.training.scripts import Part, Script
from forerun.training.settings import TeacherQuantization

_ALTERNATIVES = 32  # of the target's distribution at each token, the likeliest that are kept
_CHUNK = 32  # tokens of one text in one pass
_MIN_P = 0.03
_LANES = 32


@dataclass
class _Lane:
    """A run of pages, and the text that is being written in them."""

    pages: range
    number: int = 0
    tokens: list[int] = field(default_factory=list)
    cached: int = 0
    parts: list[Part] = field(default_factory=list)
    """What is left of the script. The first part's given tokens are already in `tokens`."""
    answer: int = 0
    """Where the tokens that the current part writes begin."""
    rows: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)


class Teacher:
    """Writing in a large batch costs about as much a token as reading, so it keeps every lane busy."""

    def __init__(
        self,
        runner: Runner,
        scripts: Iterator[tuple[int, Script]],
        taps: Sequence[int],
        stop_tokens: Collection[int],
        lanes: int,
        length: int,
    ) -> None:
        """The runner's cache must hold `lanes` texts of `length` tokens. The scripts are numbered, and endless."""
        self.model = runner.model
        self._runner = runner
        self._scripts = scripts
        self._taps = taps
        self._stop_tokens = stop_tokens
        self._length = length
        pages = pages_for(length)
        self._lanes = [_Lane(range(lane * pages, (lane + 1) * pages)) for lane in range(lanes)]
        self.tokens = 0
        """How many it has scored."""

    def step(self) -> list[Lesson]:
        """One pass. Returns the texts that it finished."""
        lanes = self._lanes
        for lane in lanes:
            if not lane.parts:
                self._begin(lane)
        segments = [Segment(lane.pages, lane.cached, lane.tokens[lane.cached :][:_CHUNK]) for lane in lanes]
        counts = [segment.rows for segment in segments]
        logits, hidden = self._runner.run(segments, range(sum(counts)), self._taps, range(sum(counts)))
        assert hidden is not None
        best = logits.log_softmax(1).topk(min(_ALTERNATIVES, logits.shape[1]))
        hidden = unit_scale(hidden)
        columns = hidden.half().cpu(), best.indices.int().cpu(), best.values.half().cpu()
        self.tokens += sum(counts)

        finished = []
        end = 0
        for lane, count in zip(lanes, counts, strict=True):
            end += count
            states, tokens, logprobs = (column[end - count : end].clone() for column in columns)
            lane.rows.append((states, tokens, logprobs))
            lane.cached += count
            if lane.cached == len(lane.tokens) and not self._write(lane, logits[end - 1 : end]):
                finished.append(self._end(lane))
        return finished

    def stop(self) -> list[Lesson]:
        """The unfinished texts, as far as they got."""
        return [self._end(lane) for lane in self._lanes if lane.rows]

    def _begin(self, lane: _Lane) -> None:
        lane.number, script = next(self._scripts)
        tokens = list(script[0].given[: self._length])
        # Texts tend to open alike, with a system message. The lane's last text has left that in the cache.
        most = min(lane.cached, len(tokens) - 1)
        lane.cached = next((at for at in range(most) if lane.tokens[at] != tokens[at]), most)
        lane.tokens, lane.parts, lane.answer = tokens, list(script), len(tokens)

    def _write(self, lane: _Lane, logits: Tensor) -> bool:
        """Add what comes next, the target's token or the next part's. False if the text is over."""
        part, room = lane.parts[0], self._length - len(lane.tokens)
        if room and len(lane.tokens) - lane.answer < part.written:
            draw = Draw(part.temperature, min_p=_MIN_P, key=noise_key(lane.number, 0, len(lane.tokens)))
            (best,) = self.model.ops.choose(logits, [draw])
            if best and best[0][0] not in self._stop_tokens:
                lane.tokens.append(best[0][0])
                return True
        if len(lane.parts) == 1 or not room:
            return False
        del lane.parts[0]
        lane.tokens += lane.parts[0].given[:room]
        lane.answer = len(lane.tokens)
        return len(lane.tokens) > lane.cached

    def _end(self, lane: _Lane) -> Lesson:
        hidden, alternatives, logprobs = map(torch.cat, zip(*lane.rows, strict=True))
        answer = lane.cached if len(lane.parts) > 1 else lane.answer if lane.parts[0].written else 0
        lane.parts, lane.rows = [], []
        return Lesson(lane.number, lane.tokens[: lane.cached], answer, hidden, alternatives, logprobs)


def load_teacher(
    config: EngineConfig,
    checkpoint: Checkpoint,
    quantization: TeacherQuantization,
    scripts: Iterator[tuple[int, Script]],
    taps: Sequence[int],
    length: int,
) -> Teacher:
    """With as many lanes as memory has room for. On a CPU integers are faster, and teach nearly the same."""
    spec, ops = read_spec(checkpoint), create_ops(config.backend, config.device)
    on_cpu = ops.device.type == "cpu"
    if quantization == "auto":
        config = replace(config, quantization=config.quantization or ("int8" if on_cpu else None))
    else:
        config = replace(config, quantization=None if quantization == "none" else quantization)
    dtype = config.dtype_for(spec.dtype)
    sizes, _ = Budget(replace(config, max_model_len=length), spec, dtype, memory_of(ops)).cache(Footprint())
    lanes = min(sizes.pages // pages_for(length), _LANES if on_cpu else 2 * _LANES)
    model = load_model(checkpoint, ops, dtype, config.quantization)
    runner = Runner(model, Cache(ops, spec, sizes, dtype))
    return Teacher(runner, scripts, taps, checkpoint.eos_tokens, lanes, length)
