"""The contract of whatever reads the target's hidden states or logits: some drafters, and learning."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path


class Observation(NamedTuple):
    """One sequence's rows of a pass: the text that it read, the accepted guesses, and then the `rejected` ones.

    The tensors may be views that other observers share, so they must not be changed.
    """

    start: int
    """The position of the first row."""
    hidden: Tensor
    """[rows, taps, width]."""
    logits: Tensor | None
    """[rows, vocabulary], before any penalty or filter. None unless the observer wants them."""
    rejected: list[Path]
    """The guesses that did not become text, parents first. Empty unless the observer wants them."""
    root: int
    """The position of the token that those paths follow."""

    @property
    def text_rows(self) -> int:
        """How many of the rows stand for text, at consecutive positions from `start` on."""
        return len(self.hidden) - len(self.rejected)


class Observer(ABC):
    """Is shown what the target's passes compute anyway. A drafter that needs this inherits both contracts."""

    taps: tuple[int, ...] = ()
    """After how many of the target's layers it reads the hidden states, in ascending order. 0 is the embeddings."""
    wants_logits = False
    """Whether it reads each row's logits too. In a prompt, that costs the output layer for every row."""
    wants_rejected = False
    """Whether it also reads the rows of the guesses that did not become text."""

    @abstractmethod
    def first_wanted(self, sequence: SequenceState) -> int | None:
        """Before each pass: the earliest position that it wants to see, or None if it wants none."""

    @abstractmethod
    def observe(self, sequence: SequenceState, seen: Observation) -> None:
        """After a pass that computed a wanted position. The sequence already holds the tokens that the step wrote.

        What the prefix cache supplied is never computed, and after a preemption the sequence is a new object.
        """

    def release(self, sequence: SequenceState) -> None:  # noqa: B027
        """Forget the sequence, which it may never have seen."""
