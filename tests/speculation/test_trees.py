"""The compiled forest, against exhaustive search and known frequencies."""

import itertools
import random

import numpy as np
import pytest

from forerun.ops.noise import gumbel, noise_key
from forerun.ops.types import RowSamplingParams
from forerun.runtime.batch import TreeSlots
from forerun.speculation._trees import Calibration, Forest, SequenceRecord
from forerun.speculation.candidates import Candidate, Candidates
from forerun.speculation.tree import DraftTree

FREE_ROWS = [1.0, 1.0]
NAMES = ["first", "second"]


def one_tree(calibration=None, stop_tokens=()):
    forest = Forest(calibration or Calibration(), FREE_ROWS, 1.0, 1)
    forest.add_tree(sequence := object(), SequenceRecord(list(stop_tokens), False), 62, 62, 0.01)
    return forest, sequence


def add(forest, level, guesses):
    """Gives every tip of the level the same candidates."""
    rows = [list(itertools.starmap(Candidate, guesses)) for paths in level.tips.values() for _ in paths]
    forest.add(level, *Candidates.from_rows(rows), False)


def probabilities(forest):
    (tree,) = itertools.starmap(DraftTree, forest.selected(NAMES))
    return dict(zip(tree.paths, tree.probabilities, strict=True))


def test_untrained_probabilities_are_the_products_of_the_confidences():
    forest, sequence = one_tree()
    for _ in range(2):
        add(forest, forest.free_level(0, [sequence]), [(1, 0.6), (2, 0.2)])
    expected = {(): 1, (1,): 0.6, (2,): 0.2, (1, 1): 0.36, (1, 2): 0.12, (2, 1): 0.12, (2, 2): 0.04}
    assert probabilities(forest) == pytest.approx(expected)


def test_a_second_opinion_joins_the_same_node_and_raises_all_below_it():
    forest, sequence = one_tree()
    for _ in range(2):
        add(forest, forest.free_level(1, [sequence]), [(1, 0.5)])
    add(forest, forest.level_at(0, {sequence: [()]}), [(1, 0.5)])
    odds = (1 + 2 * 0.5 / 0.5) ** 0.5
    assert probabilities(forest) == pytest.approx({(): 1, (1,): odds / (1 + odds), (1, 1): odds / (1 + odds) / 2})


def test_a_new_answer_replaces_the_drafters_old_one_and_withdraws_what_hung_on_it():
    forest, sequence = one_tree()
    for _ in range(2):
        add(forest, forest.free_level(0, [sequence]), [(1, 0.5)])
    add(forest, forest.level_at(0, {sequence: [(), (7,)]}), [(2, 0.4)])
    assert probabilities(forest) == pytest.approx({(): 1, (2,): 0.4})


def test_calibration_learns_that_two_drafters_are_right_when_they_agree():
    """Each is right 60% of the time, and they never make the same mistake. Their confidences say nothing."""
    calibration, dice, forecasts = Calibration(), random.Random(0), {True: [], False: []}
    for _ in range(3000):
        forest, sequence = one_tree(calibration)
        guesses = [1 if dice.random() < 0.6 else wrong for wrong in (2, 3)]
        for drafter, guess in enumerate(guesses):
            add(forest, forest.level_at(drafter, {sequence: [()]}), [(guess, 0.5), (9, 0.05)])
        forecasts[guesses == [1, 1]].append(probabilities(forest)[guesses[1],])
        forest.learn(sequence, [1])
    assert np.mean(forecasts[True][-300:]) > 0.95
    assert np.mean(forecasts[False][-300:]) == pytest.approx(0.24 / 0.64, abs=0.05)


def test_calibration_learns_that_the_targets_noise_decides_between_two_equal_guesses():
    calibration, right = Calibration(), []
    for position in range(600):
        forest, sequence = one_tree(calibration)
        level, key = forest.level_at(0, {sequence: [()]}), noise_key(0, 0, position)
        forest.set_noise(level, [RowSamplingParams(1.0, key=key)])
        add(forest, level, [(1, 0.45), (2, 0.45)])
        written, forecast = 1 + gumbel(key, np.array([1, 2])).argmax(), probabilities(forest)
        right.append(forecast.get((written,), 0) > forecast.get((3 - written,), 0))
        forest.learn(sequence, [int(written)])
    assert np.mean(right[300:]) > 0.9


def test_a_stop_token_gets_no_row():
    forest, sequence = one_tree(stop_tokens=[9, 1])
    add(forest, forest.level_at(0, {sequence: [()]}), [(1, 0.6), (2, 0.2)])
    assert list(probabilities(forest)) == [(), (2,)]


def test_calibration_learns_how_often_an_overconfident_drafter_is_right():
    calibration, dice, forecasts = Calibration(), random.Random(0), []
    for _ in range(2000):
        forest, sequence = one_tree(calibration)
        add(forest, forest.level_at(0, {sequence: [()]}), [(1, 0.9)])
        forecasts.append(probabilities(forest)[1,])
        forest.learn(sequence, [1 if dice.random() < 0.3 else 2])
    assert np.mean(forecasts[1000:]) == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize("seed", range(20))
def test_no_other_choice_of_guesses_gains_more_than_the_selection(seed):
    dice, sequences, most_nodes = random.Random(seed), [object(), object()], 4
    seconds = list(itertools.accumulate((dice.uniform(0, 0.2) for _ in range(8)), initial=1.0))
    forest, known = Forest(Calibration(), seconds, 1.0, 0), []
    for sequence in sequences:
        forest.add_tree(sequence, SequenceRecord([], False), most_nodes, 2, 0.01)
        confidences = {1: dice.uniform(0.45, 0.65), 2: dice.uniform(0.25, 0.3)}
        for _ in range(2):
            add(forest, forest.free_level(0, [sequence]), confidences.items())
        paths = [(1,), (2,), *itertools.product([1, 2], repeat=2)]
        known.append({path: np.prod([confidences[token] for token in path]) - 0.01 for path in paths})

    def trees(gains):
        subsets = (each for size in range(most_nodes + 1) for each in itertools.combinations(gains, size))
        return [paths for paths in subsets if all(path[:1] in paths for path in paths)]

    def gain(chosen):
        own = sum(gains[path] for gains, paths in zip(known, chosen, strict=True) for path in paths)
        return own - (seconds[sum(map(len, chosen))] - 1)

    selected = [paths[1:] for paths, *_ in forest.selected(NAMES)]
    assert gain(selected) == pytest.approx(max(map(gain, itertools.product(*map(trees, known)))))


@pytest.mark.parametrize("rows", [[], [[Candidate(1, float("nan"))]], [[Candidate(1, 0.5)]] * 2])
def test_an_answer_that_does_not_fit_its_level_is_refused(rows):
    forest, sequence = one_tree()
    with pytest.raises(ValueError):
        forest.add(forest.level_at(0, {sequence: [()]}), *Candidates.from_rows(rows), False)


def test_a_mask_has_the_slots_of_a_guess_and_its_ancestors():
    slots = TreeSlots()
    assert slots.place([(7,), (8,)]) == [(7, 0b1), (8, 0b10)]
    assert slots.place([(8, 5), (7, 5), (8, 5, 6)]) == [(5, 0b110), (5, 0b1001), (6, 0b10110)]
    assert slots.along((8, 5, 6)) == [1, 2, 4]
    assert slots.below((8,)) == [(8, 5), (8, 5, 6)]
