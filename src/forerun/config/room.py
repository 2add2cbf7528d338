"""A model's part of a memory budget that a server keeps for all its models."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Room:
    """By default there is no such budget, and a model may use what is free."""

    limit: int | None = None
    """The bytes that the model could have if every other one left."""
    shared: bool = False
    """Whether there are other models, for which its cache should leave room."""
    reserve: Callable[[int], None] = lambda size: None
    """Called once, with the most bytes that the model will take, before its weights are read.

    It waits until other models have left, and raises `ModelError` if that would not be enough.
    """


ALONE = Room()
