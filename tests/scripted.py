"""Drafters and costs that do what a test says, so that each boundary falls exactly where the test needs it."""

import random
from contextlib import contextmanager
from unittest import mock

from forerun import LLM, SamplingParams
from forerun.runtime.cost import PassCost
from forerun.runtime.runner import Runner
from forerun.sampling.sampler import Sampler
from forerun.speculation.candidates import Candidate, Candidates
from forerun.speculation.drafter import Drafter
from forerun.speculation.fixed import FixedShape
from forerun.speculation.guard import guarded
from forerun.speculation.policy import Policy
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import ROOT
from forerun.step import Admission
from tests.tiny import VOCAB_SIZE


def sequence_of(tokens, written=1, room=1000, prediction=(), stop_tokens=(), **params):
    """A sequence whose last `written` tokens are its answer so far."""
    admission = Admission(
        sequence_id=0,
        tokens=list(tokens),
        prompt_length=len(tokens) - written,
        max_length=len(tokens) + room,
        params=SamplingParams(**params),
        seed=params.get("seed", 0),
        sample_index=0,
        stop_tokens=frozenset(stop_tokens),
        prediction=list(prediction),
    )
    return SequenceState(admission, Sampler(admission), list(tokens))


class Answers(dict):
    """What plain decoding wrote, so that a scripted drafter can be right."""

    def __init__(self, outputs, params):
        for output, settings in zip(outputs, params, strict=True):
            for sample in output.outputs:
                self[tuple(output.prompt_token_ids), settings.seed, sample.index] = sample.token_ids

    def after(self, sequence, path):
        """The token after `path`, or None if the path has left the answer or the answer has ended."""
        admission = sequence.admission
        answer = self[tuple(sequence.tokens[: admission.prompt_length]), admission.params.seed, admission.sample_index]
        rest = answer[sequence.written :]
        return rest[len(path)] if len(path) < len(rest) and tuple(rest[: len(path)]) == path else None


class ScriptedDrafter(Drafter):
    """`rank(depth)` says where among its three candidates the right token stands, or None for nowhere."""

    name = "scripted"

    def __init__(self, answers, rank):
        self.answers = answers
        self.rank = rank

    def grow(self, tips):
        return Candidates.from_rows(self._candidates(s, path) for s, paths in tips.items() for path in paths)

    def _candidates(self, sequence, path):
        right = self.answers.after(sequence, path)
        tokens = [((right or 0) + step) % VOCAB_SIZE for step in (7, 19, 101)]
        if right is not None and (rank := self.rank(len(path) + 1)) is not None:
            tokens[rank] = right
        return [Candidate(token, confidence) for token, confidence in zip(tokens, (0.6, 0.2, 0.1), strict=True)]


class RandomTrees(Policy):
    """Grows trees of any shape, with the right token at any place among its siblings or at none."""

    def __init__(self, answers, seed):
        self.random = random.Random(seed)
        super().__init__([ScriptedDrafter(answers, lambda depth: self.random.choice([0, 0, 1, 2, 2, None]))])

    def draft(self, drafts, load, prefilling):
        for draft in drafts:
            tree, nodes = draft.tree, self.random.randint(0, draft.max_nodes)
            tips = [ROOT]
            while tips and len(tree) <= nodes:
                tip = tips.pop(self.random.randrange(len(tips)))
                (candidates,) = self.drafters[0].grow({draft.sequence: [tree.paths[tip]]}).rows()
                for token, confidence, _ in candidates[: nodes + 1 - len(tree)]:
                    node = tree.guess(tip, token, confidence, "scripted")
                    tips += [node] * (len(tree.paths[node]) < draft.max_depth)


def fixed(drafter, shape):
    return FixedShape(guarded(drafter, VOCAB_SIZE), shape)


def llm_with(policy, model, **arguments):
    with mock.patch("forerun.startup.loading.create_policy", return_value=policy):
        return LLM(model, **arguments)


class SteadyCost(PassCost):
    """A machine that a test describes, and that no real timing changes."""

    def observe(self, load, seconds):
        pass


@contextmanager
def guessing_pays():
    """An LLM built here finds its drafter cheap and rows nearly free, as tiny models never would."""
    costs = iter([SteadyCost({1: 1e-3, 32: 2e-3})])  # the target is measured last

    def measure(runner):
        return next(costs, None) or SteadyCost({1: 1.0, 32: 1.1})

    with mock.patch.object(Runner, "measure", measure):
        yield
