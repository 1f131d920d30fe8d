"""Lets a run repeat the findings that `farm accept` was given. docs/intended-change.md has the rules."""

from dataclasses import asdict, replace
from typing import Any

from farm.checks.base import Check, matches
from farm.checks.registry import builtin_checks
from farm.model.context import Baseline, Ending, Waiver
from farm.model.verdict import Finding
from farm.util.private_text import hide_value

FACT = "waivers"
"""A run's waivers are stored under this key of its facts, and pass from there to the next run."""
_UNSEEN = "unseen"
"""Under this key, a run that failed says where it or its checks stopped looking, in case it is accepted."""
_MAX_WAIVERS = 200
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
    names = ("check", "code", "series", "step", "observed", "expected")
    return Waiver(run=run, **{name: getattr(finding, name) for name in names})


class Waivers:
    """An accepted run shows nothing past its first finding, so the next whole run of its code shows the rest."""

    def __init__(self, baseline: Baseline, code: str) -> None:
        self.has_ended = False
        self._given, self._code = list(baseline.waivers), code
        self._waived: dict[tuple[int, str], Finding] = {}
        self._reach: dict[int, list[float]] = {}
        self._failed_at: dict[str, int] = {}
        """For each check that has failed, the step that the stage had reached."""
        accepted = baseline.accepted
        is_latest = accepted is not None and [each.run for each in baseline.recent[-1:]] == [accepted.run]
        self._accepted = accepted.run if accepted else ""
        self._unseen: dict[str, Any] = accepted.facts.get(_UNSEEN, {}) if accepted and is_latest else {}
        self._same_code = code == self._unseen["code"] if code and self._unseen.get("code") else None

    @property
    def waived(self) -> list[Finding]:
        return list(self._waived.values())

    def waive(self, finding: Finding, step: int, fails: bool) -> bool:
        """Returns True, and keeps the finding for the reports, if a waiver covers it. The stage is now at `step`."""
        if needs_waiver(finding) and not why_unacceptable(finding):
            may_grow = self._same_code is None
            index = next((at for at, each in enumerate(self._given) if _covers(each, finding, may_grow)), None)
            is_unseen = fails and self._was_unseen(finding, step)
            if index is None and is_unseen and self._same_code and len(self._given) < _MAX_WAIVERS:
                index = self._extend(finding)
            if index is not None:
                self._keep(index, finding)
                return True
            if is_unseen and self._same_code is False:
                finding.message += f" (accepted run {self._accepted} did not show this, and the code has changed since)"
        if fails:
            self._failed_at.setdefault(finding.check, step)
        return False

    def _was_unseen(self, finding: Finding, step: int) -> bool:
        failed_at: dict[str, int] = self._unseen.get("failed_at", {})
        if self._unseen.get("stopped"):
            return self.has_ended or max(step, finding.step or 0) >= min(failed_at.values())
        # The stage ran to its end, but a check stops looking once it has failed.
        same = [each for each in self._given if _is_same_fault(each, finding)]
        if finding.check not in failed_at or (_check_of(finding).keeps_going and not same):
            return False
        if same and _is_number(finding.observed):
            return (finding.step or 0) > min(each.step or 0 for each in same)
        return not same and (self.has_ended or step >= failed_at[finding.check])

    def _extend(self, finding: Finding) -> int:
        """Returns the index of a waiver that will cover this finding from now on."""
        for index, waiver in enumerate(self._given):
            if _is_same_fault(waiver, finding) and _is_number(waiver.observed) and _is_number(finding.observed):
                self._reach.setdefault(index, waiver.reach or [waiver.observed])
                self._given[index] = replace(waiver, reach=None)
                return index
        self._given.append(waiver_for(finding, self._accepted))
        return len(self._given) - 1

    def _keep(self, index: int, finding: Finding) -> None:
        """The check goes on running, and may report the same fault at every step. Reports show its worst value."""
        waiver, value = self._given[index], finding.observed
        finding.accepted_in = waiver.run
        shown = self._waived.setdefault((index, finding.code), finding).observed
        if isinstance(value, int | float) and isinstance(shown, int | float):
            limit = min(_check_of(finding).limits_of(finding), key=lambda each: abs(each - shown), default=0)
            if abs(value - limit) > abs(shown - limit):
                self._waived[index, finding.code] = finding
            if waiver.reach is None and waiver.code == finding.code and _is_number(waiver.observed):
                values = [*self._reach.get(index, [waiver.observed]), value]
                self._reach[index] = [min(values), max(values)]

    def facts(self, ending: Ending) -> dict[str, Any]:
        """A waiver ends once a whole run has not needed it, so that the fault is caught if it ever comes back."""
        used, kept = {index for index, _ in self._waived}, []
        for index, waiver in enumerate(self._given):
            if waiver.reach is None and (ending.complete or index in self._reach):
                waiver = replace(waiver, reach=self._reach.get(index, []))
            if index in used or ending.how != "finished":
                kept.append(asdict(waiver))
        facts: dict[str, Any] = {FACT: kept} if kept else {}
        if self._failed_at and self._code:
            facts[_UNSEEN] = {"code": self._code, "stopped": not ending.complete, "failed_at": self._failed_at}
        return facts


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _is_same_fault(waiver: Waiver, finding: Finding) -> bool:
    same_rule = not isinstance(finding.expected, str) or finding.expected == waiver.expected
    return (waiver.check, waiver.code, waiver.series) == (finding.check, finding.code, finding.series) and same_rule


def _covers(waiver: Waiver, finding: Finding, may_grow: bool) -> bool:
    if waiver.check == finding.check and waiver.code != finding.code:
        return finding.code in _check_of(finding).consequences.get(waiver.code, ())
    # In an imported waiver, paths are hidden.
    hidden = replace(
        finding, **{name: hide_value(getattr(finding, name)) for name in ("series", "observed", "expected")}
    )
    return any(_is_same_fault(waiver, each) and _is_no_worse(each, waiver, may_grow) for each in (finding, hidden))


def _is_no_worse(finding: Finding, waiver: Waiver, may_grow: bool) -> bool:
    now, then = finding.observed, waiver.observed
    if isinstance(now, list) and isinstance(then, list):
        return all(each in then for each in now if isinstance(each, str))
    if not (isinstance(now, int | float) and isinstance(then, int | float)):
        return bool(now == then)
    # If nothing says whether this is the accepted code, the fault gets some room in the steps that were not seen.
    is_later = may_grow and waiver.reach is None and (finding.step or 0) > (waiver.step or 0) > 0
    if is_later and 0 < abs(then) <= abs(now) <= _UNSEEN_GROWTH * abs(then):
        return True
    ends = waiver.reach or [then]
    return ends[0] <= now <= ends[-1] or any(_is_near(finding, now, end) for end in ends)


def _is_near(finding: Finding, now: float, then: float) -> bool:
    limit = min(_check_of(finding).limits_of(finding), key=lambda each: abs(each - then), default=then)
    # A range is estimated from the run's own noise, so it is given more room than a fixed number.
    room = 1.5 if isinstance(finding.expected, list) else 1
    return abs(now - limit) <= room * abs(then - limit) + _NOISE * abs(then)
