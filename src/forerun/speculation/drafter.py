"""The contract of a source of guesses."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from forerun.runtime.cost import PassCost
from forerun.speculation.early_exit import EarlyExit
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import DraftTree, Path, Token

Tips = Mapping[SequenceState, Sequence[Path]]
"""The nodes to guess after. A node comes after its ancestors, in the same call or an earlier one of the step."""


class Candidate(NamedTuple):
    token: Token
    confidence: float
    """The drafter's own estimate that the target writes this token. Those of one node sum to less than 1."""
    kind: int = 0
    """Candidates of one kind are calibrated together."""


class HiddenReader:
    """It is given the target's hidden states by the passes that compute them anyway."""

    taps: tuple[int, ...] = ()
    """After how many of the target's layers it reads them, in ascending order."""
    wants_logits = False
    """Whether it reads the target's logits at the same positions too, which costs the output layer for each."""
    wants_rejected = False
    """Whether it also reads the states of guesses that did not become text."""

    def first_wanted(self, sequence: SequenceState) -> int | None:
        """The earliest position whose states it asks for, or None if it wants none. It is asked before each pass."""
        return None

    def read_hidden(self, sequence: SequenceState, start: int, hidden: Tensor, logits: Tensor | None) -> None:
        """`hidden` is [positions from `start` on, taps, width]: the text that a step read, then the accepted guesses.

        `logits` has those positions' raw logits, if it wants them. Both may be views that other readers share. What
        the prefix cache gave is never computed, and after a preemption the sequence is a new one.
        """

    def read_rejected(self, sequence: SequenceState, root: int, paths: Sequence[Path], hidden: Tensor) -> None:
        """After `read_hidden`: a row for each rejected guess of the tree at position `root`, parents first."""

    def release(self, sequence: SequenceState) -> None:
        """Forget the sequence, which it may never have seen."""

    def fail(self, error: Exception) -> None:
        """Giving it a sequence's states raised this, for lack of memory, say. If it returns, the step goes on."""
        raise error


class Drafter(HiddenReader, ABC):
    """It owns its state and catches up lazily, so an idle drafter costs nothing. It can change speed, never text."""

    name: str
    cost: PassCost | None = None
    """What a call of `grow` costs, with a row for each tip and each token of backlog. None if next to nothing."""
    runs_ahead = False
    """It has a device of its own, and may have grown a node before it is asked: see `ready`."""
    wants_scores = False
    """Whether it reads the logits of each tree that the target checks."""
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
    def grow(self, tips: Tips) -> list[list[Candidate]]:
        """Add one level: the candidates after each tip, best first, in the order of `tips`."""

    def verifying(self, trees: Mapping[SequenceState, DraftTree]) -> None:
        """The target is about to check these trees."""

    def read_scores(self, sequence: SequenceState, tree: DraftTree, logits: Tensor) -> None:
        """The target's raw logits at each node, before any is sampled. They must not be changed or kept."""

    def commit(self, sequence: SequenceState, tokens: Sequence[Token]) -> None:
        """The step ended by appending these tokens to the sequence."""

    def reset_prefix_cache(self) -> None:
        """Forget what released sequences left behind."""
