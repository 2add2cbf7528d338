"""What an answer is read into. Each protocol translates this one stream of parts."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """Part of a block of thoughts. With its tags, the block is as the model wrote it."""

    text: str
    is_tag: bool = False


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str
    id: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the latest call's arguments, as JSON."""

    text: str


Part = Text | Reasoning | CallStart | Arguments


def joined(parts: Iterable[Part]) -> list[Part]:
    """Without empty parts, and with neighbours of one kind as one."""
    runs: list[list[Part]] = []
    for part in parts:
        if isinstance(part, CallStart) or part.text:
            if runs and _continues(runs[-1][0], part):
                runs[-1].append(part)
            else:
                runs.append([part])
    return [_sum(run) for run in runs]


def _continues(first: Part, second: Part) -> bool:
    if isinstance(first, Reasoning) and isinstance(second, Reasoning):
        return not (first.is_tag or second.is_tag)
    return type(first) is type(second) and not isinstance(first, CallStart)


def _sum(run: list[Part]) -> Part:
    if len(run) == 1:
        return run[0]
    return type(run[0])("".join(part.text for part in run if not isinstance(part, CallStart)))
