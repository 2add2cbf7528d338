"""What a benchmark asks of an engine, Forerun or another, and what it gets back."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from forerun.config import SamplingParams
from forerun.errors import InputError
from forerun.outputs import RequestOutput, SpeculationStats


class Question(NamedTuple):
    messages: list[dict[str, Any]]
    params: SamplingParams
    raw: bool = False
    """Whether the one message is to be continued as it is, without the chat template."""


@dataclass(frozen=True, slots=True)
class Reply:
    """Times are by `time.perf_counter`."""

    text: str
    tokens: int
    prompt_tokens: int
    asked: float
    first: float
    """When the first token came."""
    last: float
    cached_tokens: int = 0
    token_ids: Sequence[int] | None = None
    speculation: SpeculationStats | None = None
    """Only Forerun's own modes know this and the ids."""
    first_tokens: int = 1
    """How many came at `first`: transformers checks guesses in the pass that reads the prompt."""

    @property
    def later_tokens(self) -> int:
        """Those that were written from `first` to `last`."""
        return max(self.tokens - self.first_tokens, 0)

    @classmethod
    def of(cls, output: RequestOutput) -> list[Self]:
        """One for each sample. The first has the statistics of them all."""
        times = output.metrics
        last = times.finished_time or times.first_token_time or times.arrival_time
        return [
            cls(
                text=sample.text,
                tokens=len(sample.token_ids),
                prompt_tokens=len(output.prompt_token_ids),
                asked=times.arrival_time,
                first=times.first_token_time or last,
                last=last,
                cached_tokens=output.num_cached_tokens,
                token_ids=sample.token_ids,
                speculation=SpeculationStats() if sample.index else output.speculation,
            )
            for sample in output.outputs
        ]

    def agrees_with(self, other: "Reply") -> bool:
        if self.token_ids is None or other.token_ids is None:
            return self.text.strip() == other.text.strip()
        return self.token_ids == other.token_ids


class Mode(ABC):
    """One way to decode."""

    batches = True
    """Whether it can answer several questions at once."""

    @abstractmethod
    def check(self, question: Question) -> None:
        """Raise `InputError` if it is plain, without running it, that the question cannot be answered as asked."""

    @abstractmethod
    def answer(self, questions: Sequence[Question]) -> list[Reply]:
        """All at once, and with nothing cached from an earlier call."""

    @abstractmethod
    def warm_up(self) -> None:
        """Write a few untimed tokens, so that no run pays for first touching the weights."""


WARM_UP = Question(
    [{"role": "user", "content": "Explain in a few sentences how a bicycle's gears work."}],
    SamplingParams(temperature=0, max_tokens=12),
)


def changed_settings(params: SamplingParams, known: Collection[str], peer: str) -> dict[str, Any]:
    """The settings that are not at their defaults. Refuses any that the peer cannot be told."""
    defaults = dataclasses.asdict(SamplingParams())
    changed = {name: value for name, value in dataclasses.asdict(params).items() if value != defaults[name]}
    if unknown := sorted(changed.keys() - known):
        raise InputError(f"{unknown[0]} cannot be passed on to the peer {peer}. Leave out one of the two.")
    return changed
