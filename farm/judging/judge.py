"""Runs one stage's checks over its events. The monitor and `farm check` both use it."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

from farm.checks.base import Check
from farm.checks.registry import builtin_checks, choose_checks, needs_of
from farm.checks.resume_state import Checkpoints
from farm.events import Event, Metrics, Notice, Stacks, Tick
from farm.events.artifacts import Snapshot
from farm.events.probe import Fingerprint, HookFailed, Link
from farm.judging import waivers
from farm.judging.causes.finder import CauseFinder
from farm.judging.length import StageLength
from farm.judging.plain_values import make_plain
from farm.model.context import Context, Ending, Trace
from farm.model.verdict import CheckReport, Finding, Status, Verdict
from farm.series.family import Family
from farm.series.names import Kind
from farm.series.numbering import Numbering
from farm.series.stream import Listener, Series, Stream
from farm.util.advice import reword
from farm.util.errors import did_you_mean
from farm.util.text import show_names

MAX_NOTICES = 20
MAX_FINGERPRINTS = 256
_SHOWN_KINDS = (Kind.LOSS, Kind.EVAL_LOSS, Kind.GRAD_NORM, Kind.LR)


class Judge:
    def __init__(self, context: Context) -> None:
        self.stage, self._original = context.stage, context.original
        self.findings: list[Finding] = []
        self.warnings: list[Finding] = []
        self._strict, self._waivers = context.strict, waivers.Waivers(context.baseline, context.code)
        self.notices: list[str] = []
        chosen = choose_checks(context)
        named = dict(self.stage.series)
        for each in chosen.values():
            named = each.check.series_named_in(each.settings) | named
        family = Family(self.stage)
        # The probe's values come before the script's first line, so earlier runs tell what to expect until then.
        for trace in filter(None, [*context.baseline.recent[-1:], context.original]):
            family.note_names(trace.curves)
        self.stream = Stream(self._subscribe, self._notify, self.stage.from_step, named, self.stage.resumed_at, family)
        self._length = StageLength(self.stage, self.stream.clock)
        self._line: int | None = None
        self._failed_hooks: dict[str, HookFailed] = {}
        self._unjudged = ""
        self._causes = CauseFinder(context.baseline)
        self._links: dict[str, str] = {}
        self._fingerprints: list[dict[str, Any]] = []
        self._snapshots: list[dict[str, Any]] = []
        self.checks = [
            each.check(each.settings, context, self.stream, each.asked, self._record) for each in chosen.values()
        ]

    @property
    def reached_bound(self) -> bool:
        return self._length.reached

    @property
    def exit_after(self) -> int | None:
        return self._length.exit_after

    @property
    def must_stop(self) -> bool:
        """A curve that leaves its band is only a symptom, so it waits for a check that can name the cause."""
        waits = any(each.awaits_checkpoint for each in self.checks)
        return any(not waits or each.check != "baseline" for each in self.findings)

    @property
    def last_look(self) -> str | None:
        """Once there is a finding, what the probe's recorder should do before the stage is stopped."""
        return self._causes.last_look(self.findings[0])

    def feed(self, events: Iterable[Event]) -> None:
        for event in events:
            self._line = event.line
            if isinstance(event, Metrics):
                source_key = self.stream.assign_step(event)
                self._dispatch(event)
                self.stream.deliver(event, source_key)
                self._length.extend_if_needed(self.checks)
            else:
                self.stream.family.note_event(event)
                self._causes.note_event(event)
                self._on_other(event)
                self._dispatch(event)

    def _dispatch(self, event: Event) -> None:
        for check in self.checks:
            if type(event) in check.events and _is_active(check):
                check.on_event(event)

    def _on_other(self, event: Event) -> None:
        if isinstance(event, Tick):
            self.stream.release(event.time)
        elif isinstance(event, Notice):
            self._notify(event.message)
        elif isinstance(event, Stacks):
            self._attach_stacks(event)
        elif isinstance(event, HookFailed):
            self._failed_hooks.setdefault(event.hook, event)
            self.stream.lose(event.signals)
        elif isinstance(event, Link):
            self._links[event.name] = event.url
        elif isinstance(event, Snapshot):
            event.ended_at = self.stream.clock.reached if event.is_final else None
            self._snapshots += [asdict(event)] if self.stage.is_resumed and event.arrays else []
        elif isinstance(event, Fingerprint) and not event.rank and len(self._fingerprints) < MAX_FINGERPRINTS:
            if not self._fingerprints and self._original:
                self._place_resumed_run(event, self._original)
            self._fingerprints.append(asdict(event))

    def _place_resumed_run(self, first: Fingerprint, original: Trace) -> None:
        saved = [Fingerprint(**each) for each in original.facts.get("fingerprints", [])]
        if found := Checkpoints(saved, self.stage.from_step).find(first):
            loss, updates = original.loss, original.curves.get("probe/lr")
            counts_updates = bool(loss and updates and Numbering.of(loss, updates).counts_updates)
            self.stream.clock.continue_from(found.step, counts_updates)

    def _attach_stacks(self, stacks: Stacks) -> None:
        who = "the process" if stacks.rank is None else f"rank {stacks.rank}"
        for finding in self.findings:
            if finding.stall:
                finding.detail += f"{who}:\n{stacks.text.rstrip()}\n"
                if stacks.top and len(finding.message) < 1000:
                    finding.message += f"; {who} is at {stacks.top}"

    def _subscribe(self, series: Series) -> list[Listener]:
        listeners = ((check, check.follow(series)) for check in self.checks if _is_active(check))
        return [partial(_call_if_active, check, listener) for check, listener in listeners if listener is not None]

    def _record(self, finding: Finding, is_warning: bool = False) -> bool:
        """Returns True if the finding fails the stage."""
        make_plain(finding)
        finding.line = self._line
        if finding.check != "exit":
            # A crash's message quotes the job.
            finding.message = self._reword(finding.message)
        if self._waivers.waive(finding, self.stream.clock.step or 0, fails=self._strict or not is_warning):
            return False
        if is_warning:
            self.warnings.append(finding)
        if self._strict or not is_warning:
            self.findings.append(finding)
        return self._strict or not is_warning

    def _reword(self, message: str) -> str:
        return reword(message, self.stage.caller, builtin_checks())

    def _notify(self, message: str) -> None:
        message = self._reword(message)
        if message not in self.notices and len(self.notices) < MAX_NOTICES:
            self.notices.append(message)

    def finish(self, ending: Ending) -> Verdict:
        self._line = None
        self.stream.release()
        failed_live, self._waivers.has_ended = bool(self.findings), True
        if ending.how == "finished" and self._length.ended_at_its_bound():
            ending = Ending("bounded")
        if ending.how in ("crashed", "timeout"):
            check = "exit" if ending.how == "crashed" else "timeout"
            code, step = ending.code or ending.how, self.stream.clock.step
            self._record(Finding(check=check, code=code, step=step, observed=ending.observed, message=ending.message))
        for each in self.checks:
            if _is_active(each):
                each.finish(ending)
        if any(each.awaits_checkpoint for each in self.checks):
            self.findings.sort(key=lambda each: each.check == "baseline")
        if ending.complete:
            self._fail_on_missing_data()
        self._notify_of_ties()
        curves = {name: series.curve for name, series in self.stream.series.items() if series.curve.steps}
        leads = {kind.value: lead.name for kind in Kind if (lead := self.stream.lead(kind))}
        facts = {each.name: fact for each in self.checks if (fact := each.remember()) is not None}
        if self._fingerprints:
            facts["fingerprints"] = self._fingerprints
        elif self._snapshots:
            facts["snapshots"] = self._snapshots
        facts |= self._waivers.facts(ending)
        reports = [_report(each) for each in self.checks]
        for report in reports:
            report.note = self._reword(report.note)
        for failure in self._failed_hooks.values():
            self._note_lost_signals(failure, reports)
        learning = [each for each in self.checks if each.learning and not each.failed]
        kinds = (Kind.REWARD, *_SHOWN_KINDS) if self.stream.family.rl or "reward" in self.stage.series else _SHOWN_KINDS
        shown = [lead for kind in kinds if (lead := self.stream.lead(kind))]
        status = self._status(ending, failed_live)
        if status == "passed" and (
            unjudged := self._unjudged or next((c.unjudged for c in self.checks if c.unjudged), "")
        ):
            hooks = show_names(self._failed_hooks)
            message = f"{unjudged}, because a hook of the probe failed ({hooks}); the job is not at fault"
            self.findings.append(Finding(check="farm", code="hook-failed", message=message))
            status = "error"
        verdict = Verdict(
            status=status,
            untrusted=next((each.untrusted for each in self.checks if each.untrusted and status == "passed"), ""),
            last_step=self.stream.clock.last_update or self.stream.clock.step,
            bounded=ending.how == "bounded",
            exit_after=self.exit_after,
            step_seconds=self.stream.clock.step_seconds,
            findings=self.findings,
            warnings=self.warnings,
            waived=self._waivers.waived,
            checks=[report for each, report in zip(self.checks, reports, strict=True) if each.concerns_this_stage()],
            series={lead.kind.value: lead.name for lead in shown},
            series_reasons=[self._reword(self.stream.explain_choice(lead)) for lead in shown],
            notices=self.notices,
            no_baseline=next((each.note for each in learning if "past-runs" in needs_of(type(each))), ""),
            links=self._links,
            trace=Trace(curves=curves, leads=leads, facts=facts),
            extremes={name: series.recorder.extremes() for name, series in self.stream.series.items()},
            charts={each.name: chart for each in self.checks if (chart := each.chart())},
        )
        self._causes.explain(verdict, {each.name: type(each) for each in self.checks})
        return verdict

    def _note_lost_signals(self, failure: HookFailed, reports: list[CheckReport]) -> None:
        affected = []
        for check, report in zip(self.checks, reports, strict=True):
            if lost := [signal for signal in failure.signals if signal in needs_of(type(check))]:
                affected.append(check.name)
                note = f"it lost the probe's {', '.join(lost)} when the {failure.hook} hook failed"
                report.note = f"{report.note}; {note}" if report.note else note
        effect = f"these checks lost a signal: {', '.join(affected)}" if affected else "no running check uses it"
        if "record" in failure.signals:
            effect = "causes may be missing, for this run and for those that are compared with it"
        self.notices.append(f"the probe's {failure.hook} hook failed and was turned off ({failure.error}); {effect}")

    def _status(self, ending: Ending, failed_live: bool) -> Status:
        if failed_live or ending.how not in ("crashed", "timeout", "cancelled"):
            return "regressed" if self.findings else "passed"
        return "cancelled" if ending.how == "cancelled" else "crashed"

    def _fail_on_missing_data(self) -> None:
        names = list(self.stream.series)
        saw = f"it gave {show_names(names, 12) or 'no metrics'}"
        for check in self.checks:
            if check.asked and not (check.judged or check.failed or check.learning):
                message = f"{check.name} was asked for, but the stage never gave {check.looks_for}; {saw}"
                if check.name not in builtin_checks():
                    message += " (a check of your own must add to `self.judged` for each value that it judges)"
                # A user's check may override `fail` with a method that takes no code.
                Check.fail(check, message, code="nothing-judged")
        for kind, name in self.stage.series.items():
            if kind != "step" and name not in names and self.stage.trains:
                message = f"the stage never gave {name!r}, named as its {kind}; {saw}{did_you_mean(name, names)}"
                self._record(Finding(check="progress", code="series-missing", series=name, message=message))
        saw_nothing = self.stage.trains and not self._saw_training() and "loss" not in self.stage.series
        if saw_nothing and self.stream.lost_signals & {"steps", "loss", "script_metrics"}:
            self._unjudged = "no loss was seen"
        elif saw_nothing:
            wanted = "per-step metric" if self.stream.family.rl else "loss"
            advice = "Name it with `series: {loss: NAME}`, or give a `patterns` regex"
            message = f"the stage gave no {wanted}; {saw}. {advice}"
            self._record(Finding(check="progress", code="no-loss", message=message))

    def _saw_training(self) -> bool:
        if self.stream.family.rl:
            return self.stream.clock.step is not None and bool(self.stream.series)
        return bool(self.stream.lead(Kind.LOSS) or self.stream.lead(Kind.EVAL_LOSS))

    def _notify_of_ties(self) -> None:
        family = self.stream.family
        main = () if family.adversarial else (Kind.REWARD,) if family.rl else (Kind.LOSS,)
        for kind in (*main, Kind.GRAD_NORM, Kind.LR):
            lead = self.stream.lead(kind)
            if lead is not None and (ties := self.stream.tied_with(lead)):
                doubt = f"took {lead.name!r} for the {kind.value}, but it could be {' or '.join(map(repr, ties[:8]))}"
                self._notify(f"{doubt}; choose with `series: {{{kind.value}: NAME}}`")


def _is_active(check: Check[Any]) -> bool:
    return check.keeps_going or not check.failed


def _call_if_active(check: Check[Any], listener: Listener, step: int, value: float) -> None:
    if _is_active(check):
        listener(step, value)


def _report(check: Check[Any]) -> CheckReport:
    report = partial(CheckReport, name=check.name, judged=check.judged, note=check.note)
    if check.failed or check.learning:
        return report(status="failed" if check.failed else "learning")
    return report(status="passed" if check.judged else "not run")
