"""The contract of whatever decides each step's trees."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from forerun.runtime.cost import Load, PassCost
from forerun.speculation.draft import Draft
from forerun.speculation.drafter import Drafter
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Token


class Policy(ABC):
    cost: PassCost | None = None
    """What the target's passes cost, if the policy weighs that."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        """`drafters` run from the least informed to the best."""
        self.drafters = drafters

    @abstractmethod
    def draft(self, drafts: Sequence[Draft], load: Load, prefilling: bool) -> None:
        """Grow the trees. `load` is the whole step without guesses; `prefilling` says that a prompt is part of it."""

    def observe(self, load: Load, seconds: float) -> None:  # noqa: B027
        """The target's pass took this long."""

    def commit(self, sequence: SequenceState, tokens: Sequence[Token]) -> None:  # noqa: B027
        """The step ended by appending these tokens to a sequence that it drafted for."""

    def release(self, sequence: SequenceState) -> None:
        for drafter in self.drafters:
            drafter.release(sequence)
