"""A sequence as the worker and its drafters see it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.sampling.sampler import Sampler
from forerun.speculation.tree import Path, Token
from forerun.step import Admission, Chunk


class Proposal(NamedTuple):
    """Tokens drawn in this order, without replacement, from a drafter's distribution."""

    probabilities: NDArray[np.float64]
    tokens: list[Token]


@dataclass(eq=False)
class SequenceState:
    admission: Admission
    sampler: Sampler
    tokens: list[Token]
    """The prompt and everything accepted since."""
    proposals: dict[Path, Proposal] = field(default_factory=dict)
    """This step's random draws, which only the rejection rule needs."""
    stopped: bool = False
    """Whether the engine ended it at a stop token or a stop string."""
    chunk: Chunk = field(init=False, repr=False)
    """Its part in the latest pass, which says where its text lies in the target's cache. It is set before drafting."""

    @property
    def written(self) -> int:
        return len(self.tokens) - self.admission.prompt_length

    @property
    def room(self) -> int:
        """How many more tokens it may write."""
        return self.admission.max_length - len(self.tokens)

    @property
    def finished(self) -> bool:
        return self.written > 0 and self.admission.finish_reason(self.tokens[-1], len(self.tokens)) is not None

    def append(self, token: Token) -> None:
        self.tokens.append(token)
        self.sampler.advance(token)
