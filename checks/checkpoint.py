"""The stage's final checkpoint is complete and finite, and a converted one equals its source."""

from collections.abc import Iterable

from pydantic import Field

from farm.checks.base import ArtifactRequest, Check, Patterns, Settings, matches
from farm.events.artifacts import Checkpoint, Difference
from farm.events.probe import Saved
from farm.model.causes import Cause
from farm.model.context import Context, Ending
from farm.util.text import plural, show_names

_MAX_LABELS = 10_000


class CheckpointSettings(Settings):
    source: str | None = None
    """The checkpoint that a converted one must equal. By default, that of the nearest earlier stage."""
    tolerance: float = Field(0, ge=0)
    """How far converted values may differ beyond their dtype's rounding, as a share of the tensor's magnitude."""
    ignore: Patterns = []
    """Tensors that may be empty, non-finite, dropped or added, with `*` for any text."""


def describe(difference: Difference, ignore: list[str]) -> str:
    """Describes the differences that are not ignored, or returns an empty string."""
    faults = [difference.problem] if difference.problem else []
    for names, what in ((difference.missing, "lacks"), (difference.extra, "adds")):
        if kept := [name for name in names if not matches(name, ignore)]:
            faults.append(f"it {what} {show_names(kept)}")
    unequal = [f"{name} {how}".strip() for name, how in difference.unequal.items() if not matches(name, ignore)]
    return "; ".join([*faults, *filter(None, [show_names(unequal, 3)])])


def differing(difference: Difference, ignore: list[str]) -> list[str]:
    """The names of the tensors or fields that differ."""
    return [name for name in (*difference.missing, *difference.extra, *difference.unequal) if not matches(name, ignore)]


def _cause(names: Iterable[str] = ()) -> Cause:
    return Cause(part="state", where=show_names(names, 3) or "the checkpoint")


class CheckpointCheck(Check[CheckpointSettings]):
    name = "checkpoint"
    settings_model = CheckpointSettings
    needs = ("whole-run", "saves")
    events = (Checkpoint, Difference, Saved)
    kinds = ("train", "resume", "convert")
    looks_for = "a checkpoint (name it with the stage's `checkpoint` key)"

    @classmethod
    def on_by_default(cls, context: Context) -> bool:
        return context.stage.checkpoint is not None or context.stage.kind == "convert"

    @classmethod
    def artifact_request(cls, settings: CheckpointSettings) -> ArtifactRequest:
        return ArtifactRequest("checkpoint", [settings.source] if settings.source else [], settings.tolerance)

    def start(self) -> None:
        self._saved_after: dict[int, int] = {}
        """For each number that a checkpoint was labelled with, the last update after which one was."""

    def on_event(self, event: Checkpoint | Difference | Saved) -> None:
        step = self.stream.clock.step
        if isinstance(event, Saved):
            if len(self._saved_after) > _MAX_LABELS:
                self._saved_after.clear()
            self._saved_after |= dict.fromkeys(event.labels, (self.stage.from_step or 0) + event.update)
            return
        if isinstance(event, Difference):
            if event.of == "checkpoint" and (faults := describe(event, self.settings.ignore)):
                message = f"the checkpoint differs from its source, {event.against}: {faults}; expected the same"
                names = differing(event, self.settings.ignore)
                self.fail(message, code="differs-from-source", observed=names, cause=_cause(names))
            elif event.of == "checkpoint" and event.skipped:
                # A suite that names the source has asked for the comparison.
                report = self.fail if self.settings.source else self.warn
                message = f"the checkpoint was not compared with its source, {event.against}: {event.skipped}"
                message += "; compare the two models' outputs in an `infer` stage"
                report(message, code="not-compared", cause=_cause())
            elif event.of == "checkpoint":
                self.note = f"{plural(event.compared, 'tensor')} equal their source"
            return
        if event.absent and self.stage.is_cut_short(self.stream.clock.step, self.stream.clock.steps_run):
            return
        self.judged += max(event.tensors, 1)
        if event.unchecked:
            self.note = f"not checked for NaN, empty or missing tensors: {show_names(event.unchecked, 3)}"
        when = "" if step is None else f" after step {step}"
        if event.problem:
            message = f"the checkpoint {event.path} {event.problem}{when}; expected a whole one"
            self.fail(
                message, code="checkpoint-missing" if event.absent else "checkpoint-damaged", step=step, cause=_cause()
            )
        for names, what in ((event.empty, "empty"), (event.non_finite, "non-finite")):
            if kept := [name for name in names if not matches(name, self.settings.ignore)]:
                hint = " (saved under ZeRO-3 or FSDP without gathering?)" if what == "empty" else ""
                said = f"the checkpoint {event.path} has {plural(len(kept), f'{what} tensor')}{when}"
                message = f"{said}: {show_names(kept)}{hint}; expected none"
                self.fail(
                    message,
                    code="empty-tensors" if what == "empty" else "not-finite",
                    step=step,
                    observed=kept,
                    cause=_cause(kept),
                )
        if event.step and self.stage.trains and step is not None:
            self._judge_step(event.path, event.step, step)

    def _judge_step(self, path: str, saved: int, step: int) -> None:
        """One step less than the last is allowed, for scripts that count from 0 or save before their update."""
        if self.stream.clock.basis == "script" and step - 1 <= saved <= step + 1:
            return
        said = f"the checkpoint {path} is of step {saved}"
        updates = self.stream.series.get("probe/backwards") or self.stream.series.get("probe/lr")
        if updates and saved in self._saved_after:
            # The probe saw it being saved, so it does not matter what the script's number counts.
            if (later := updates.last_step - self._saved_after[saved]) > 1:
                message = f"{said}, and {later} more updates followed it; expected the last"
                self.fail(message, code="stale-step", step=step, observed=saved, expected=step, cause=_cause())
        elif 0 < saved < min(step, updates.last_step if updates else step) - 1:
            message = f"{said}; expected the last, {step}"
            self.fail(message, code="stale-step", step=step, observed=saved, expected=step, cause=_cause())

    def finish(self, ending: Ending) -> None:
        if ending.how == "bounded" and not self.judged:
            self.learning = self.asked
            self.note = "`exit_after` ended the stage before its final checkpoint; see farm.should_stop()"
        elif ending.how == "finished" and not self.judged and self.stage.kind == "convert":
            message = "the convert stage names no `checkpoint`, so nothing shows what it wrote"
            self.fail(message, code="not-named", cause=_cause())
