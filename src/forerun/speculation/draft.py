"""One sequence's part in a step."""

from dataclasses import dataclass, field

from forerun.runtime.batch import Segment, TreeSlots
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import DraftTree


@dataclass(eq=False, slots=True)
class Draft:
    """One sequence's guesses in one step. The policy fills in `tree`, or says in `backoff` why that has only a root."""

    sequence: SequenceState
    max_nodes: int
    max_depth: int
    tree: DraftTree = field(default_factory=DraftTree)
    backoff: str | None = None
    counted: str | None = None
    """A counter of `SpeculationStats` that a drafter wants this step to add 1 to."""

    def segment(self) -> Segment:
        """Its rows in the target's pass: the step's chunk of text, then the guesses."""
        chunk, tree = self.sequence.chunk, self.tree
        text = self.sequence.tokens[chunk.start : chunk.start + chunk.count]
        guesses = TreeSlots().place(tree.paths[1:]) if len(tree.paths) > 1 else ()
        return Segment(chunk.pages, chunk.start, text, guesses, chunk.window_pages, chunk.state, chunk.is_long)
