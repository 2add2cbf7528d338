"""The plan and the result of a step: plain data that can cross a process."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from forerun.config import SamplingParams
from forerun.config.scope import NO_SCOPE, Scope
from forerun.config.speculation import MAX_GUESSES as MAX_GUESSES
from forerun.config.structural_tags import StructuralTags
from forerun.paging.layout import CacheSizes, StateSlots

SCORED_PROMPT_ROWS = 256
"""Most rows of prompts that get logits in one step, for `prompt_logprobs`. Memory is set aside for no more."""


@dataclass(frozen=True, slots=True)
class Admission:
    """A sequence that the worker has not seen, or has forgotten since it was preempted."""

    sequence_id: int
    tokens: list[int]
    """The prompt, then whatever was written before a preemption."""
    prompt_length: int
    max_length: int
    """The sequence ends once it holds this many tokens: the lesser of `max_tokens` and the context."""
    params: SamplingParams
    seed: int
    sample_index: int
    """Which of the request's `n` samples this is."""
    stop_tokens: frozenset[int]
    """Tokens that end the text. They are masked until `min_tokens` are written."""
    prediction: list[int] = field(default_factory=list)
    trace: bool = False
    """Whether its results carry each step's tree."""
    structural_tags: StructuralTags | None = None
    scope: Scope = NO_SCOPE
    suppressed_tokens: tuple[int, ...] = ()
    """Tokens that the model must never write."""
    compiled_constraint: Any = field(default=None, compare=False)
    """`params.constraint` as a `CompiledConstraint`, made by the thread that submitted the request."""
    compiled_triggers: Any = field(default=None, compare=False)
    """The same for each trigger of `structural_tags`."""
    ngram_table: Any = field(default=None, compare=False)
    """Lookup's `NgramTable` of the prediction and the prompt, made there too."""

    def finish_reason(self, token: int, length: int) -> Literal["stop", "length"] | None:
        """Why the sequence ends with a token that it has written, which brings it to this length. None if it goes on.

        The worker asks this to stop accepting guesses. The engine core asks it, and looks for stop strings too.
        """
        if token in self.stop_tokens:
            return "stop"
        return "length" if length >= self.max_length else None

    def __reduce__(self) -> tuple[Any, ...]:
        """What was made in advance stays in this process. Another makes its own, if it needs it."""
        return Admission, tuple(getattr(self, each.name) if each.compare else None for each in fields(self))


@dataclass(slots=True)
class Chunk:
    """Tokens `start` to `start + count` of a sequence, whose keys the cache lacks.

    If they reach the sequence's end and it is shorter than its `max_length`, the step writes at least one token.
    """

    sequence_id: int
    start: int
    count: int
    pages: Sequence[int]
    """The sequence's pages in order, covering `start + count + spare` slots."""
    spare: int = 0
    """Slots past the chunk that a tree may use, in this step only."""
    window_pages: Sequence[int] | None = None
    """As `pages`, for the sliding layers. A page that no row of the chunk sees any more is given as 0."""
    state: StateSlots | None = None
    is_long: bool = False
    """Whether the text is past `WorkerInfo.short_context`. No node of its tree is, unless the text is."""


@dataclass(frozen=True, slots=True)
class StepPlan:
    """The worker forgets `released`, then learns `admitted`, then runs `chunks`, which may be empty."""

    chunks: list[Chunk]
    admitted: list[Admission] = field(default_factory=list)
    released: list[int] = field(default_factory=list)
    stopped: list[int] = field(default_factory=list)
    """Those of `released` that ended with "stop". The worker cannot tell a stop string from an abort by itself."""


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """Log-probabilities under the target's raw logits, before penalties, temperature and filters."""

    logprob: float
    rank: int
    """1 for the likeliest token."""
    top: list[tuple[int, float]]
    """The likeliest tokens, best first."""


@dataclass(frozen=True, slots=True)
class TracedNode:
    """A guess that the target checked."""

    token: int
    parent: int
    """Index of its parent in the same list, or -1 for a child of the root."""
    source: str
    reach: float
    accepted: bool


@dataclass(slots=True)
class SequenceResult:
    """What one chunk gave. Afterwards the cache holds the chunk and all of `tokens` but the last."""

    sequence_id: int
    tokens: list[int] = field(default_factory=list)
    """New tokens. They end at a stop token or at `max_length`; stop strings are the engine's to find."""
    sources: list[str | None] = field(default_factory=list)
    """For each token, the drafter that foresaw it (such as "model" or "lookup"), or None. Token i has depth i + 1."""
    guesses: list[tuple[str, int]] = field(default_factory=list)
    """The drafter and the depth (from 1) of each guess that the target checked."""
    backoff: str | None = None
    """Why no guess was checked, in a few fixed words, where a sequence that may speculate was decoding."""
    counted: str | None = None
    """The name of a counter of `SpeculationStats` that a drafter adds 1 to."""
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    """For the prompt's tokens from `start + 1` on, as far as the chunk predicts them."""
    tree: list[TracedNode] | None = None
    error: str | None = None
    """Why the sequence cannot go on after `tokens`."""


@dataclass(slots=True)
class StepResult:
    sequences: list[SequenceResult]
    """One for each chunk, in the plan's order."""
    draft_seconds: float = 0.0
    target_seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """What a worker knows once it has loaded."""

    cache: CacheSizes
    max_model_len: int
    drafters: tuple[str, ...]
    """Names of the drafters in use; empty for plain decoding."""
    backend: str
    weight_bytes: int
    """Bytes of the target's weights in memory."""
    draft_weight_bytes: int
    pass_bytes: int
    """Bytes of weights that one pass of the target reads."""
    pass_flops: int
    """Arithmetic of the target's layers for one row, without attention over the context or the output layer."""
    attention_flops: int = 0
    """Arithmetic of one row on one token of its context."""
    learning_bytes: int = 0
    """Memory that is set aside for learning while serving."""
    short_context: int | None = None
    """Under LongRoPE, the length past which all of a text has other keys, so that it must be read again."""
    cache_bytes: int = 0
    """What the caches of the target and the drafter take once they are full."""
    fast_prefill: bool = False
    """Whether even a step full of prompt tokens is too short to hold up other requests' streams."""

    @property
    def pages(self) -> int:
        return self.cache.pages
