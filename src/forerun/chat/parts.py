"""What an answer is read into. Each protocol translates this one stream of parts."""

from dataclasses import dataclass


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


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the latest call's arguments."""

    text: str


Part = Text | Reasoning | CallStart | Arguments
