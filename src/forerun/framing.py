"""The stages of a chat's answer, as the sampler must know them. Plain data, which `forerun.chat` makes."""

from dataclasses import dataclass

from forerun.config.structured import Constraint

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Thinking:
    """A block of thoughts that may begin the answer. A request's constraint applies after it."""

    is_open: bool
    """Whether the prompt has opened it."""
    opener: bytes
    opening: Tokens
    closer: bytes
    closing: Tokens
    """The closer's tokens, which are dictated once the budget is spent."""
    gap: Tokens
    """What is dictated after that, or between the closer and a constraint."""
    budget: int | None


@dataclass(frozen=True)
class Trigger:
    """Once the answer ends with `cue`, `constraint` holds it until its JSON is whole."""

    cue: bytes
    constraint: Constraint
    before: bytes = b""
    """A pattern for what must stand just before the cue. A zero byte marks where the answer or the last JSON ended."""
    dictated: Tokens = ()
    """What comes between the cue and the JSON."""
    begun: Tokens = ()
    """The start of the JSON, if the cue is that."""


@dataclass(frozen=True)
class Framing:
    thinking: Thinking | None
    triggers: tuple[Trigger, ...] = ()
    """For a request without a constraint of its own. None fires within the thoughts."""
