"""Inference leaves outputs that are finite, vary, and match a reference or past runs."""

from math import sqrt
from typing import Any

from pydantic import Field

from farm.checks.base import ArtifactRequest, Check, Patterns, Settings, matches
from farm.checks.checkpoint import describe, differing
from farm.events.artifacts import Difference, Output
from farm.model.context import MIN_RUNS, Context, Ending
from farm.util.private_text import hide_text
from farm.util.text import show_names

# Weights trained on another night or machine differ more than two reads of the same weights.
_MIN_ALLOWED_DISTANCE = 0.02


class InferenceSettings(Settings):
    matches: Patterns = []
    """A reference file for each of the stage's `outputs`. With none, past runs are the reference."""
    tolerance: float = Field(1e-3, ge=0)
    """How far a value may be from its reference, as a share of the value or of the array's typical magnitude."""
    repeat: bool = False
    """Run the command again, and expect the same outputs."""
    constant: bool = False
    """Allow outputs that are all alike."""
    baseline: bool = True
    """Compare the outputs with past runs' if `matches` is empty."""
    ignore: Patterns = []
    """Fields that may differ, such as timings, with `*` for any text."""


class Inference(Check[InferenceSettings]):
    name = "inference"
    settings_model = InferenceSettings
    history_codes = ("*-changed",)
    needs = ("whole-run",)
    events = (Output, Difference)
    kinds = ("infer",)
    looks_for = "an output (name them with the stage's `outputs` key)"

    @classmethod
    def on_by_default(cls, context: Context) -> bool:
        return context.stage.kind == "infer" or bool(context.stage.outputs)

    @classmethod
    def artifact_request(cls, settings: InferenceSettings) -> ArtifactRequest:
        return ArtifactRequest("outputs", settings.matches, settings.tolerance, settings.repeat)

    def start(self) -> None:
        self._outputs: dict[str, Output] = {}

    def on_event(self, event: Output | Difference) -> None:
        if isinstance(event, Difference):
            if event.of != "checkpoint" and (faults := describe(event, self.settings.ignore)):
                what = "a second run's (is dropout or sampling on?)" if event.of == "repeat" else event.against
                message = f"the output differs from {what}: {faults}; expected within {self.settings.tolerance:g}"
                fields = differing(event, self.settings.ignore)
                self.fail(
                    message,
                    code="not-repeatable" if event.of == "repeat" else "differs-from-reference",
                    observed=fields,
                )
            return
        self.judged += max(event.values, 1)
        self._outputs[event.name] = event
        if event.problem:
            message = f"the output {event.problem}; expected {event.name} to hold the stage's results"
            self.fail(message, code="no-output")
        if names := [name for name in event.non_finite if not matches(name, self.settings.ignore)]:
            message = f"{event.name} has NaN or infinite values in {show_names(names)}; expected finite ones"
            self.fail(message, code="not-finite", observed=names)
        if event.constant and not self.settings.constant:
            message = f"{event.name} is constant: {event.constant}; expected outputs that depend on their inputs"
            self.fail(message, code="constant-output")

    def finish(self, ending: Ending) -> None:
        if not ending.complete or self.settings.matches or not self.settings.baseline:
            return
        past = self.context.baseline
        for output in self._outputs.values():
            recent, earlier = (
                [fact for trace in traces if (fact := _fact_of(trace.facts.get(self.name, {}), output))]
                for traces in (past.recent, past.earlier)
            )
            noise = recent if len(recent) >= MIN_RUNS else earlier
            if recent and len(noise) >= MIN_RUNS:
                self._compare(output, recent[-1], noise)
            else:
                self.learning = True
                self.note = f"no reference, and {len(recent)} of {MIN_RUNS} past runs to compare with"

    def _compare(self, output: Output, last: dict[str, Any], past: list[dict[str, Any]]) -> None:
        if len({fact["text"] for fact in past}) == 1 and output.text_digest != last["text"]:
            message = f"the text in {output.name} differs from that of past runs, which all gave the same"
            self.fail(message, code="text-changed")
        for key, expected in last["samples"].items():
            shapes = [fact["shapes"].get(key) for fact in past]
            if matches(key, self.settings.ignore) or shapes.count(shapes[0]) < len(shapes):
                continue
            if output.shapes.get(key) != last["shapes"][key]:
                now = f"has shape {output.shapes[key]}" if key in output.shapes else "is gone"
                message = f"{key} in {output.name} {now}; past runs had shape {last['shapes'][key]}"
                self.fail(message, code="shape-changed", observed=output.shapes.get(key), expected=last["shapes"][key])
                return
            samples = [fact["samples"].get(key, []) for fact in past]
            usual = max(map(_distance, samples, samples[1:]))
            # The spread of a few values is a poor estimate, so they get a wider margin.
            allowed = max((3 if len(expected) > 8 else 20) * usual, _MIN_ALLOWED_DISTANCE, self.settings.tolerance)
            if (distance := _distance(output.samples[key], expected)) > allowed:
                said = f"{key} in {output.name} is {distance:.1%} away from the last good run's"
                message = f"{said}; expected at most {allowed:.1%}"
                self.fail(message, code="values-changed", observed=distance, expected=[None, allowed])

    def remember(self) -> Any:
        return {
            name: {"samples": output.samples, "shapes": output.shapes, "text": output.text_digest}
            for name, output in self._outputs.items()
        } or None


def _fact_of(facts: dict[str, Any], output: Output) -> dict[str, Any] | None:
    """What a past run remembered of this output. If that run was imported, the paths in its names are hidden."""
    if not (fact := facts.get(output.name) or facts.get(hide_text(output.name))):
        return None
    names = {hide_text(name): name for name in output.shapes}
    parts = {part: {names.get(name, name): each for name, each in fact[part].items()} for part in ("samples", "shapes")}
    return dict(fact) | parts


def _distance(values: list[float], expected: list[float]) -> float:
    gap = sum((a - b) * (a - b) for a, b in zip(values, expected, strict=False))
    return sqrt(gap / (sum(value * value for value in expected) or 1e-12))
