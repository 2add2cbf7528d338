"""Drafters that only read the target's hidden states, and a check of what they were given."""

from collections import defaultdict

import torch

from forerun import SamplingParams
from forerun.speculation.candidates import NO_CANDIDATES
from forerun.speculation.drafter import Drafter
from forerun.speculation.observer import Observer
from tests.scripted import Answers, RandomTrees

PROMPTS = [list(range(40, 90)), [31, 77, 5, 9, 200, 12, 8], [8]]
PARAMS = [SamplingParams(temperature=0.8, seed=seed, max_tokens=14, ignore_eos=True) for seed in range(3)]
# A bias changes the logits that are sampled, but must not change those that are read.
PARAMS[1] = SamplingParams(temperature=0, seed=1, max_tokens=14, ignore_eos=True, logit_bias={7: 3.0})


class Reader(Drafter, Observer):
    name = "reader"

    def __init__(self, taps, first_wanted, wants_logits=False):
        self.taps, self._first_wanted, self.wants_logits = taps, first_wanted, wants_logits
        self.given = defaultdict(list)
        self.rejected = []

    def first_wanted(self, sequence):
        return self._first_wanted(sequence)

    def observe(self, sequence, seen):
        self.given[sequence].append((seen.start, seen.hidden[: seen.text_rows], seen.logits))
        texts = ([*sequence.tokens[: seen.root + 1], *path] for path in seen.rejected)
        self.rejected += zip(texts, seen.hidden[seen.text_rows :], strict=True)

    def grow(self, tips):
        return NO_CANDIDATES.for_tips({}, tips)

    def positions(self, sequence):
        return [at for start, hidden, _ in self.given[sequence] for at in range(start, start + len(hidden))]

    def assert_values(self, oracle):
        """transformers gives its last hidden state after the final norm."""
        for sequence, calls in self.given.items():
            with torch.no_grad():
                expected = oracle(torch.tensor([sequence.tokens]), output_hidden_states=True, use_cache=False)
                for start, hidden, logits in calls:
                    rows = slice(start, start + len(hidden))
                    for tap, ours in zip(self.taps, hidden.unbind(1), strict=True):
                        ours = oracle.model.norm(ours) if tap == oracle.config.num_hidden_layers else ours
                        torch.testing.assert_close(ours, expected.hidden_states[tap][0, rows], atol=5e-4, rtol=1e-4)
                    if self.wants_logits:
                        torch.testing.assert_close(logits, expected.logits[0, rows], atol=5e-4, rtol=1e-4)
                    else:
                        assert logits is None


def trees_and_readers(plain, *readers):
    """A policy whose random trees foresee what the LLM `plain` writes."""
    policy = RandomTrees(Answers(plain.generate(PROMPTS, PARAMS), PARAMS), seed=0)
    policy.drafters = [*policy.drafters, *readers]
    return policy


def two_readers():
    """For a model of two layers. One reads everything. The other skips one sequence, and the start of the others."""
    return Reader((0, 2), lambda _: 0), Reader((1, 2), lambda each: None if each.tokens[0] == 8 else 5, True)


def assert_each_got_its_rows(llm, whole, late, oracle):
    outputs = llm.generate(PROMPTS, PARAMS)
    stats = sum(output.speculation for output in outputs)
    assert 5 < stats.accepted < stats.drafted
    assert (len(whole.given), len(late.given)) == (3, 2)
    for reader, first in ((whole, 0), (late, 5)):
        for sequence in reader.given:  # the last token is written, but never read
            assert reader.positions(sequence) == list(range(first, len(sequence.tokens) - 1))
        reader.assert_values(oracle)
