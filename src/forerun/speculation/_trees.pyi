"""Growth, selection, calibration and n-gram search. The source is in csrc/speculation/.

A drafter is given by its number, counted from the least informed. Gains and costs are in tokens.
"""

from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.ops.types import RowSamplingParams
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import NodeId, Path, Token

class Calibration:
    """Turns confidences into probabilities, by weights that all sequences share."""

    def usual(self, drafter: int, hot: bool, /) -> list[float]:
        """The recent mean probabilities of the drafter's first candidate, its second and so on."""

class SequenceRecord:
    """One sequence's own weights in the calibration. `hot` keeps it apart from the others in `usual`."""

    hot: bool
    def __init__(self, stop_tokens: list[Token], hot: bool, /) -> None: ...

class Level:
    """The nodes that one call of a drafter would extend."""

    tips: dict[SequenceState, list[Path]]
    gain: float
    """For a `paid_level`: what the call is expected to gain, before its own cost."""

class Forest:
    """One step's candidate trees for a whole batch, as arrays of tokens, parents and probabilities."""

    def __init__(self, calibration: Calibration, seconds: list[float], throughput: float, batch: int, /) -> None:
        """`seconds` is the pass's time without guesses, with one, and so on: see `PassCost.curve`."""
    def add_tree(
        self, sequence: SequenceState, record: SequenceRecord, max_nodes: int, max_depth: int, guess_cost: float, /
    ) -> None:
        """A guess costs `guess_cost` beside its row."""
    def row_cost(self, rows: int, /) -> float: ...
    def marginal_row_cost(self, rows: int, /) -> float: ...
    def level_at(self, drafter: int, paths: Mapping[SequenceState, Container[Path]], /) -> Level:
        """Those of these nodes that exist."""
    def free_level(self, drafter: int, sequences: Iterable[SequenceState], /) -> Level:
        """The nodes that the drafter has not extended, and whose children could be worth a row."""
    def ready_level(self, drafter: int, ready: dict[SequenceState, Container[Path]], /) -> Level:
        """The part of the `free_level` that is `ready`."""
    def paid_level(self, drafter: int, sequences: Iterable[SequenceState], depth: int, /) -> Level:
        """The nodes whose children would be selected, if they were as good as the drafter's usual ones."""
    def widened(self, level: Level, depth: int, /) -> Level:
        """A `paid_level` with the other likely tips of its sequences."""
    def add(
        self,
        level: Level,
        tokens: NDArray[np.int64],
        confidences: NDArray[np.float64],
        kinds: NDArray[np.int64] | None,
        is_paid: bool,
    ) -> None:
        """Take in the drafter's `Candidates`, in place of any earlier ones. Only paid calls count in `usual`."""
    def set_noise(self, level: Level, draws: list[RowSamplingParams], /) -> None:
        """Before `add`: how the target will sample after each tip. By default it is greedy."""
    def pin(self, level: Level, /) -> None:
        """The level's tips will be selected, whatever they gain."""
    def was_asked(self, drafter: int, sequence: SequenceState, /) -> bool: ...
    def selected(self, names: list[str], /) -> list[tuple[list[Path], list[NodeId], list[float], list[str]]]:
        """The fields of a `DraftTree` for each sequence: the guesses that together gain most."""
    def learn(self, sequence: SequenceState, written: Sequence[Token], /) -> None:
        """Train the calibration on the tokens that the step wrote."""

def are_sound(tokens: NDArray[np.int64], confidences: NDArray[np.float64], vocab_size: int, /) -> bool:
    """Whether `Candidates` hold only the target's tokens, padding and probabilities."""

class NgramTable:
    """Where each n-gram of a prediction and a prompt occurs. Other threads run while it is built."""

    def __init__(
        self, prediction: Sequence[Token], prompt: Sequence[Token], shortest: int, longest: int, /
    ) -> None: ...

class NgramSearch:
    """One sequence's search of a table and of its own answer."""

    def __init__(self, table: NgramTable, /) -> None: ...
    def follow(self, tokens: list[Token], /) -> None:
        """Catch up with the prompt and the answer so far."""

class AnswerIndex:
    """One user's earlier answers, up to `capacity` tokens of them."""

    def __init__(self, capacity: int, /) -> None: ...
    def add(self, tokens: list[Token], start: int, /) -> None:
        """The answer is `tokens` from `start` on. The end of its prompt can match, but is never guessed."""
    def bytes(self) -> int: ...

def look_up(
    queries: list[tuple[NgramSearch, AnswerIndex | None, Sequence[Path], list[RowSamplingParams] | None]],
    tokens: NDArray[np.int64],
    confidences: NDArray[np.float64],
    kinds: NDArray[np.int64],
) -> None:
    """Fill the arrays of `Candidates`. A query has one sequence's tips and, if it is sampled, the draw after each."""
