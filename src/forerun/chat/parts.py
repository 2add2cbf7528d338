"""What an answer is read into. Each protocol translates this one stream of parts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby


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
    merged: list[Part] = []
    for kind, group in groupby((part for part in parts if isinstance(part, CallStart) or part.text), _mergeable_kind):
        run = list(group)
        merged += [kind("".join(part.text for part in run if isinstance(part, kind)))] if kind else run
    return merged


def _mergeable_kind(part: Part) -> type[Text | Reasoning | Arguments] | None:
    """None for the start of a call and for a tag, each of which stays a part of its own."""
    return None if isinstance(part, CallStart) or (isinstance(part, Reasoning) and part.is_tag) else type(part)
