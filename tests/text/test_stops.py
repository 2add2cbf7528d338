import random

from forerun.text.stops import StopFinder


def test_only_an_ending_that_may_begin_a_stop_string_is_held():
    finder = StopFinder(["END"])
    assert [finder.add(piece) for piece in ["an E", "N", "EMY E"]] == [("an ", None), ("", None), ("ENEMY ", None)]
    assert finder.flush() == "E"


def test_a_stop_string_that_ended_too_early_does_not_stop_later_text():
    finder = StopFinder(["ab", "abcd"])
    assert finder.add("ab", may_stop=False) == ("", None)
    assert finder.add("cx") == ("abcx", None)


def test_random_pieces_stop_where_a_search_of_the_whole_text_does():
    draw = random.Random(0)

    def word(longest):
        return "".join(draw.choices("abc", k=draw.randint(1, longest)))

    for _ in range(2000):
        stops, include = [word(5) for _ in range(draw.randint(1, 3))], draw.random() < 0.5
        finder, whole, passed = StopFinder(stops, include), "", ""
        for piece in (word(3) for _ in range(8)):
            whole += piece
            text, stop = finder.add(piece)
            passed += text
            assert (stop is not None) == any(each in whole for each in stops)
            if stop is not None:
                start = min(whole.find(each) for each in stops if each in whole)
                assert passed == whole[:start] + (stop if include else "")
                break
        else:
            assert passed + finder.flush() == whole
