"""The contract of a source of guesses."""

# ruff: noqa: B027 (the empty methods are optional)

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from forerun.runtime.cost import PassCost
from forerun.speculation.candidates import Candidates, Tips
from forerun.speculation.early_exit import EarlyExit
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import DraftTree, Path, Token


class Drafter(ABC):
    """It owns its state and catches up lazily, so an idle drafter costs nothing. It can change speed, never text."""

    name: str
    cost: PassCost | None = None
    """What a call of `grow` costs, with a row for each tip and each token of backlog. None if next to nothing."""
    runs_ahead = False
    """It has a device of its own, and may have grown a node before it is asked: see `ready`."""
    levels = 1
    """How deep one call at the root guesses. If that is more than 1, the nodes below are then `ready`."""
    early_exit: EarlyExit | None = None
    """Through which it runs the target's first layers on its nodes. At most one drafter has one."""

    def admit(self, sequence: SequenceState) -> None:
        """The target is about to read the prompt of a sequence that may speculate."""

    def ready(self, sequence: SequenceState, path: Path) -> bool:
        """Whether growing this tip now would cost next to nothing."""
        return self.cost is None

    def backlog(self, sequence: SequenceState, allowance: int) -> int | None:
        """Tokens to read before it can guess, the root aside; None if it cannot guess for this sequence now.

        Called in each step before `grow`. A drafter that can do with part of a text should read about `allowance`.
        """
        return 0

    @abstractmethod
    def grow(self, tips: Tips) -> Candidates:
        """Add one level: the candidates after each tip, best first, in the order of `tips`."""

    def verifying(self, trees: Mapping[SequenceState, DraftTree]) -> None:
        """The target is about to check these trees."""

    def commit(self, sequence: SequenceState, tokens: Sequence[Token]) -> None:
        """The step ended by appending these tokens to the sequence."""

    def release(self, sequence: SequenceState) -> None:
        """Forget the sequence, which it may never have seen."""

    def reset_prefix_cache(self) -> None:
        """Forget what released sequences left behind."""
