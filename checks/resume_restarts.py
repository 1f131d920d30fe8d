"""Judges a resumed run that begins after the original's last step, so that the two have no step to compare."""

from math import isclose
from typing import Any

from farm.checks.base import Check
from farm.checks.resume_causes import explain
from farm.checks.resume_curves import Landing
from farm.checks.resume_state import Restored
from farm.model.curve import Curve
from farm.series.names import Kind
from farm.series.stream import Series


def fail_if_restarted(check: Check[Any], series: Series, original: Curve, state: Restored | None) -> None:
    """Fails the check if the series is back where the original began."""
    step, first = series.curve.steps[0], series.curve.values[0]
    if series.kind is Kind.LR:
        start, end = original.values[0], original.values[-1]
        if isclose(first, start, rel_tol=0.01) and not isclose(first, end, rel_tol=0.1):
            said = f"{series.name} is back at its first value, {first:.6g}, at step {step}"
            cause = explain(state, "the scheduler was not restored", Kind.LR)
            message = f"{said}; expected it to go on from {end:.6g}{cause}"
            check.fail(message, code="schedule-restarted", step=step, series=series.name, observed=first, expected=end)
    elif (landing := Landing.of(series.curve, original)).restarted:
        level, start, end, _ = landing
        said = f"{series.name} resumes at {level:.6g} (smoothed) at step {step}"
        cause = explain(state, "the weights were not restored")
        message = f"{said}, nearer the start of training, {start:.6g}, than its end, {end:.6g}{cause}"
        check.fail(message, code="loss-restarted", step=step, series=series.name, observed=level, expected=end)
