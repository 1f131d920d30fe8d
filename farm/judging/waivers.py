"""Lets a run repeat the findings that `farm accept` was given. docs/intended-change.md has the rules."""

from dataclasses import asdict, fields, replace
from typing import Any

from farm.checks.base import Check, matches
from farm.checks.registry import builtin_checks
from farm.model.context import Waiver
from farm.model.verdict import Finding

FACT = "waivers"
"""A run's waivers are stored under this key of its facts, and pass from there to the next run."""
_NOT_A_NUMBER = ("NaN", "inf", "-inf")


def _check_of(finding: Finding) -> type[Check[Any]]:
    return builtin_checks().get(finding.check, Check)


def why_unacceptable(finding: Finding) -> str | None:
    if finding.observed in _NOT_A_NUMBER or matches(finding.code, _check_of(finding).nan_codes):
        return "a NaN or an infinite value is never waived"
    return "a stall is never waived; if the pause is meant, raise the stage's `stall`" if finding.stall else None


def needs_waiver(finding: Finding) -> bool:
    """False for a finding that the new baseline settles, and for one that an old release stored without a code."""
    return bool(finding.code) and not matches(finding.code, _check_of(finding).history_codes)


def waiver_for(finding: Finding, run: str) -> Waiver:
    copied = {each.name: getattr(finding, each.name) for each in fields(Waiver) if hasattr(finding, each.name)}
    return Waiver(run=run, is_new=True, **copied)


class Waivers:
    def __init__(self, given: list[Waiver]) -> None:
        self._given = given
        self._used: list[Waiver] = []
        self.waived: list[Finding] = []

    def waive(self, finding: Finding) -> bool:
        """Returns True, and keeps the finding for the reports, if a waiver covers it."""
        if why_unacceptable(finding) or not needs_waiver(finding):
            return False
        waiver = next((each for each in self._given if _covers(each, finding)), None)
        if waiver is None:
            return False
        if waiver.code != finding.code:
            waiver = waiver_for(finding, waiver.run)
        # A check that goes on running may report the same thing at every step.
        if not any(each.code == finding.code and _covers(each, finding) for each in self._used):
            finding.accepted_in = waiver.run
            self._used.append(waiver)
            self.waived.append(finding)
        return True

    def to_store(self, ran_to_the_end: bool) -> list[dict[str, Any]]:
        """A waiver ends once a whole run has not needed it, so that the fault is caught if it ever comes back."""
        kept = self._used + [each for each in self._given if each not in self._used and not ran_to_the_end]
        return [asdict(replace(each, is_new=each.is_new and not ran_to_the_end)) for each in kept]


def _covers(waiver: Waiver, finding: Finding) -> bool:
    if (waiver.check, waiver.series) != (finding.check, finding.series):
        return False
    # The accepted run was stopped at its finding, so it could not show what the same check goes on to say of it.
    follows = waiver.is_new and waiver.step is not None and (finding.step or 0) > waiver.step
    return (waiver.code == finding.code or follows) and _check_of(finding).is_no_worse(finding, waiver)
