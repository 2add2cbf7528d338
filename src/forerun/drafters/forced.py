"""Guesses the tokens that a request's grammar leaves no choice about."""

from forerun.drafters.spec import DrafterSpec, Host
from forerun.speculation.candidates import Candidate, Candidates, Tips
from forerun.speculation.drafter import Drafter
from forerun.speculation.sequence import SequenceState

_CONFIDENCE = 0.99  # not quite 1: the grammar forces text, which the target may be free to cut into other tokens


class ForcedDrafter(Drafter):
    name = "grammar"

    def backlog(self, sequence: SequenceState, allowance: int) -> int | None:
        return 0 if sequence.sampler.grammar else None

    def grow(self, tips: Tips) -> Candidates:
        grown = []
        for sequence, paths in tips.items():
            grammar = sequence.sampler.grammar
            assert grammar
            grown += [[Candidate(token, _CONFIDENCE) for token in grammar.forced(path)[:1]] for path in paths]
        return Candidates.from_rows(grown)


class ForcedSpec(DrafterSpec):
    title = "forced tokens"

    def load(self, host: Host) -> Drafter:
        return ForcedDrafter()
