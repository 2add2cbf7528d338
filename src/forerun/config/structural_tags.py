"""The stages of a chat's answer, as the sampler must know them. Plain data, which `forerun.chat` makes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from forerun.config.structured import Constraint

Tokens = tuple[int, ...]
_Compiled = TypeVar("_Compiled")


@dataclass(frozen=True)
class Thinking:
    """A block of thoughts that may begin the answer. A request's constraint applies after it."""

    is_open: bool
    """Whether the prompt has opened it."""
    opener: bytes
    opening: Tokens
    closer: bytes
    closing: Tokens
    gap: Tokens
    """What is forced between the closer and a constraint."""
    cutoff: Tokens
    """What is forced once the budget is spent, which holds the closer and the gap."""
    budget: int | None
    must_close: bool = False
    """Whether the text may not end within it, even without a constraint."""
    anywhere: bool = False
    """Whether another block may begin in the middle of the answer."""


@dataclass(frozen=True)
class ThoughtTags:
    """What tells thoughts from the answer, to which alone stop strings apply."""

    opener: str
    closer: str
    is_open: bool
    expected: bool
    """Whether a block is likely enough that white space at the start waits for it."""
    anywhere: bool


@dataclass(frozen=True)
class Begun:
    """The end of the prompt, with which the text that the request's constraint holds may have begun."""

    tokens: Tokens
    must_fit: bool
    """If not, tokens that the constraint rejects only lead up to its text."""


@dataclass(frozen=True)
class Trigger:
    """Once the answer ends with `cue`, `constraint` holds it until its JSON is whole."""

    cue: bytes
    constraint: Constraint
    before: bytes = b""
    """A pattern for what must stand just before the cue. A zero byte marks where the answer or the last JSON ended."""
    forced: Tokens = ()
    """What comes between the cue and the JSON."""
    begun: Tokens = ()
    """The start of the JSON, if the cue is that."""


@dataclass(frozen=True)
class StructuralTags:
    """Which parts of an answer are free, and which a grammar holds."""

    thinking: Thinking | None
    triggers: tuple[Trigger, ...] = ()
    """For a request without a constraint of its own. None fires within the thoughts."""
    begun: Begun | None = None
    thought_tags: ThoughtTags | None = None

    @property
    def constraints(self) -> list[Constraint]:
        """Those of the triggers, many of which share one."""
        return list({id(each.constraint): each.constraint for each in self.triggers}.values())

    def compiled(self, compile_one: Callable[[Constraint], _Compiled]) -> list[_Compiled]:
        """One for each trigger."""
        by_identity = {id(each): compile_one(each) for each in self.constraints}
        return [by_identity[id(each.constraint)] for each in self.triggers]
