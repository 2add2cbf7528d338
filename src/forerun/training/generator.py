"""Generates training data: an engine core of its own runs many prompts at once, and an observer keeps each row."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig, SamplingParams
from forerun.drafters.head.network import unit_scale
from forerun.engine import EngineCore, Request
from forerun.ops import create_ops
from forerun.ops.types import Storage
from forerun.outputs import Update
from forerun.paging.layout import PAGE_SLOTS, CacheSizes, pages_for
from forerun.runtime.cache import KVCache
from forerun.runtime.runner import Runner
from forerun.runtime.spec import read_spec
from forerun.sampling.grammar import GrammarCompiler
from forerun.speculation.observer import Observation, Observer
from forerun.speculation.sequence import SequenceState
from forerun.startup import load_worker
from forerun.startup.loader import ModelLoader
from forerun.startup.selfcheck import checked
from forerun.step import Admission, WorkerInfo
from forerun.text.tokenizer import Tokenizer
from forerun.training.dataset import Example
from forerun.training.memory import Shares
from forerun.training.pausing import NO_PAUSE, Pauser, PausingModel
from forerun.training.prompts import Piece, Prompt
from forerun.training.settings import TeacherQuantization
from forerun.worker import Worker

TEXT_TOKENS = 1024
"""The longest text that is generated or read."""

_ALTERNATIVES = 32  # of the target's distribution at each token, the likeliest that are kept
_RANKED_LOGITS = 1 << 20  # between two pauses
_MIN_P = 0.03  # keeps a sampled text from going astray
_IDLE_LOGITS = 5_000_000  # in a pass beside a server, since sampling from them cannot pause
_IDLE_ROWS = 96  # in such a pass: enough to use the arithmetic
_USUAL_LENGTH = 384  # the tokens of cache for each text of a batch; of longer texts, fewer run at once

Prompts = Iterator[tuple[int, Prompt]]
"""An endless series of prompts, each with the number by which a dataset knows it."""


def likeliest(logits: Tensor, pause: Pauser) -> tuple[Tensor, Tensor]:
    """An example's `alternatives` and `logprobs`."""
    best = []
    for rows in logits.split(max(_RANKED_LOGITS // logits.shape[1], 1)):
        pause()
        best.append(rows.log_softmax(1).topk(min(_ALTERNATIVES, logits.shape[1])))
    logprobs, tokens = map(torch.cat, zip(*best, strict=True))
    return tokens.int().cpu(), logprobs.half().cpu()


@dataclass
class _Text:
    """An example under way. Each piece of its prompt is a request, which begins with all that came before."""

    number: int
    pieces: list[Piece]
    """What is left of the prompt. The first piece's given tokens are already in `tokens`."""
    tokens: list[int] = field(default_factory=list)
    answer: int = 0
    """Where the tokens that the target writes for the current piece begin."""
    rows: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    """For each pass: the hidden states, the likeliest tokens and their log-probabilities."""
    scored: range = range(0)
    """The positions that `rows` are for."""

    def example(self) -> Example:
        hidden, alternatives, logprobs = (torch.cat(rows)[: len(self.scored)] for rows in zip(*self.rows, strict=True))
        end = self.scored.stop
        answer = end if len(self.pieces) > 1 else self.answer if self.pieces[0].written else 0
        return Example(self.number, self.tokens[:end], answer, hidden, alternatives, logprobs)


class _Scorer(Observer):
    """Keeps each row of a text once, although a later piece or a preemption has some computed again."""

    wants_logits = True

    def __init__(self, taps: Sequence[int], texts: dict[int, _Text], pause: Pauser) -> None:
        self.taps = tuple(taps)
        self._texts = texts
        self._pause = pause

    def first_wanted(self, sequence: SequenceState) -> int:
        return self._texts[sequence.admission.sequence_id].scored.stop

    def observe(self, sequence: SequenceState, seen: Observation) -> None:
        assert seen.logits is not None
        rows = unit_scale(seen.hidden).half().cpu(), *likeliest(seen.logits, self._pause)
        text = self._texts[sequence.admission.sequence_id]
        if seen.start > text.scored.stop:  # the prefix cache gave the rest, so another text has the rows up to here
            text.scored, text.rows = range(seen.start, seen.start), []
        text.rows.append(rows)
        text.scored = range(text.scored.start, seen.start + len(seen.hidden))


class DataGenerator:
    """Turns prompts into examples. It keeps its batch full, where writing a token is about as cheap as reading one."""

    def __init__(
        self,
        config: EngineConfig,
        worker: Worker,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        prompts: Prompts,
        taps: Sequence[int],
        pause: Pauser = NO_PAUSE,
    ) -> None:
        """Nothing else may use `worker`. `taps` are the layers whose hidden states an example keeps."""
        self.model = worker.runner.model
        self._texts: dict[int, _Text] = {}
        worker.observers.append(_Scorer(taps, self._texts, pause))
        self._core = EngineCore(config, worker, tokenizer, streaming=False)
        self._batch, self._longest = config.max_num_seqs, worker.info.max_model_len
        self._prompts, self._pause = prompts, pause
        ends = *checkpoint.eos_tokens, tokenizer.eos_token
        self._stop_tokens = frozenset(token for token in ends if token is not None)
        self._sequence_ids = itertools.count()
        self._updates: list[tuple[int, Update]] = []
        self._finished_tokens = 0

    @property
    def tokens(self) -> int:
        """How many tokens the target has scored, those of unfinished texts included."""
        return self._finished_tokens + sum(len(text.scored) for text in self._texts.values())

    def step(self) -> list[Example]:
        """One pass. Returns the texts that it finished."""
        while len(self._texts) < self._batch:
            self._pause()
            number, prompt = next(self._prompts)
            self._begin_piece(_Text(number, list(prompt)))
        self._updates.clear()
        self._core.step()

        finished = []
        for sequence_id, update in self._updates:
            text = self._texts[sequence_id]
            text.tokens += [token for token in update.token_ids if token not in self._stop_tokens]
            if update.finish_reason is None:
                continue
            del self._texts[sequence_id]
            if len(text.pieces) > 1 and len(text.tokens) < self._longest and not update.error:
                del text.pieces[0]
                self._begin_piece(text)
            else:
                self._finished_tokens += len(text.scored)
                finished.append(text.example())
        return finished

    def close(self) -> list[Example]:
        """Free the KV cache. Returns the texts under way, as far as they got."""
        del self._core
        return [text.example() for text in self._texts.values() if text.scored]

    def _begin_piece(self, text: _Text) -> None:
        piece, sequence_id, updates = text.pieces[0], next(self._sequence_ids), self._updates
        text.tokens = [*text.tokens, *piece.given][: self._longest]
        text.answer = len(text.tokens)
        self._texts[sequence_id] = text
        admission = Admission(
            sequence_id=sequence_id,
            tokens=list(text.tokens),
            prompt_length=text.answer,
            max_length=min(text.answer + piece.written, self._longest),
            params=SamplingParams(temperature=piece.temperature, min_p=_MIN_P),
            seed=text.number,
            sample_index=0,
            stop_tokens=self._stop_tokens,
        )
        self._core.add(Request([admission], lambda update: updates.append((sequence_id, update)), self._abort))

    def _abort(self, request: Request) -> None:
        """A request that held the core's own method would keep the core, and its KV cache, alive after `close`."""
        self._core.abort(request)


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
    prompts: Prompts,
    taps: Sequence[int],
    length: int,
) -> DataGenerator:
    """Loads the target for texts of up to `length` tokens."""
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
        enforce_eager=True,  # its passes are too large to gain from graphs
    )
    loader = _SmallCacheLoader(config, checked(ops, config, read_spec(checkpoint)))
    worker = load_worker(config, checkpoint, tokenizer, loader)
    return DataGenerator(config, worker, checkpoint, tokenizer, prompts, taps)


def generator_beside(
    model: PausingModel,
    serving: WorkerInfo,
    shares: Shares,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    prompts: Prompts,
    taps: Sequence[int],
) -> DataGenerator:
    """On a serving engine's weights. It has a KV cache of its own, so it neither sees nor evicts users' prefixes."""
    spec = model.spec
    rows = min(model.most_rows, _IDLE_ROWS, _IDLE_LOGITS // spec.vocab_size)
    config = EngineConfig(model=checkpoint.name, max_num_seqs=min(shares.texts, rows), max_num_batched_tokens=rows)
    length = min(TEXT_TOKENS, spec.context, shares.cache.pages * PAGE_SLOTS)
    runner = Runner(model, KVCache(model.ops, spec, shares.cache, shares.dtype))
    info = replace(serving, cache=shares.cache, max_model_len=length, drafters=())
    worker = Worker(runner, None, 0, GrammarCompiler(tokenizer, spec.vocab_size), info)
    return DataGenerator(config, worker, checkpoint, tokenizer, prompts, taps, model.pause)
