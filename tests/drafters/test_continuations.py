import random

from forerun.drafters.head.continuations import find_continuations
from tests.heads import padded


def continuations(*texts):
    tokens, kinds = (each.tolist() for each in find_continuations(padded(texts)))
    return [[pair for pair in zip(*row, strict=True) if pair[1]] for row in zip(tokens, kinds, strict=True)]


def test_the_longest_match_comes_first_and_then_the_latest():
    text = [1, 2, 3, 70, 3, 71, 2, 3, 72, 3, 73, 1, 2, 3]
    assert continuations(text) == [[(70, 4), (72, 3), (73, 2), (71, 2)]]


def test_a_new_token_has_no_continuation():
    assert continuations([4, 5, 6]) == continuations([4]) == [[]]


def searched(text):
    kinds = [1, 2, 3, 4, 5, 5, 6, 6, 6, 6, 7]
    matches = [
        (length, place)
        for place in range(1, len(text))
        for length in range(1, min(place, 10) + 1)
        if text[place - length : place] == text[-length:]
    ]
    expected = {}
    for length, place in sorted(matches, reverse=True):
        expected.setdefault(text[place], kinds[length])
    return list(expected.items())[:4]


def test_continuations_are_those_of_a_search_of_every_place_alone_or_beside_longer_texts():
    rng = random.Random(0)
    texts = [rng.choices(range(rng.randint(1, 7)), k=rng.randint(1, 30)) * rng.randint(1, 2) for _ in range(300)]
    assert continuations(*texts) == [continuations(text)[0] for text in texts] == [searched(text) for text in texts]
