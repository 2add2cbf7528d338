import random

import pytest

from forerun.drafters.lookup import LookupDrafter
from tests.scripted import sequence_of


def guesses(sequence, path=(), drafter=None):
    (candidates,) = (drafter or LookupDrafter(1, 4, 3)).grow({sequence: [path]}).rows()
    return [candidate.token for candidate in candidates]


def test_the_longest_match_wins_over_the_latest():
    assert guesses(sequence_of([1, 2, 3, 4, 5, 6, 50, 9, 3, 4, 5, 6, 60, 1, 2, 3, 4, 5, 6])) == [50, 60]


def test_a_match_below_the_minimum_is_no_match():
    sequence = sequence_of([1, 2, 50, 9, 1, 2])
    assert guesses(sequence, drafter=LookupDrafter(2, 4, 3)) == [50]
    assert guesses(sequence, drafter=LookupDrafter(3, 4, 3)) == []


def test_guesses_go_on_from_earlier_guesses_and_leave_no_trace():
    drafter, sequence = LookupDrafter(1, 4, 3), sequence_of([1, 2, 3, 4, 1])
    assert [guesses(sequence, path, drafter) for path in [(2, 3), (2, 3, 4, 1), ()]] == [[4], [2], [2]]


def test_open_requests_share_nothing():
    drafter = LookupDrafter(1, 4, 3)
    assert guesses(sequence_of([1, 2, 1]), drafter=drafter) == [2]
    assert guesses(sequence_of([7, 8, 1]), drafter=drafter) == []


def test_it_finds_its_place_in_a_prediction_after_an_edit():
    # Every line begins with the same token, so after the edit only the bookmark tells which line is next.
    lines = [[1, *range(10 * line, 10 * line + 8)] for line in range(1, 20)]
    drafter, sequence = LookupDrafter(1, 4, 3), sequence_of([900], written=0, prediction=sum(lines, []))  # noqa: RUF017
    for token in [*lines[0], *lines[1], *lines[2][:6], 800, 801, 1]:
        sequence.append(token)
        best = guesses(sequence, drafter=drafter)
    assert best[0] == lines[3][1]


@pytest.mark.parametrize("compiled", [True, False])
def test_a_guess_follows_the_longest_n_gram_that_a_search_of_the_text_finds(compiled, monkeypatch):
    monkeypatch.setattr("forerun.drafters.lookup.HAS_COMPILED_TREES", compiled)
    dice, drafter = random.Random(0), LookupDrafter(2, 4, 3)
    sequence = sequence_of(dice.choices(range(6), k=40), written=0)
    for _ in range(300):
        sequence.append(dice.randrange(6))
        path = tuple(dice.choices(range(6), k=dice.randrange(2)))
        text = sequence.tokens
        ending = [*text, *path]
        followers = (
            {text[end] for end in range(n, len(text)) if text[end - n : end] == ending[-n:]} for n in (4, 3, 2)
        )
        expected, found = next(filter(None, followers), set()), set(guesses(sequence, path, drafter))
        assert found <= expected | set(path) and (found or not expected)


def test_an_answer_that_was_written_unseen_is_indexed_over_the_next_steps():
    drafter, sequence = LookupDrafter(1, 4, 3), sequence_of(range(1000), written=999)
    found = []
    for step in range(4):
        sequence.tokens += [2000 + step, 900]
        found.append(901 in guesses(sequence, drafter=drafter))
    assert found == [False, False, False, True]
