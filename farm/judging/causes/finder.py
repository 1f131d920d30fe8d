"""Collects what a stage's events say about causes, and gives the ranked causes at its end."""

from collections.abc import Mapping, Sequence
from typing import Any

from farm.checks.base import Check
from farm.events import Event, Stacks
from farm.events.record import Recorded, RecorderStarted
from farm.judging.causes import symptoms
from farm.judging.causes.assembly import FACT, RecordBuilder
from farm.judging.causes.comparison import compare
from farm.judging.causes.ranking import name_of, rank_causes
from farm.judging.causes.run import Run
from farm.model.causes import Cause, Comparison
from farm.model.context import Baseline
from farm.model.verdict import Finding, Verdict

_WARNINGS_FACT = "warned"


class CauseFinder:
    def __init__(self, baseline: Baseline) -> None:
        self._traces = baseline.recent
        self._trusted = {
            each.run or str(n): each.facts[FACT] for n, each in enumerate(self._traces) if FACT in each.facts
        }
        self._builder = RecordBuilder()
        self._stacks: list[Stacks] = []

    def note_event(self, event: Event) -> None:
        if isinstance(event, Recorded | RecorderStarted):
            self._builder.add(event)
        elif isinstance(event, Stacks):
            self._stacks.append(event)

    def last_look(self, finding: Finding) -> str | None:
        """What to ask of the recorder before the stop. One more pass is worth its time only beside trusted records."""
        if not self._builder.can_be_asked:
            return None
        return "record" if self._trusted and not finding.cause and finding.code != "not-finite" else "snapshot"

    def explain(self, verdict: Verdict, checks: Mapping[str, type[Check[Any]]]) -> None:
        """Adds the record, the comparison and the causes to the verdict."""
        facts, found = verdict.trace.facts, list[Cause]()
        if verdict.warnings:
            facts[_WARNINGS_FACT] = sorted(set(map(name_of, verdict.warnings)))
        try:
            if record := self._builder.build(verdict.trace.curves):
                facts[FACT], verdict.comparison = record, compare(record, self._trusted)
            run = Run(record) if record and verdict.findings else None
            found = [cause for each in verdict.findings for cause in symptoms.causes_of(each, run, self._stacks)]
        except Exception as error:
            # Causes only explain a verdict, so a record that cannot be read must not cost the verdict.
            verdict.comparison = Comparison(
                summary=f"the records could not be compared ({type(error).__name__}: {error})"
            )
            verdict.notices.append(verdict.comparison.summary)
        usual: Sequence[str] = self._traces[-1].facts.get(_WARNINGS_FACT, ()) if self._traces else ()
        verdict.causes = rank_causes(
            verdict.findings,
            verdict.warnings,
            checks=checks,
            comparison=verdict.comparison,
            symptoms=found,
            usual_warnings=usual,
        )
