"""A resumed run goes on from its checkpoint and follows the run that it resumes."""

from dataclasses import replace
from math import inf
from typing import Any

from pydantic import Field
from typing_extensions import Unpack

from farm.checks.base import Check, FindingFields, Patterns, Settings
from farm.checks.resume_causes import cause_of, explain
from farm.checks.resume_counts import Counts
from farm.checks.resume_curves import Comparison
from farm.checks.resume_pairing import Pairing
from farm.checks.resume_saved import compare_checkpoints
from farm.checks.resume_start import Start, start_after_update, start_by_curve, start_without_original
from farm.checks.resume_state import Checkpoints, Restored, are_other_weights
from farm.checks.resume_values import ValueJudge
from farm.events import Tick
from farm.events.artifacts import Snapshot
from farm.events.probe import Fingerprint
from farm.model.causes import Cause
from farm.model.context import Ending, Trace
from farm.model.curve import Curve
from farm.series.names import Kind
from farm.series.numbering import Numbering
from farm.series.stream import Listener, Series
from farm.util.text import plural, show_names

_KINDS = (Kind.LR, Kind.LOSS, Kind.EVAL_LOSS, Kind.REWARD)
# The probe's events and the log's lines arrive apart. Each waits this many ticks for the other.
_PATIENCE = 3

_CURVE_CODES = (
    "differs-from-original",
    "worse-than-original",
    "loss-restarted",
    "schedule-restarted",
    "wrong-update-count",
)


class ResumeSettings(Settings):
    tolerance: float = Field(0.002, ge=0)
    """How far a value may be from the original's, as a share of it."""
    values: bool | None = None
    """Whether the losses must match the original's. True by default, except in an RL run."""
    exact: bool | None = None
    """True if other batches or random numbers must fail the resume. False if they are expected, probe or no probe."""
    ignore: Patterns = []
    """State that need not be restored, by the script's name for it, with `*` for any text."""


class Resume(Check[ResumeSettings]):
    name = "resume"
    settings_model = ResumeSettings
    consequences = dict.fromkeys(("state-not-restored", "wrong-start", "differs-from-original"), _CURVE_CODES)
    kinds = default_kinds = ("resume",)
    needs = ("steps", "loss", "fingerprints", "held_state", "saves", "script_metrics")
    events = (Fingerprint, Tick, Snapshot)
    order = 15
    looks_for = "a step or a value to compare with the run that it resumes"

    def start(self) -> None:
        self._original = self.context.original or Trace()
        self._fingerprints = [Fingerprint(**each) for each in self._original.facts.get("fingerprints", [])]
        self._checkpoints = Checkpoints(self._fingerprints, self.stage.from_step)
        self._origin = self.stage.from_step or 0
        self._fingerprint: Fingerprint | None = None
        self._found: Fingerprint | None = None
        self._state: Restored | None = None
        self._start: Start | None = None
        """None until enough has arrived to align the two runs."""
        self._printed: Numbering | None = None
        self._ticks = 0
        self._pairs = Pairing(self.context, self.stream, self.settings.tolerance)
        self._values = ValueJudge(self, self._pairs, self._original)
        self._saved_before = [Snapshot(**each) for each in self._original.facts.get("snapshots", [])]
        self._saved: list[Snapshot] = []
        self._symptom: tuple[str, str, FindingFields] | None = None
        """The message, code and fields of a finding that waits for the checkpoints to show its cause."""
        self.awaits_checkpoint = self._holds_symptoms = bool(self._saved_before) and self.stage.exit_after is None

    @property
    def _compares_losses(self) -> bool:
        return not self.stream.family.rl if self.settings.values is None else self.settings.values

    def follow(self, series: Series) -> Listener | None:
        is_main = series.leads or series.name in self._original.leads.values()
        return (lambda *_: self._advance(ended=False)) if is_main and series.kind in _KINDS else None

    def on_event(self, event: Fingerprint | Tick | Snapshot) -> None:
        if isinstance(event, Snapshot):
            self._saved += [event] if event.arrays else []
        elif isinstance(event, Tick):
            if self._start is None and (self._fingerprint or self._pairs.has_two_steps()):
                self._ticks += 1
                self._advance(ended=False)
        elif not event.rank and event.step == self._origin and event.lr is not None and self._fingerprint is None:
            self._fingerprint, self._found = event, self._checkpoints.find(event)

    def finish(self, ending: Ending) -> None:
        if not ending.complete:
            if self._start is None and self._found:
                # Another check stopped the stage first, and what was not restored may be the reason.
                self._align()
            self._judge_checkpoints()
            return
        self._advance(ended=True)
        self._judge_checkpoints()
        if ending.how == "finished":
            self._judge_counts()
        if self.stream.clock.step is None:
            self.fail("the resumed run made no step; expected it to go on from its checkpoint", code="no-steps")
        elif self.context.original is not None and not self.judged:
            message = f"the stage never gave {self.looks_for}; if its lines have no steps, set `from_step`"
            self.fail(message, code="nothing-judged")

    def remember(self) -> dict[str, Any]:
        return {"exact": self._values.exact}

    def fail(self, message: str, *, code: str = "failed", **fields: Unpack[FindingFields]) -> None:
        if self._holds_symptoms and code in ("differs-from-original", "worse-than-original", "schedule-restarted"):
            self._symptom = self._symptom or (message, code, fields)
        else:
            super().fail(message, code=code, **self._with_cause(code, fields))

    def warn(self, message: str, *, code: str = "warning", **fields: Unpack[FindingFields]) -> None:
        super().warn(message, code=code, **self._with_cause(code, fields))

    def _with_cause(self, code: str, fields: FindingFields) -> FindingFields:
        series = self.stream.series.get(fields.get("series") or "")
        cause = fields.get("cause") or cause_of(code, series.kind if series else Kind.LOSS, self._state)
        return fields | {"cause": replace(cause, step=self._origin + 1)}

    def _judge_checkpoints(self) -> None:
        self._holds_symptoms, settings = False, self.settings
        found = compare_checkpoints(
            self._saved_before, self._saved, self.stage.from_step, settings.tolerance, settings.ignore
        )
        if found:
            self.judged += 1
            must_match = self._compares_losses and settings.exact is not False and not self._symptom
            # Kernels that do not repeat exactly move the weights further than they move the loss.
            may_be_noise = bool(self._values.exact and not settings.exact)
            if fault := found.fault(settings.tolerance if must_match else inf, may_be_noise):
                report = self.fail if fault.is_certain else self.warn
                cause = Cause(part="state", where=fault.where)
                report(fault.message, code=fault.code, step=self._origin + 1, observed=fault.names, cause=cause)
        if self._saved_before and self._saved and not self.note:
            self.note = found.summary if found else "its checkpoints were not compared: no step was saved by both runs"
        elif self._saved_before and not self.note:
            self.note = "it left no checkpoint to compare with the original's"
        if self._symptom and not self.failed:
            message, code, fields = self._symptom
            self.fail(f"{message}; {found.summary}" if found else message, code=code, **fields)

    def _advance(self, ended: bool) -> None:
        if self._start is None:
            if not (ended or self._pairs.is_ready(bool(self._fingerprints), self._ticks >= _PATIENCE)):
                return
            self._align()
        self._values.advance(self._compares_losses, ended)

    def _align(self) -> None:
        numbered, updates = self._pairs.numbered_series(), self._original.curves.get("probe/lr")
        if numbered and updates:
            self._printed = Numbering.of(numbered[1], updates)
        found, now, from_step = self._found, self._fingerprint, self.stage.from_step
        if found and now:
            # An agent may save between collecting a rollout and learning from it, so its schedule follows other steps.
            in_step = self._compares_losses or abs(found.step - self._origin) <= 1
            tolerance = self.settings.tolerance if in_step else None
            self._state = self._checkpoints.compare(found, now, tolerance, self.settings.ignore)
            self._state.is_broken |= not self._compares_losses and are_other_weights(found, now)
            self.judged += self._state.weights_equal
        self._pairs.state = self._state
        self._start = self._judge_start(*numbered) if numbered else Start()
        self._pairs.shift = self._start.shift
        if not (state := self._state) or not found:
            return
        step = self._origin + 1
        if state.starts_over:
            message = f"the resumed run starts over: at step {step} it has the original's initial weights"
            self.fail(message + explain(state), code="wrong-start", step=step, observed=1, expected=step)
        elif not self._checkpoints.is_named_rightly(found, self._printed, bool(self.stream.family.rl)):
            first = numbered[0].curve.steps[0] if numbered else found.step + 1
            said = f"the resumed run starts at step {first}, from the original's state after update {found.step}"
            message = f"{said}; expected the checkpoint of step {from_step}"
            self.fail(message, code="wrong-start", step=first, observed=first, expected=step)
        elif state.is_broken:
            message = f"at step {step} the state differs from the original's{explain(self._state)}"
            self.fail(message, code="state-not-restored", step=step, observed=list(state.lost))
        else:
            self._judge_held(state, step)
            if from_step is not None and found.step != from_step:
                self.note = f"it continues the original after update {found.step}"

    def _judge_held(self, state: Restored, step: int) -> None:
        lost = [each for each in state.held if not each.only_explains and each.kind not in state.lost]
        if not lost:
            return
        names, cause = [each.name for each in lost], Cause(part="state", where=lost[0].name)
        said = f"at step {step} the state differs from the original's; not restored: {show_names(map(str, lost), 3)}"
        message = f"{said}; save it in the checkpoint, and load it after it is built"
        if lost[0].is_certain:
            self.fail(message, code="state-not-restored", step=step, observed=names, cause=cause)
        else:
            message += " (if that is meant, list it under `resume: {ignore: [...]}`)"
            self.warn(message, code="state-differs", step=step, observed=names, cause=cause)

    def _judge_start(self, series: Series, original: Curve) -> Start:
        from_step, state, first = self.stage.from_step, self._state, series.curve.steps[0]
        loss, epoch = Comparison(series, original, self.settings.tolerance), self._original.leads.get("epoch", "")
        self.judged += from_step is not None
        if not original.steps:
            start = Start() if from_step is None else start_without_original(series.curve, from_step)
        elif state and self._found and self._printed and state.is_placed:
            if not self._checkpoints.is_named_rightly(self._found, self._printed, bool(self.stream.family.rl)):
                return Start(shift=None)
            measured = self.stream.series.get("probe/loss")
            first_loss = measured.curve.values[0] if measured and measured.curve.values else float("nan")
            start = start_after_update(loss, state.update, self._printed, bool(epoch), first_loss)
        else:
            by_noise = self.settings.exact is False or not self._compares_losses
            start = start_by_curve(loss, from_step, self._original.curves.get(epoch), by_noise)
            if start.shift is None and not state:
                message = (
                    f"the steps begin again at {first}, so the run cannot be compared with the original step by step"
                )
                self.warn(message, code="steps-restarted", step=first)
        if start.expected is not None:
            self._fail_start(series, first, start.expected)
        elif start.shift is not None and original.steps:
            loss.shift = start.shift
            self._pairs.keep(loss)
        return start

    def _fail_start(self, series: Series, first: int, expected: int) -> None:
        if self.stage.from_step is None and not (self._state and self._state.weights_equal):
            message = f"the resumed run starts over, at step {first}; expected it to go on from a checkpoint"
            self.fail(message, code="wrong-start", step=first, series=series.name, observed=first)
            return
        why = ", so it found no checkpoint or lost its step" if first <= 1 < expected - 1 else ""
        if self._state and self._state.weights_equal:
            why = f", so it {'skips' if first > expected else 'repeats'} steps"
        message = f"the resumed run starts at step {first}{why}; expected step {expected}"
        self.fail(message, code="wrong-start", step=first, series=series.name, observed=first, expected=expected)

    def _judge_counts(self) -> None:
        state, updates, numbered = self._state, self.stream.series.get("probe/lr"), self._pairs.numbered_series()
        if not (state and state.weights_equal and updates) or self.stream.family.rl:
            return
        counts = Counts(updates.last_step - self._origin, state.update, self._original, self._printed)
        wrong = None
        if numbered and self._start:
            wrong = counts.by_steps(numbered[0].curve.steps[-1], renumbered=self._start.shift is None)
        if wrong := wrong or counts.by_epochs(self.stream, self._checkpoints, self.stage.steps):
            step, made = wrong.step, counts.made
            self.fail(wrong.message, code="wrong-update-count", step=step, observed=made, expected=wrong.expected)
        elif counts.left not in (0, counts.made) and counts.asked(self.stage.steps) is None and not self.note:
            self.note = f"it made {plural(counts.made, 'update')}, and the original had {counts.left} left"
