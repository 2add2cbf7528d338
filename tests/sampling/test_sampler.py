import math

import torch

from forerun.sampling.adjustments import Adjustments
from tests.scripted import sequence_of


def processed(sequence, path=()):
    logits = torch.tensor([[4.0, -4.0, 4.0, 4.0, 4.0]])
    adjustments = Adjustments()
    adjustments.add(sequence.sampler, 0, [path])
    adjustments.apply(logits)
    return logits[0].tolist()


def test_presence_and_frequency_count_the_answer_and_the_path_but_not_the_prompt():
    sequence = sequence_of([0, 1, 2, 2], written=2, presence_penalty=0.5, frequency_penalty=1)
    assert processed(sequence, (2, 3)) == [4, -4, 0.5, 2.5, 4]
    assert processed(sequence) == [4, -4, 1.5, 4, 4]


def test_repetition_counts_the_prompt_too_and_follows_the_bias():
    sequence = sequence_of([0, 1, 2], repetition_penalty=2, logit_bias={2: 2, 4: -1})
    assert processed(sequence, (3,)) == [2, -8, 3, 2, 3]


def test_stop_tokens_are_masked_until_the_path_reaches_min_tokens():
    sequence = sequence_of([0, 1], stop_tokens=[4], min_tokens=3)
    assert [processed(sequence, path)[4] for path in [(), (2,), (2, 2)]] == [-math.inf, -math.inf, 4]


def test_noise_depends_on_the_position_and_not_on_the_guesses():
    sampler = sequence_of([0, 1], seed=5).sampler
    assert sampler.draw((2,)) == sampler.draw((3,)) == sequence_of([0, 1, 4], written=2, seed=5).sampler.draw(())
    assert sampler.draw((2,)) != sampler.draw(())
