import itertools
import random
import sys

from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.ngrams import BORDER, NgramTable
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


def test_requests_share_nothing():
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


def test_a_table_finds_what_a_search_of_the_text_finds():
    dice = random.Random(0)
    prediction, prompt = dice.choices(range(4), k=200), dice.choices(range(4), k=100)
    text, table = [*prediction, BORDER, *prompt], NgramTable(prediction, prompt, 2, 4)
    for ending in itertools.product([BORDER, *range(4)], repeat=4):
        found = {
            n: [end for end in range(n, len(text)) if tuple(text[end - n : end]) == ending[-n:]] for n in (4, 3, 2)
        }
        size, places = table.longest(list(ending))
        assert (size, list(places)) == next(((n, ends) for n, ends in found.items() if ends), (0, []))


def test_the_work_of_a_step_does_not_grow_with_the_text():
    def lines_run(length):
        drafter, sequence = LookupDrafter(1, 4, 3), sequence_of(random.Random(0).choices(range(3), k=length))
        guesses(sequence, drafter=drafter)
        sequence.append(1)
        events = []

        def trace(frame, event, argument):
            events.append(event)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            assert guesses(sequence, drafter=drafter)
        finally:
            sys.settrace(previous)
        return len(events)

    assert lines_run(50_000) < 2 * lines_run(1_000)
