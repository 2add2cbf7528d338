import random

import numpy as np

from forerun.drafters.head.echoes import find_echoes


def test_the_longest_match_comes_first_and_then_the_latest():
    text = [1, 2, 3, 70, 3, 71, 2, 3, 72, 3, 73, 1, 2, 3]
    assert find_echoes(np.array(text)) == ([70, 72, 73, 71], [4, 3, 2, 2])


def test_a_new_token_has_no_echo():
    assert find_echoes(np.array([4, 5, 6])).kinds == [0, 0, 0, 0]
    assert find_echoes(np.array([4])).kinds == [0, 0, 0, 0]


def test_echoes_are_those_of_a_search_of_every_place():
    kinds = [1, 2, 3, 4, 5, 5, 6, 6, 6, 6, 7]
    rng = random.Random(0)
    for _ in range(300):
        text = rng.choices(range(rng.randint(1, 7)), k=rng.randint(1, 30)) * rng.randint(1, 2)
        matches = [
            (length, place)
            for place in range(1, len(text))
            for length in range(1, min(place, 10) + 1)
            if text[place - length : place] == text[-length:]
        ]
        expected = {}
        for length, place in sorted(matches, reverse=True):
            expected.setdefault(text[place], kinds[length])
        found = [(token, kind) for token, kind in zip(*find_echoes(np.array(text)), strict=True) if kind]
        assert found == list(expected.items())[:4]
