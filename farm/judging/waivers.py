"""Lets a run repeat the findings that `farm accept` was given. docs/intended-change.md has the rules."""

from dataclasses import asdict, fields
from typing import Any

from farm.checks.base import Check, matches
from farm.checks.registry import builtin_checks
from farm.model.context import Waiver
from farm.model.verdict import Finding

FACT = "waivers"
"""A run's waivers are stored under this key of its facts, and pass from there to the next run."""
_NOT_FINITE = ("NaN", "inf", "-inf")
_NOTHING_SEEN = ("no-loss", "no-reward", "nothing-judged", "series-missing", "unreadable")
_NOISE, _UNSEEN_GROWTH = 0.05, 10


def _check_of(finding: Finding) -> type[Check[Any]]:
    return builtin_checks().get(finding.check, Check)


def why_unacceptable(finding: Finding) -> str | None:
    observed = finding.observed if isinstance(finding.observed, list) else [finding.observed]
    if any(each in _NOT_FINITE for each in observed) or matches(finding.code, _check_of(finding).nan_codes):
        return "a NaN or an infinite value is never waived"
    if finding.stall:
        return "a stall is never waived; if the pause is meant, raise the stage's `stall`"
    if finding.code in _NOTHING_SEEN and needs_waiver(finding):
        return f"the farm could not see what it was to judge, so change the suite instead ({finding.message})"
    return None


def needs_waiver(finding: Finding) -> bool:
    """False for a finding that the new baseline settles, and for one that an old release stored without a code."""
    return bool(finding.code) and not matches(finding.code, _check_of(finding).history_codes)


def waiver_for(finding: Finding, run: str) -> Waiver:
    return Waiver(run=run, **{each.name: getattr(finding, each.name) for each in fields(Waiver) if each.name != "run"})


class Waivers:
    def __init__(self, given: list[Waiver]) -> None:
        self._given = given
        self._waived: dict[tuple[int, str], Finding] = {}

    @property
    def waived(self) -> list[Finding]:
        return list(self._waived.values())

    def waive(self, finding: Finding) -> bool:
        """Returns True, and keeps the finding for the reports, if a waiver covers it."""
        if needs_waiver(finding) and not why_unacceptable(finding):
            for index, waiver in enumerate(self._given):
                if _covers(waiver, finding):
                    finding.accepted_in = waiver.run
                    # The check goes on running, and may report the same thing at every step.
                    self._waived.setdefault((index, finding.code), finding)
                    return True
        return False

    def to_store(self, ran_to_the_end: bool) -> list[dict[str, Any]]:
        """A waiver ends once a whole run has not needed it, so that the fault is caught if it ever comes back."""
        used = {index for index, _ in self._waived}
        return [asdict(each) for index, each in enumerate(self._given) if index in used or not ran_to_the_end]


def _covers(waiver: Waiver, finding: Finding) -> bool:
    if waiver.check != finding.check:
        return False
    if waiver.code != finding.code:
        return finding.code in _check_of(finding).consequences.get(waiver.code, ())
    same_rule = not isinstance(finding.expected, str) or finding.expected == waiver.expected
    return waiver.series == finding.series and same_rule and _is_no_worse(finding, waiver)


def _is_no_worse(finding: Finding, waiver: Waiver) -> bool:
    now, then = finding.observed, waiver.observed
    if isinstance(now, list) and isinstance(then, list):
        return all(each in then for each in now if isinstance(each, str))
    if not (isinstance(now, int | float) and isinstance(then, int | float)):
        return bool(now == then)
    # The accepted run was stopped at its finding, so it does not show how far the same fault goes on.
    if (finding.step or 0) > (waiver.step or 0) > 0 and 0 < abs(then) <= abs(now) <= _UNSEEN_GROWTH * abs(then):
        return True
    limit = min(_check_of(finding).limits_of(finding), key=lambda each: abs(each - then), default=then)
    # A range is estimated from the run's own noise, so it is given more room than a fixed number.
    room = 1.5 if isinstance(finding.expected, list) else 1
    return bool(abs(now - limit) <= room * abs(then - limit) + _NOISE * abs(then))
