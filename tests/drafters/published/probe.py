"""Runs an engine up to the recorded text, and reads its drafter's logits there."""

from contextlib import contextmanager
from unittest import mock

import torch

from forerun import LLM, SamplingParams
from forerun.drafters.published.tapped import TappedDrafter
from forerun.runtime.cost import PassCost
from forerun.speculation.policy import Policy
from tests.drafters.published.cases import FORCED, PROMPT, TEXT

PARAMS = SamplingParams(temperature=0, max_tokens=len(TEXT) - len(PROMPT) + 3, logit_bias={FORCED: 100})
_DECOY = 9


class Probe(Policy):
    """Before the end of the text the drafter is idle, unless it is `busy` with trees whose second branch is right."""

    def __init__(self, drafter, path, busy, found):
        super().__init__([drafter])
        self.path, self.busy, self.found = path, busy, found

    def draft(self, drafts, load, prefilling):
        (drafter,), (first, second) = self.drafters, self.path
        drafts = [draft for draft in drafts if drafter.backlog(draft.sequence, 0) is not None]
        if ends := [draft.sequence for draft in drafts if draft.sequence.tokens == TEXT]:
            roots, _ = drafter.logits(dict.fromkeys(ends, ((),)))
            below, _ = drafter.logits(dict.fromkeys(ends, ((_DECOY,), (first,), (first, second))))
            self.found += [
                torch.cat([root[None], rest[1:]]).cpu() for root, rest in zip(roots, below.split(3), strict=True)
            ]
        for draft in drafts if self.busy else ():
            if len(draft.sequence.tokens) + 3 <= len(TEXT) and draft.max_nodes >= 3 and draft.max_depth >= 2:
                draft.tree.guess(0, _DECOY, 0.5, "probe")
                draft.tree.guess(draft.tree.guess(0, FORCED, 0.5, "probe"), FORCED, 0.5, "probe")
                drafter.grow({draft.sequence: draft.tree.paths})


@contextmanager
def probed(case, busy=False, **arguments):
    """An LLM, and a list that gets the logits at three depths each time that a request reaches the text."""
    arguments = {"speculative_model": str(case.drafter), "speculative_model_quantization": "none"} | arguments
    found = []
    with (
        mock.patch("forerun.startup.loading.create_policy", lambda *given: Probe(given[2][0], case.path, busy, found)),
        mock.patch.object(TappedDrafter, "_measure", lambda _: PassCost({1: 1.0, 2: 1.0})),
        LLM(case.target, max_num_seqs=4, **arguments) as llm,
    ):
        yield llm, found


def draft_logits(case, **arguments):
    with probed(case, **arguments) as (llm, found):
        llm.generate([PROMPT], PARAMS)
    (logits,) = found
    return logits
