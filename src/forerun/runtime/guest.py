"""Layers of another model that attend to a model's cache. They must be split among the ranks as that cache is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.ops.state import State
from forerun.ops.types import Batch

if TYPE_CHECKING:
    from forerun.runtime.model import Model

GuestPass = Callable[[Tensor, Batch, State], Tensor]
"""From the hidden states before the layers to those after them, given the host's state."""


@dataclass(frozen=True)
class Guest(ABC):
    """Plain data, so that it can cross to another process."""

    checkpoint: Checkpoint

    @abstractmethod
    def load(self, host: "Model") -> GuestPass:
        """The part that goes with this rank's part of the host."""
