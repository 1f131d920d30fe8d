from farm.events import Metrics
from farm.series.recorder import MAX_POINTS
from farm.series.stream import MAX_SERIES
from tests.helpers.judging import falling, findings, judge, steps


def test_a_report_wins_over_the_same_name_in_the_log_and_the_probe_stays_apart():
    sources = [steps(loss=[x, x - 1], source=source) for x, source in ((7, "probe"), (5, "log"), (3, "report"))]
    curves = judge([event for row in zip(*sources, strict=True) for event in row]).trace.curves
    assert {name: curve.values for name, curve in curves.items()} == {"probe/loss": [7, 6], "loss": [3, 2]}


def test_the_scripts_steps_count_where_it_gives_any():
    assert judge(steps(loss=falling(), source="probe")).last_step == 40
    assert judge(steps(loss=falling(), source="probe") + steps(loss=[3, 2])).last_step == 2


def test_a_pipeline_ranks_placeholder_is_no_loss():
    rows = [(rank, step, loss if rank else -1.0) for step, loss in enumerate(falling(), 1) for rank in (0, 1)]
    verdict = judge([Metrics(step=step, rank=rank, values={"loss": loss}) for rank, step, loss in rows])
    assert (verdict.status, verdict.trace.loss.values) == ("passed", falling())


def test_endless_names_meet_a_limit_and_a_nan_is_still_seen():
    events = [Metrics(step=n, values={f"part{n}_loss": 1.0}) for n in range(3 * MAX_SERIES)]
    verdict = judge([*events, Metrics(step=9999, values={"last_loss": float("nan")})])
    assert len(verdict.trace.curves) == MAX_SERIES
    assert findings(verdict, "finite") and "more than 1000 metric names" in verdict.notices[0]


def test_a_long_curve_is_thinned_and_its_spike_is_kept_for_charts():
    values = falling(50_000)
    values[33_332] = 99.0
    verdict = judge(steps(loss=values))
    assert len(verdict.trace.loss.steps) <= MAX_POINTS and verdict.trace.loss.steps[-1] == 50_000
    assert (33_333, 99.0) in verdict.extremes["loss"]
