"""What a request gives: an `Update` for each step, and the `RequestOutput` that they add up to."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

from forerun.step import TracedNode

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """One token's log-probability under the target's raw logits."""

    logprob: float
    """The natural logarithm of the token's probability."""
    rank: int
    """1 for the likeliest. At one position no two tokens share a rank, so the top k are those of rank k or less."""
    decoded_token: str
    """The token's text."""


PositionLogprobs = dict[int, Logprob]
"""By token id: the token that stands at a position first, then the likeliest alternatives, best first."""


# `Counter()` takes ten times as long, and a step makes five for each request.
_empty_counter: Callable[[], Counter[Any]] = partial(Counter.__new__, Counter)


@dataclass(slots=True)
class SpeculationStats:
    """How guessing went. `+`, `+=` and `sum` add up those of steps or requests."""

    drafted: int = 0
    """Guesses that the target checked. Those past a stop are not counted."""
    accepted: int = 0
    """Guesses that became part of the text."""
    passes: int = 0
    """Passes of the target that wrote tokens, the first token's included."""
    speculative_passes: int = 0
    """Those of them that checked a guess."""
    drafted_by_depth: Counter[int] = field(default_factory=_empty_counter)
    """`drafted` by depth in the tree, counting from 1."""
    accepted_by_depth: Counter[int] = field(default_factory=_empty_counter)
    """`accepted` by depth in the tree, counting from 1."""
    drafted_by_drafter: Counter[str] = field(default_factory=_empty_counter)
    """`drafted` by the drafter's name."""
    accepted_by_drafter: Counter[str] = field(default_factory=_empty_counter)
    """`accepted` by the drafter's name."""
    backoffs: Counter[str] = field(default_factory=_empty_counter)
    """Passes that checked no guess, by reason."""
    async_hits: int = 0
    """With `speculative_async`, passes that had a draft without waiting for it."""
    async_misses: int = 0
    """With `speculative_async`, the other passes."""

    @property
    def acceptance_rate(self) -> float:
        """The share of guesses accepted; 0 without any. Only one path of a tree can be, so a wide tree's is low."""
        return self.accepted / self.drafted if self.drafted else 0.0

    def __iadd__(self, other: "SpeculationStats") -> Self:
        self.drafted += other.drafted
        self.accepted += other.accepted
        self.passes += other.passes
        self.speculative_passes += other.speculative_passes
        for name in ("drafted_by_depth", "accepted_by_depth", "drafted_by_drafter", "accepted_by_drafter", "backoffs"):
            if counts := getattr(other, name):
                getattr(self, name).update(counts)
        self.async_hits += other.async_hits
        self.async_misses += other.async_misses
        return self

    def __add__(self, other: "SpeculationStats") -> "SpeculationStats":
        total = SpeculationStats()
        total += self
        total += other
        return total

    def __radd__(self, zero: int) -> "SpeculationStats":
        return self + SpeculationStats() if zero == 0 else NotImplemented


@dataclass(slots=True)
class Update:
    """What one step added to one sample. A sample's last update, and only that one, has a `finish_reason`."""

    index: int
    """Which of the request's `n` samples."""
    text: str = ""
    """The new text. Half a character, or what may begin a stop string, is held back for a later update."""
    token_ids: list[int] = field(default_factory=list)
    """The new tokens."""
    sources: list[str | None] = field(default_factory=list)
    """For each token, the drafter that foresaw it, or None."""
    token_texts: list[str] = field(default_factory=list)
    """For each token, the characters that it completed, before any are held back or cut for a stop string."""
    logprobs: list[PositionLogprobs] | None = None
    """One for each token, if they were asked for."""
    prompt_logprobs: list[PositionLogprobs | None] | None = None
    """In each sample's first update, if asked for: one for each token of the prompt, None for the first."""
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    """How guessing went in this step."""
    tree: list[TracedNode] | None = None
    """The guesses that this step checked, if the request is traced."""
    finish_reason: FinishReason | None = None
    """Why the sample ended: "stop", "length", "abort" or "error". It is None until then."""
    stop_reason: str | int | None = None
    """The stop string or the `stop_token_ids` entry that ended the text; None for the end-of-sequence token."""
    error: str | None = None
    """The cause, where `finish_reason` is "error"."""
    num_cached_tokens: int = 0
    """Tokens of the prompt that this sample found in the prefix cache."""
    time: float = field(default_factory=time.perf_counter)
    """When the step ended, by `time.perf_counter`."""


@dataclass(slots=True)
class CompletionOutput:
    """One sample of a request."""

    index: int
    """Which of the request's `n` samples."""
    text: str = ""
    """What was written. A character that `max_tokens` cuts in half is left out."""
    token_ids: list[int] = field(default_factory=list)
    """The tokens written, up to and with the stop token, or the token that completed the stop string."""
    finish_reason: FinishReason | None = None
    """Why the sample ended: "stop", "length", "abort" or "error". It is None until then."""
    stop_reason: str | int | None = None
    """The stop string or the `stop_token_ids` entry that ended the text; otherwise None."""
    logprobs: list[PositionLogprobs] | None = None
    """If asked for, a dictionary by token id for each token: that token first, then the likeliest alternatives."""
    cumulative_logprob: float | None = None
    """With `logprobs`, the sum over the tokens written."""
    content: str = ""
    """For a chat, `text` without the thoughts and the calls."""
    reasoning: str = ""
    """For a chat, the model's thoughts."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """For a chat, the calls in OpenAI's format, with the arguments as JSON in a string."""

    @property
    def message(self) -> dict[str, Any]:
        """A chat's answer as a message, with which the conversation can go on."""
        others = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {name: each for name, each in others.items() if each}

    def finished(self) -> bool:
        """Whether the sample has ended."""
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """Times in seconds by `time.perf_counter`, so only their differences have meaning."""

    arrival_time: float = field(default_factory=time.perf_counter)
    """When the request was made."""
    first_token_time: float | None = None
    """When any sample wrote its first token."""
    finished_time: float | None = None
    """When the last sample ended."""


@dataclass(slots=True)
class RequestOutput:
    """A prompt and its samples. To build one from a stream, `start` it before submitting and `add` each update."""

    request_id: str
    """The id that `AsyncLLM.generate` was given, or else a running number."""
    prompt: str | None
    """The prompt's text, or None if only ids were given."""
    prompt_token_ids: list[int]
    """The prompt's tokens."""
    outputs: list[CompletionOutput]
    """One for each sample."""
    prompt_logprobs: list[PositionLogprobs | None] | None = None
    """If asked for, one entry for each token of the prompt. The first is None."""
    finished: bool = False
    """Whether every sample has ended."""
    num_cached_tokens: int = 0
    """Tokens of the prompt that the first sample found in the prefix cache."""
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    """How guessing went, over all samples."""
    metrics: RequestMetrics = field(default_factory=RequestMetrics)
    """When the request arrived, began to answer and ended."""
    error: str | None = None
    """Why a sample failed while it ran. What it wrote until then is kept."""

    @classmethod
    def start(cls, prompt_token_ids: list[int], n: int = 1, prompt: str | None = None, request_id: str = "0") -> Self:
        """The output of a request for `n` samples that arrives now."""
        return cls(request_id, prompt, prompt_token_ids, [CompletionOutput(index) for index in range(n)])

    def add(self, update: Update) -> None:
        """Fold in an update. After the last one, `finished` is true."""
        sample = self.outputs[update.index]
        sample.text += update.text
        sample.token_ids += update.token_ids
        if update.logprobs is not None:
            if sample.logprobs is None:
                sample.logprobs = []
            sample.logprobs += update.logprobs
            total = sample.cumulative_logprob or 0.0
            # One by one, so that the rounding does not depend on how tokens were grouped into passes.
            for token, position in zip(update.token_ids, update.logprobs, strict=True):
                total += position[token].logprob
            sample.cumulative_logprob = total
        if update.prompt_logprobs is not None:
            self.prompt_logprobs = update.prompt_logprobs
        if update.index == 0:
            self.num_cached_tokens = update.num_cached_tokens
        self.speculation += update.speculation
        self.error = self.error or update.error
        if update.token_ids and self.metrics.first_token_time is None:
            self.metrics.first_token_time = update.time
        if update.finish_reason is not None:
            sample.finish_reason, sample.stop_reason = update.finish_reason, update.stop_reason
            if all(output.finished() for output in self.outputs):
                self.finished = True
                self.metrics.finished_time = update.time
