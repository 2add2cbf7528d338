import math
import random

import pytest
import torch

from forerun.sampling.logits_processors import LogitsProcessors
from tests.scripted import sequence_of


def processed(sequence, path=()):
    logits = torch.tensor([[4.0, -4.0, 4.0, 4.0, 4.0]])
    processors = LogitsProcessors()
    processors.add(sequence.sampler, 0, [path])
    processors.apply(logits)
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


@pytest.mark.parametrize("elements", [7, 1 << 22])
def test_a_batchs_rows_are_adjusted_as_each_would_be_by_definition(monkeypatch, elements):
    monkeypatch.setattr("forerun.sampling.logits_processors._ELEMENTS", elements)
    dice, processors, logits = random.Random(0), LogitsProcessors(), torch.randn(60, 12)
    expected = logits.tolist()
    for first in range(0, 60, 3):
        text, written = dice.choices(range(12), k=dice.randint(2, 9)), dice.randint(0, 1)
        repetition, frequency, presence = (dice.choice(each) for each in [(1, 1.5), (0, 0.3), (0, -0.7)])
        bias = dice.choice([{}, {0: 2.0, 5: -1.0}])
        penalties = {"repetition_penalty": repetition, "frequency_penalty": frequency, "presence_penalty": presence}
        paths = [tuple(dice.choices(range(12), k=dice.randint(0, 3))) for _ in range(3)]
        processors.add(sequence_of(text, written, logit_bias=bias, **penalties).sampler, first, paths)
        for row, path in zip(expected[first:], paths, strict=False):
            for token in range(12):
                value, count = row[token] + bias.get(token, 0), [*text[len(text) - written :], *path].count(token)
                if token in [*text, *path]:
                    value = value / repetition if value > 0 else value * repetition
                row[token] = value - frequency * count - presence * bool(count)
    processors.apply(logits)
    torch.testing.assert_close(logits, torch.tensor(expected))
