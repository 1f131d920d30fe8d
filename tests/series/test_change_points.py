import random

import pytest

from farm.series.change_points import comparable, find_changes, find_worsening

LEAST = 0.0025


def noisy(values, noise=0.0005, seed=0):
    chance = random.Random(seed)
    return [value * chance.gauss(1, noise) for value in values]


@pytest.mark.parametrize("scale", [1, -1, 1e-200, 1e300])
def test_a_step_and_a_slope_are_told_apart_and_placed(scale):
    values = [1.0] * 30 + [0.98] * 30 + [0.98 + 0.0005 * night for night in range(1, 21)] + [0.99] * 20
    step, slope = find_changes([scale * each for each in noisy(values)], LEAST)
    assert (step.earliest, step.latest, step.is_gradual) == (30, 30, False)
    assert slope.is_gradual and 55 < slope.earliest <= 60 <= slope.latest < 65 and abs(slope.end - 79) < 3
    assert [abs(step.share), abs(slope.share)] == pytest.approx([0.02, 0.0102], abs=0.0005)


def test_two_steps_stay_two_and_many_tiny_ones_add_up():
    assert [each.start for each in find_changes(noisy([1] * 30 + [1.01] * 30 + [1.02] * 30), LEAST)] == [30, 60]
    assert find_worsening([1 + 0.001 * (night // 7) for night in range(42)], LEAST, 1).share > 0.004


def test_noise_of_any_kind_is_no_change():
    chance, level, wandering, held = random.Random(1), 0.0, [], []
    for _ in range(200):
        wandering.append(1 + (level := 0.7 * level + chance.gauss(0, 0.005)))
    while len(held) < 200:
        held += [chance.gauss(1, 0.005)] * chance.randint(2, 9)
    for values in (
        wandering,
        held,
        noisy([1] * 200, 0.05),
        [1] * 50 + [2, 2],
        [0] * 20,
        [1, 2],
        [],
        [1] * 9 + [1.002] * 9,
    ):
        assert find_changes(values, LEAST) == []


def test_noise_that_wanders_is_seldom_taken_for_drift_in_a_young_history():
    chance, warned = random.Random(0), 0
    for _ in range(500):
        level = 0.0
        values = [1 + (level := 0.8 * level + chance.gauss(0, 0.0008)) for _ in range(20)]
        warned += find_worsening(values, LEAST, 1) is not None
    assert warned < 5


@pytest.mark.parametrize(
    ("values", "start"),
    [
        ([1] * 20 + [1.01] * 5, 20),
        ([1] * 20 + [0.97] * 20 + [0.98] * 9, 40),
        ([1] * 20 + [0.99] * 20, None),
        ([1] * 20 + [1.01] * 20 + [1], None),
        ([1] * 20 + [1.01] * 20 + [1] * 9, None),
        ([1] * 20 + [0.99] * 4 + [1] * 20, None),
    ],
    ids=["worse", "part of a gain lost", "better", "fixed tonight", "fixed", "a few lucky nights"],
)
def test_only_what_is_still_worse_than_a_settled_level_counts(values, start):
    found = find_worsening(noisy(values), LEAST, 1)
    assert (found and found.start) == start


def test_runs_of_another_length_are_kept_apart_unless_all_differ():
    assert comparable([9, 9, 9, 5, 5, 9]) == [[0, 1, 2, 5], [3, 4]]
    assert comparable([9, 7, 8, 5]) == [[0, 1, 2, 3]]
