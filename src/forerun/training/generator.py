"""Runs many prompts at once through the engine's scheduler and worker, and records what a head learns from."""

import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig, SamplingParams
from forerun.drafters.head.model import head_spec
from forerun.drafters.head.network import unit_scale
from forerun.ops import create_ops
from forerun.ops.types import Storage
from forerun.runtime.cache import Cache
from forerun.runtime.runner import Runner
from forerun.runtime.spec import read_spec
from forerun.sampling.grammar import GrammarCompiler
from forerun.scheduler import Scheduler
from forerun.speculation.observer import Observation, Observer
from forerun.speculation.sequence import SequenceState
from forerun.startup import load_worker
from forerun.startup.loader import ModelLoader
from forerun.startup.selfcheck import checked
from forerun.step import PAGE_SLOTS, Admission, CacheSizes, pages_for
from forerun.text.tokenizer import Tokenizer
from forerun.training.dataset import SHARD_TOKENS, Dataset, Example
from forerun.training.frozen_target import Pause, never_pause
from forerun.training.memory import Shares
from forerun.training.pausing import PausingModel
from forerun.training.prompts import Piece, Prompt
from forerun.training.settings import TeacherQuantization
from forerun.worker import Worker

_ALTERNATIVES = 32  # of the target's distribution at each token, the likeliest that are kept
TEXT_TOKENS = 1024
_MIN_P = 0.03
_IDLE_ROWS = 96  # in a pass beside a server, whose sampling cannot pause
_USUAL_LENGTH = 384  # the tokens of cache for each text of a batch; of longer texts, fewer run at once


def likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """An example's `alternatives` and `logprobs`."""
    best = logits.log_softmax(1).topk(min(_ALTERNATIVES, logits.shape[1]))
    return best.indices.int().cpu(), best.values.half().cpu()


@dataclass
class _Text:
    """A prompt under way. Each of its parts is a sequence, whose prompt is all that came before."""

    number: int
    parts: list[Piece]
    """What is left of the prompt. The first part's given tokens are already in `tokens`."""
    tokens: list[int] = field(default_factory=list)
    answer: int = 0
    """Where the tokens that the current part writes begin."""
    max_length: int = 0
    """Where they end, at the latest."""
    rows: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    scored: range = range(0)
    """The positions that `rows` are for."""

    def example(self) -> Example:
        hidden, alternatives, logprobs = (torch.cat(rows)[: len(self.scored)] for rows in zip(*self.rows, strict=True))
        end = self.scored.stop
        answer = end if len(self.parts) > 1 else self.answer if self.parts[0].written else 0
        return Example(self.number, self.tokens[:end], answer, hidden, alternatives, logprobs)


class _Scorer(Observer):
    """Keeps each row of a text once, although a later part or a preemption has some computed again."""

    wants_logits = True

    def __init__(self, taps: Sequence[int], texts: dict[int, _Text], pause: Pause) -> None:
        self._pause = pause
        self.taps = tuple(taps)
        self._texts = texts

    def first_wanted(self, sequence: SequenceState) -> int:
        return self._texts[sequence.admission.sequence_id].scored.stop

    def observe(self, sequence: SequenceState, seen: Observation) -> None:
        start, hidden, logits = seen.start, seen.hidden, seen.logits
        assert logits is not None
        self._pause()
        text = self._texts[sequence.admission.sequence_id]
        if start > text.scored.stop:  # the prefix cache gave the rest, so another text has all the rows up to here
            text.scored, text.rows = range(start, start), []
        text.rows.append((unit_scale(hidden).half().cpu(), *likeliest(logits)))
        text.scored = range(text.scored.start, start + len(hidden))


class DataGenerator:
    """Writing in a large batch costs about as much a token as reading, so it keeps the batch full."""

    def __init__(
        self,
        config: EngineConfig,
        worker: Worker,
        prompts: Iterator[tuple[int, Prompt]],
        taps: Sequence[int],
        stop_tokens: Collection[int],
        pause: Pause = never_pause,
    ) -> None:
        """The prompts are numbered, and endless."""
        self.model = worker.runner.model
        self._worker = worker
        self._scheduler = Scheduler(config, worker.info, streaming=False)
        self._batch = config.max_num_seqs
        self._prompts = prompts
        self._stop_tokens = frozenset(stop_tokens)
        self._sequence_ids = itertools.count()
        self._texts: dict[int, _Text] = {}
        self._finished_tokens = 0
        worker.observers.append(_Scorer(taps, self._texts, pause))

    @property
    def tokens(self) -> int:
        """How many it has scored."""
        return self._finished_tokens + sum(len(text.scored) for text in self._texts.values())

    def step(self) -> list[Example]:
        """One pass. Returns the texts that it finished."""
        while len(self._texts) < self._batch:
            number, prompt = next(self._prompts)
            self._begin_part(_Text(number, list(prompt)))
        plan = self._scheduler.schedule()
        result = self._worker.run(plan)
        self._scheduler.update(result)

        finished = []
        for chunk, outcome in zip(plan.chunks, result.sequences, strict=True):
            text = self._texts[chunk.sequence_id]
            written = [token for token in outcome.tokens if token not in self._stop_tokens]
            text.tokens += written
            is_full = chunk.start + chunk.count + len(written) == text.max_length
            if not (is_full or outcome.error or written != outcome.tokens):
                continue
            del self._texts[chunk.sequence_id]
            self._scheduler.remove(chunk.sequence_id)
            if len(text.parts) > 1 and len(text.tokens) < self._worker.info.max_model_len and not outcome.error:
                del text.parts[0]
                self._begin_part(text)
            else:
                self._finished_tokens += len(text.scored)
                finished.append(text.example())
        return finished

    def unfinished(self) -> list[Example]:
        """The texts under way, as far as they got."""
        return [text.example() for text in self._texts.values() if text.scored]

    def _begin_part(self, text: _Text) -> None:
        part, longest = text.parts[0], self._worker.info.max_model_len
        text.tokens = [*text.tokens, *part.given][:longest]
        text.answer = len(text.tokens)
        text.max_length = min(text.answer + part.written, longest)
        admission = Admission(
            sequence_id=next(self._sequence_ids),
            tokens=list(text.tokens),
            prompt_length=text.answer,
            max_length=text.max_length,
            params=SamplingParams(temperature=part.temperature, min_p=_MIN_P),
            seed=text.number,
            sample_index=0,
            stop_tokens=self._stop_tokens,
        )
        self._texts[admission.sequence_id] = text
        self._scheduler.add(admission)


def teach(
    generator: DataGenerator,
    dataset: Dataset,
    is_enough: Callable[[int, float], bool],
    clock: Callable[[], float] = time.monotonic,
) -> None:
    """Add examples to the dataset, until its tokens and the seconds that they took are enough."""
    earlier_tokens, earlier_seconds = dataset.tokens, dataset.seconds
    began = saved = clock()
    examples: list[Example] = []
    try:
        while not is_enough(earlier_tokens + generator.tokens, earlier_seconds + clock() - began):
            examples += generator.step()
            if sum(len(example.hidden) for example in examples) >= SHARD_TOKENS:
                full, examples, now = examples, [], clock()
                dataset.add(full, now - saved)
                saved = now
    finally:  # Ctrl-C, too, keeps the texts that were being written.
        if examples := examples + generator.unfinished():
            dataset.add(examples, clock() - saved)


class _SmallCacheLoader(ModelLoader):
    """Finished texts stay in the prefix cache, where they would come to fill a cache of any size for no gain."""

    def scored_rows(self) -> int:
        return self.config.max_num_batched_tokens

    def load(self, checkpoint: Checkpoint, dtype: Storage, quantization: Storage | None, sizes: CacheSizes) -> Runner:
        pages = min(sizes.pages, self.config.max_num_seqs * pages_for(_USUAL_LENGTH))
        window_pages, saved_states = min(sizes.window_pages, pages), min(sizes.saved_states, sizes.states + 1)
        sizes = sizes._replace(pages=pages, window_pages=window_pages, saved_states=saved_states)
        return super().load(checkpoint, dtype, quantization, sizes)


def load_generator(
    config: EngineConfig,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    quantization: TeacherQuantization,
    prompts: Iterator[tuple[int, Prompt]],
    taps: Sequence[int],
    length: int,
) -> DataGenerator:
    """For texts of up to `length` tokens. On a CPU integers are faster, and teach nearly the same."""
    ops = create_ops(config.backend, config.device, config.threads)
    if quantization == "auto":
        config = replace(config, quantization=config.quantization or ops.platform.data_quantization)
    else:
        config = replace(config, quantization=None if quantization == "none" else quantization)
    sequences, tokens = ops.platform.data_batch
    config = replace(
        config,
        max_model_len=length,
        gpu_memory_utilization=config.memory_share,  # the loader bounds the cache by the batch
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        speculative_model=None,
        enforce_eager=True,  # a pass with taps replays no graph
    )
    loader = _SmallCacheLoader(config, checked(ops, config, read_spec(checkpoint)))
    worker = load_worker(config, checkpoint, tokenizer, loader)
    return DataGenerator(config, worker, prompts, taps, _stop_tokens(checkpoint, tokenizer))


def generator_beside(
    serving: Worker,
    model: PausingModel,
    shares: Shares,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    prompts: Iterator[tuple[int, Prompt]],
) -> DataGenerator:
    """On a serving worker's weights. It has a cache of its own, so it neither sees nor evicts users' prefixes."""
    rows = min(model.most_rows, _IDLE_ROWS)
    config = EngineConfig(model=checkpoint.name, max_num_seqs=min(shares.texts, rows), max_num_batched_tokens=rows)
    length = min(TEXT_TOKENS, model.spec.context, shares.cache.pages * PAGE_SLOTS)
    runner = Runner(model, Cache(model.ops, model.spec, shares.cache, serving.runner.cache.dtype))
    info = replace(serving.info, cache=shares.cache, max_model_len=length, drafters=())
    worker = Worker(runner, None, 0, GrammarCompiler(tokenizer, model.spec.vocab_size), info)
    taps = head_spec(model.spec).taps
    return DataGenerator(config, worker, prompts, taps, _stop_tokens(checkpoint, tokenizer), model.pause)


def _stop_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[int]:
    return [token for token in (*checkpoint.eos_tokens, tokenizer.eos_token) if token is not None]
