"""What an answer is read into. Each protocol translates this one stream of parts."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the latest call's arguments."""

    text: str


Part = Text | CallStart | Arguments
