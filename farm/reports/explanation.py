"""All that is known of why a stage differs from other runs, and the text in which `farm explain` gives it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from farm.model.causes import Cause, Comparison, ModuleRow, other_differences
from farm.model.result import StageResult
from farm.model.verdict import Finding, Status
from farm.reports.causes import describe_cause, hunk_lines, without_cause
from farm.reports.modules import STATES, lay_out
from farm.reports.summary import Line
from farm.util.excerpts import printable
from farm.util.text import show_names


@dataclass(kw_only=True)
class Explanation:
    """One stage, as `farm explain --json` prints it."""

    job: str
    stage: str
    status: Status
    findings: list[Finding]
    warnings: list[Finding]
    causes: list[Cause]
    """For a stage with no finding or warning, these are the differences that follow from no other."""
    outcome: str = "unknown"
    summary: str = ""
    against: list[str] = field(default_factory=list)
    updates: int = 0
    differences: list[Cause] = field(default_factory=list)
    modules: list[ModuleRow] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, job: str, stage: StageResult, comparison: Comparison | None, notes: list[str]) -> "Explanation":
        whole = comparison or Comparison()
        overall = stage.comparison or whole
        causes = stage.causes or whole.causes
        return cls(
            job=job,
            stage=stage.name,
            status=stage.status,
            findings=stage.findings,
            warnings=stage.warnings_to_show,
            causes=causes,
            outcome=overall.outcome,
            summary=overall.summary,
            against=overall.against,
            updates=overall.updates,
            differences=other_differences(whole, causes),
            modules=whole.modules,
            changes=stage.changes,
            notes=whole.notes + notes,
        )


def explanation_lines(found: Explanation) -> Iterator[Line]:
    yield printable(f"{found.status:<9} {found.job} / {found.stage}"), found.status
    for line, tone in _body(found):
        yield "    " + printable(line).replace("\n", "\n    "), tone


def _body(found: Explanation) -> Iterator[Line]:
    named = {cause.message for cause in found.causes}
    labelled = [(each.check, each, "finding") for each in found.findings]
    labelled += [(f"warning ({each.check})", each, "note") for each in found.warnings]
    for label, each, tone in labelled:
        yield f"{label}: {'see its cause below' if each.message in named else each.message}", tone
    if found.summary and found.against:
        yield f"against {show_names(reversed(found.against), 1)}: {without_cause(found.summary, found.causes)}", ""
    shown = set()
    for number, cause in enumerate(found.causes, 1):
        yield describe_cause(cause, f"{'cause' if labelled else 'difference'} {number}"), "finding"
        if cause.hunk not in shown:
            shown.add(cause.hunk)
            yield from hunk_lines(cause.hunk)
    if found.changes:
        yield f"changed since the last good run: {'; '.join(found.changes)}", ""
    if found.differences:
        yield "all else that differs, in the order of the data flow:", ""
        yield from ((f"  {describe_cause(each, '')}", "") for each in found.differences)
    yield from _module_lines(found.modules)
    yield from ((f"note: {note}", "note") for note in found.notes)
    if not (labelled or found.summary or found.causes or found.notes):
        yield "nothing to explain", "detail"


def _module_lines(rows: list[ModuleRow]) -> Iterator[Line]:
    drawn = lay_out(rows, with_folded_rows=False)
    if drawn is None or drawn.mark is None:
        return
    yield "modules, in the order of their calls:", ""
    width = max(len(row.name) + len(row.type) for group in drawn.groups for row in group.rows) + 3
    for group in drawn.groups:
        if group.fold:
            yield f"    ... {group.fold}", "detail"
        for row in group.rows:
            is_mark, name = row is drawn.mark, f"{row.name} ({row.type})".lstrip()
            distance = f", by {row.distance:.1e}" if row.distance else ""
            yield f"  {'>' if is_mark else ' '} {name:<{width}}  {STATES[row.state]}{distance}", "finding" * is_mark
