"""The contract of a source of guesses."""

# ruff: noqa: B027 (the empty methods are optional)

from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Sequence

from forerun.runtime.cost import PassCost
from forerun.runtime.runner import Start
from forerun.speculation.candidates import Candidates, Tips
from forerun.speculation.draft import Draft
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path


class Drafter(ABC):
    """A source of guesses. It can change speed, never text. Only `name` and `grow` are required.

    It owns its state, and catches up with `sequence.tokens` when it is next asked, so an idle drafter costs nothing.
    In a step it is called in this order: `backlog`, `grow` once for each level, `before_pass`.
    """

    name: str
    """The source of its guesses in outputs and metrics."""
    cost: PassCost | None = None
    """What a call of `grow` costs, with a row for each tip and each token of backlog. None if next to nothing."""
    levels = 1
    """How many levels one call of `grow` at the root computes. The nodes below the root are then `ready`."""

    def backlog(self, sequence: SequenceState, allowance: int) -> int | None:
        """How many tokens it must read before it can guess, the root aside. None if it cannot guess in this step.

        A drafter that can do with part of a text should choose to read about `allowance` tokens.
        """
        return 0

    def ready(self, sequence: SequenceState) -> Container[Path]:
        """For a drafter with a `cost`: the tips whose candidates are computed already, so that `grow` is free."""
        return ()

    def revised(self, sequence: SequenceState) -> Collection[Path]:
        """The tips whose candidates have changed since it gave them, through what it computed for deeper tips.

        Asking again is free, and the new answer replaces the old.
        """
        return ()

    @abstractmethod
    def grow(self, tips: Tips) -> Candidates:
        """Add one level: the candidates after each tip, best first, in the order of `tips`."""

    def before_pass(self, drafts: Sequence[Draft]) -> Start | None:
        """The trees are final, and the target is about to run these sequences, including any that read a prompt.

        A drafter that has run the target's first layers on all their rows says where the pass can begin. It may
        reorder a tree's nodes for that.
        """
        return None

    def release(self, sequence: SequenceState) -> None:
        """Forget the sequence, which it may never have seen."""

    def reset_prefix_cache(self) -> None:
        """Forget what released sequences left behind."""
