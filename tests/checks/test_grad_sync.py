import random

import pytest

from farm.events import Sync
from tests.helpers.judging import falling, findings, judge, said, steps

EVERY_FOUR = {"grad_sync": {"every": 4}}
LABELS = {
    "window": lambda window, batch, last: window,
    "after the step": lambda window, batch, last: window + last,
    "micro-batch": lambda window, batch, last: batch,
    "none": lambda window, batch, last: None,
}


def flags(windows, ranks, label, seed=0, together=True):
    """Ranks print in any order; `together`, they meet after each window, as a collective makes them."""
    chance, events, batch = random.Random(seed), [], 0
    queues = [[] for _ in range(ranks)]
    for window, size in enumerate(windows, 1):
        for index in range(1, size + 1):
            batch += 1
            for queue in queues:
                queue.append(Sync(boundary=index == size, step=LABELS[label](window, batch, index == size)))
        while any(queues) and (together or window == len(windows)):
            events.append(chance.choice([queue for queue in queues if queue]).pop(0))
    return events


def fails(events):
    return bool(findings(judge(events, EVERY_FOUR), "grad_sync"))


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("ranks", [1, 4])
class TestOnOneUntaggedPipe:
    @pytest.mark.parametrize("windows", [[4] * 20, [4, 4, 4, 2] * 5, [4] * 9 + [1]], ids=["even", "epochs", "last"])
    def test_every_fourth_passes(self, ranks, label, windows):
        assert not any(fails(flags(windows, ranks, label, seed)) for seed in range(20))

    def test_ranks_may_run_ahead_of_each_other(self, ranks, label):
        assert not any(fails(flags([4] * 30, ranks, label, seed, together=False)) for seed in range(20))

    @pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 16])
    def test_any_other_rhythm_fails(self, ranks, label, size):
        assert all(fails(flags([size] * 20, ranks, label, seed)) for seed in range(10))

    def test_one_long_window_fails(self, ranks, label):
        assert fails(flags([4] * 5 + [5] + [4] * 5, ranks, label))


def test_a_flag_that_is_never_true_fails():
    assert fails([Sync(boundary=False, step=step // 4) for step in range(40)])


def probed(windows, **settings):
    return judge(
        steps(loss=falling(len(windows)), backwards=windows, source="probe"), {"grad_sync": {"every": 4, **settings}}
    )


def test_the_probe_needs_no_log_lines():
    assert probed([4, 4, 3] * 5).status == "passed"
    assert "stepped after 1 micro-batch at step 2" in said(probed([1] * 9), "grad_sync")


def test_a_short_window_that_no_epoch_explains_fails():
    windows = [4, 4, 2] + [4] * 12
    assert "at step 3" in said(probed(windows), "grad_sync")
    assert probed(windows, short_windows="any").status == "passed"


def test_a_rank_may_pause_inside_a_window_while_others_run_to_the_end():
    alone = flags([4] * 30, 1, "window")
    assert not fails([*alone[:1], *alone, *alone[1:]])
    assert not fails([*alone, *alone[:42], *alone, *alone[42:]])
