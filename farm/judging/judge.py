"""Runs one stage's checks over its events. The monitor and `farm check` both use it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from farm.checks.base import Check
from farm.checks.registry import choose_checks, needs_of
from farm.events import Event, Metrics, Notice, Stacks, Tick
from farm.events.probe import Fingerprint, Link
from farm.model.context import Context, Ending, Trace
from farm.model.verdict import CheckReport, Finding, Status, Verdict
from farm.series.names import Kind
from farm.series.stream import Listener, Series, Stream
from farm.util.errors import did_you_mean

MAX_NOTICES = 20
MAX_FINGERPRINTS = 256
_SHOWN_KINDS = (Kind.LOSS, Kind.EVAL_LOSS, Kind.GRAD_NORM, Kind.LR)


class Judge:
    def __init__(self, context: Context) -> None:
        self.stage = context.stage
        self.findings: list[Finding] = []
        self.warnings: list[Finding] = []
        self._strict = context.strict
        self.notices: list[str] = []
        chosen = choose_checks(context)
        named = dict(self.stage.series)
        for each in chosen.values():
            named = each.check.series_named_in(each.settings) | named
        self.stream = Stream(self._subscribe, self._notify, self.stage.from_step, named, self.stage.resumed_at)
        self._line: int | None = None
        self._pruned = 0
        self._links: dict[str, str] = {}
        self._fingerprints: list[dict[str, Any]] = []
        self._owners: dict[Listener, Check[Any]] = {}
        self.checks = [
            each.check(each.settings, context, self.stream, each.asked, self._found) for each in chosen.values()
        ]
        self._subscribers: dict[type[Event], list[Check[Any]]] = {}
        for check in self.checks:
            for kind in check.events:
                self._subscribers.setdefault(kind, []).append(check)

    @property
    def reached_bound(self) -> bool:
        return self.stage.is_cut_short(self.stream.clock.step, self.stream.clock.steps_run)

    def feed(self, events: Iterable[Event]) -> None:
        stream, subscribers = self.stream, self._subscribers
        for event in events:
            self._line = event.line
            if type(event) is Metrics:
                giver = stream.place(event)
                for check in subscribers.get(Metrics, ()):
                    check.on_event(event)
                stream.deliver(event, giver)
            else:
                self._on_other(event)
            if len(self.findings) > self._pruned:
                self._unsubscribe_failed()

    def _on_other(self, event: Event) -> None:
        if isinstance(event, Tick):
            self.stream.release(event.time)
        elif isinstance(event, Notice):
            self._notify(event.message)
        elif isinstance(event, Stacks):
            self._attach(event)
        elif isinstance(event, Link):
            self._links[event.name] = event.url
        elif isinstance(event, Fingerprint) and not event.rank and len(self._fingerprints) < MAX_FINGERPRINTS:
            self._fingerprints.append(asdict(event))
        for check in self._subscribers.get(type(event), ()):
            check.on_event(event)

    def _attach(self, stacks: Stacks) -> None:
        who = "the process" if stacks.rank is None else f"rank {stacks.rank}"
        for finding in self.findings:
            if finding.stall:
                finding.detail += f"{who}:\n{stacks.text.rstrip()}\n"
                if stacks.top and len(finding.message) < 1000:
                    finding.message += f"; {who} is at {stacks.top}"

    def _subscribe(self, series: Series) -> list[Listener]:
        listeners = []
        for check in self.checks:
            if _hears(check) and (listener := check.follow(series)) is not None:
                self._owners[listener] = check
                listeners.append(listener)
        return listeners

    def _unsubscribe_failed(self) -> None:
        self._pruned = len(self.findings)
        for series in self.stream.series.values():
            series.listeners = [each for each in series.listeners if _hears(self._owners[each])]
        for checks in self._subscribers.values():
            checks[:] = filter(_hears, checks)

    def _found(self, finding: Finding, is_warning: bool = False) -> None:
        finding.line = self._line
        if is_warning:
            self.warnings.append(finding)
        if self._strict or not is_warning:
            self.findings.append(finding)

    def _notify(self, message: str) -> None:
        if message not in self.notices and len(self.notices) < MAX_NOTICES:
            self.notices.append(message)

    def finish(self, ending: Ending) -> Verdict:
        self._line = None
        self.stream.release()
        failed_live = bool(self.findings)
        if ending.how == "finished" and self.reached_bound:
            ending = Ending("bounded")
        if ending.how in ("crashed", "timeout"):
            check = "exit" if ending.how == "crashed" else "timeout"
            self._found(
                Finding(
                    check=check,
                    code=ending.code,
                    step=self.stream.clock.step,
                    observed=ending.observed,
                    message=ending.message,
                )
            )
        for each in self.checks:
            if _hears(each):
                each.finish(ending)
        if ending.complete:
            self._fail_on_silence()
        self._name_rivals()
        leads = {kind.value: lead.name for kind in Kind if (lead := self.stream.lead(kind))}
        facts = {each.name: fact for each in self.checks if (fact := each.remember()) is not None}
        if self._fingerprints:
            facts["fingerprints"] = self._fingerprints
        learning = [each for each in self.checks if each.learning and not each.failed]
        return Verdict(
            status=self._status(ending, failed_live),
            last_step=self.stream.clock.step,
            bounded=ending.how == "bounded",
            step_seconds=self.stream.clock.step_seconds,
            findings=self.findings,
            warnings=self.warnings,
            checks=[_report(each) for each in self.checks],
            series={kind.value: leads[kind.value] for kind in _SHOWN_KINDS if kind.value in leads},
            notices=self.notices,
            no_baseline=next((each.note for each in learning if "past-runs" in needs_of(type(each))), ""),
            links=self._links,
            trace=Trace(
                curves={name: series.curve for name, series in self.stream.series.items() if series.curve.steps},
                leads=leads,
                facts=facts,
            ),
            extremes={name: series.recorder.extremes() for name, series in self.stream.series.items()},
            charts={each.name: chart for each in self.checks if (chart := each.chart())},
        )

    def _status(self, ending: Ending, failed_live: bool) -> Status:
        if failed_live:
            return "regressed"
        if ending.how in ("crashed", "timeout"):
            return "crashed"
        if ending.how == "cancelled":
            return "cancelled"
        return "regressed" if self.findings else "passed"

    def _fail_on_silence(self) -> None:
        names = list(self.stream.series)
        saw = "it gave " + (", ".join(names[:12]) + (", ..." if names[12:] else "") if names else "no metrics")
        for check in self.checks:
            if check.asked and not (check.judged or check.failed or check.learning):
                check.fail(f"{check.name} was asked for, but the stage never gave {check.looks_for}; {saw}")
        for kind, name in self.stage.series.items():
            if kind != "step" and name not in names and self.stage.trains:
                message = f"the stage never gave {name!r}, named as its {kind}; {saw}{did_you_mean(name, names)}"
                self._found(Finding(check="progress", message=message))
        if self.stage.trains and not self._saw_training() and "loss" not in self.stage.series:
            wanted = "per-step metric" if self.stage.profile == "rl" else "loss"
            advice = "Name it with `series: {loss: NAME}`, or give a `patterns` regex"
            self._found(Finding(check="progress", message=f"the stage gave no {wanted}; {saw}. {advice}"))

    def _saw_training(self) -> bool:
        if self.stage.profile == "rl":
            return self.stream.clock.step is not None and bool(self.stream.series)
        return bool(self.stream.lead(Kind.LOSS) or self.stream.lead(Kind.EVAL_LOSS))

    def _name_rivals(self) -> None:
        for kind in (Kind.LOSS, Kind.GRAD_NORM, Kind.LR):
            lead = self.stream.lead(kind)
            if lead is not None and (rivals := self.stream.rivals(lead)):
                self._notify(
                    f"took {lead.name!r} for the {kind.value}, but it could be {' or '.join(map(repr, rivals[:8]))}; "
                    f"choose with `series: {{{kind.value}: NAME}}`"
                )


def _hears(check: Check[Any]) -> bool:
    return check.keeps_going or not check.failed


def _report(check: Check[Any]) -> CheckReport:
    report = CheckReport(name=check.name, status="passed", judged=check.judged, note=check.note)
    if check.failed:
        report.status = "failed"
    elif check.learning:
        report.status = "learning"
    elif not check.judged:
        report.status = "not run"
    return report
