"""Every trainable parameter gets gradients and moves, and the model is the one that past runs trained."""

import re
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any

from pydantic import Field

from farm.checks.base import Patterns, matches
from farm.checks.rules import RuleCheck, RuleSettings
from farm.checks.weights_midway import STOPS, describe_rounding, describe_stop
from farm.checks.weights_saved import find_movement
from farm.checks.weights_unstepped import StepEvidence
from farm.events.artifacts import Snapshot
from farm.events.loop import RoundedAway, StoppedTraining
from farm.events.probe import Optimized, Parameters, Unstepped
from farm.model.causes import Cause
from farm.model.context import MIN_RUNS, Ending
from farm.series.stream import Listener, Series
from farm.util.text import plural, show_names

_ROUTED = re.compile(r"expert|moe|router", re.IGNORECASE)
_UPDATES_FOR_LAYERS, _UPDATES_FOR_BRANCHES, _UPDATES_AT_THE_END = 50, 20, 3
_MANUAL_UPDATES = "the parameters change with no optimizer step that the probe knows, so it cannot watch each one"


class WeightsSettings(RuleSettings):
    codes = (
        "no-optimizer-step", "no-gradient", "not-in-optimizer", "never-moved", "idle-experts", "unused-head",
        "trainable-changed", "dtype-changed", "stopped-training", "zero-lr", "updates-rounded-away",
    )  # fmt: skip

    ignore: Patterns = []
    """Parameters that are idle on purpose, with `*` for any text."""
    patience: int = Field(6, ge=1)
    """How many updates a parameter may go without its first gradient."""


class Weights(RuleCheck[WeightsSettings]):
    name = "weights"
    settings_model = WeightsSettings
    history_codes = ("*-changed",)
    default_kinds = ("train", "resume")
    needs = ("steps", "backwards", "parameters", "midway")
    events = (Parameters, Unstepped, StoppedTraining, RoundedAway, Optimized, Snapshot)
    order = 35
    looks_for = "an optimizer step that the probe could see"

    def start(self) -> None:
        self._latest: dict[int, Parameters] = {}
        self._held: dict[int | None, set[str]] = {}
        self._model: dict[str, Any] | None = None
        self._unstepped: Unstepped | None = None
        self._by_hand: Unstepped | None = None
        self._manual_note = self._unseen = ""
        self._planned_stops: list[str] = []
        self._past = [trace.facts[self.name] for trace in self.context.baseline.recent if self.name in trace.facts]
        self._idle: dict[str, Any] = {}
        """What had no gradient at the latest report, for later runs to compare with."""
        self._steps = StepEvidence(self.stream, self._step(0))
        self._from_jax: list[Optimized | Snapshot] = []

    def follow(self, series: Series) -> Listener | None:
        return self._steps.follow(series)

    def on_event(self, event: Parameters | Unstepped | StoppedTraining | RoundedAway | Optimized | Snapshot) -> None:
        if isinstance(event, Optimized | Snapshot):
            self._from_jax.append(event)
            return
        if isinstance(event, Parameters) and event.unseen:
            self._unseen = self.note = event.unseen
            return
        if self._unseen:
            return
        self.judged += 1
        if isinstance(event, StoppedTraining):
            self._judge_stop(event)
            return
        if isinstance(event, RoundedAway):
            self._judge_rounding(event)
            return
        if isinstance(event, Unstepped) and event.moved:
            self._unstepped, self._by_hand = None, event
            self.note = self._manual_note = _MANUAL_UPDATES
            return
        if isinstance(event, Unstepped):
            self._unstepped = event
            if self._steps.is_overdue(event):
                self._fail_unstepped(event)
            return
        self._latest[event.rank or 0] = event
        if event.held is not None:
            self._held[event.rank] = set(event.held)
        if not event.rank and self._model is None and event.learning_updates:
            self._model = {"trainable": event.trainable, "frozen": event.frozen, "dtypes": event.dtypes}
            self._compare_model(event)
        self._judge(event, at_the_end=False)

    def _not_ignored(self, names: list[str]) -> list[str]:
        return [name for name in names if not matches(name, self.settings.ignore)]

    def _judge_stop(self, event: StoppedTraining) -> None:
        names, stop, since = self._not_ignored(event.names), STOPS[event.reason], self._step(event.since)
        if event.reason == "no-gradient":
            names = [name for name in names if not _ROUTED.search(name)]
        if event.planned:
            self._planned_stops += [] if event.rank else names
        elif names:
            source = event.source if stop.part == "optimizer" else ""
            cause = Cause(part=stop.part, where=_place_of(names), step=since, source=source)
            message, step = describe_stop(stop, names, since), self._step(event.update)
            if event.reason == "replaced":
                self.fail(message, code=stop.code, step=step, observed=names, cause=cause)
            else:
                message = f"{message} ({self.how_to_allow(stop.code)})"
                self.warn(message, code=stop.code, step=step, observed=names, cause=cause)

    def _judge_rounding(self, event: RoundedAway) -> None:
        if names := self._not_ignored(event.names):
            code, step, message = "updates-rounded-away", self._step(event.update), describe_rounding(event, names)
            cause = Cause(part="precision", where=_place_of(names), step=step - event.updates + 1, source=event.source)
            if self._not_ignored(event.hopeless):
                self.fail(message, code=code, step=step, observed=names, cause=cause)
            else:
                self.warn(f"{message} ({self.how_to_allow(code)})", code=code, step=step, observed=names, cause=cause)

    def _fail_unstepped(self, event: Unstepped) -> None:
        since = f"has not stepped since step {self._step(event.update)}" if event.update else "never steps"
        message = f"the optimizer {since}: {event.backwards} backward passes, and no update from them; expected one"
        cause = Cause(part="optimizer", where="step", step=self._step(event.update + 1))
        self.fail(message, code="no-optimizer-step", step=self.stream.clock.step, cause=cause)

    def _step(self, update: int) -> int:
        return (self.stage.from_step or 0) + update

    def _compare_model(self, event: Parameters) -> None:
        # The first release found no parameters behind master weights.
        if not self._past or not self._past[-1]["trainable"]:
            return
        past, step = self._past[-1], self._step(event.update)
        if (before := past["trainable"]) != event.trainable:
            counts = f"{event.trainable:,} trainable values at step {step}; its baseline has {before:,}"
            then, now = set(past["frozen"]), set(event.frozen)
            changes = [(now - then, "newly frozen"), (then - now, "no longer frozen")]
            which = "".join(f"; {what}: {show_names(sorted(names))}" for names, what in changes if names)
            message = f"the model has {counts}{which}"
            cause = Cause(part="model", where=_place_of(sorted(now ^ then)) or "trainable parameters", step=step)
            self.fail(
                message, code="trainable-changed", step=step, observed=event.trainable, expected=before, cause=cause
            )
        for what, dtypes in event.dtypes.items():
            if (usual := past["dtypes"].get(what)) and dtypes and usual != dtypes:
                said = f"the dtype of the {what} is {' and '.join(dtypes)} at step {step}"
                message = f"{said}; in the baseline it is {' and '.join(usual)}"
                cause = Cause(part="precision", where=what, step=step)
                self.fail(message, code="dtype-changed", step=step, observed=dtypes, expected=usual, cause=cause)

    def _judge(self, event: Parameters, at_the_end: bool) -> None:
        ranks = list(self._latest.values()) if event.sharded else [event]
        if event.sharded and len(ranks) < event.world:
            return
        ranks = [rank for rank in ranks if rank.group == event.group]
        updates = min(rank.learning_updates for rank in ranks)

        def everywhere(names_of: Callable[[Parameters], Iterable[str]]) -> list[str]:
            common = set(names_of(event))
            for rank in ranks if common else ():
                # A rank has no say on what only other ranks train, such as another stage of a pipeline.
                common -= (common & self._held.get(rank.rank, common)).difference(names_of(rank))
            return [name for name in names_of(event) if name in common and not matches(name, self.settings.ignore)]

        idle = everywhere(lambda rank: rank.no_gradient)
        unpicked = {name: expert for rank in ranks for name, expert in rank.unpicked.items()}
        experts = list(dict.fromkeys(unpicked[name] for name in idle if name in unpicked))
        # A head that no optimizer holds, such as a moving average's, was never meant to train.
        heads = everywhere(lambda rank: [name for name in rank.unused_heads if name in rank.no_gradient])
        if not event.rank:
            self._idle = {"unused_heads": event.unused_heads, "idle_experts": len(experts), "updates": updates}
        # A head that every trusted run trained has been cut off since.
        if self._past:
            heads = [name for name in heads if any(name in past.get("unused_heads", ()) for past in self._past)]
        idle = unexplained = [name for name in idle if name not in unpicked and name not in heads]
        if not at_the_end:
            other_tasks = {name for rank in ranks for name in rank.other_tasks}
            idle = [name for name in idle if name not in other_tasks]
        if not (at_the_end and updates >= _UPDATES_FOR_LAYERS):
            intermittent = [name for rank in ranks for name in rank.intermittent]
            idle = _not_conditional(idle, intermittent, branches_taken=at_the_end and updates >= _UPDATES_FOR_BRANCHES)
        if at_the_end and not event.rank:
            self._report_unjudged(experts, heads, [name for name in unexplained if name not in idle], updates, event)
        settled = min(rank.settled_for for rank in ranks)
        if self.stream.family.rl and settled >= updates:
            # No parameter has had a gradient yet, which in RL means that all rewards were equal.
            idle = []
        if updates >= (_UPDATES_AT_THE_END if at_the_end else self.settings.patience) and settled >= 2:
            self._fail_for(idle, f"had no gradient in {updates} updates", event, code="no-gradient", part="backward")
        if updates >= 2:
            orphans = everywhere(lambda rank: rank.no_optimizer)
            self._fail_for(orphans, "never moved: no optimizer holds them", event, code="not-in-optimizer")
        anywhere = {name for rank in ranks for name in rank.unmoved}
        still = everywhere(lambda rank: [*rank.unmoved, *rank.stuck, *rank.no_gradient])
        what = f"never moved in {updates} updates, with gradients and a learning rate above 0"
        self._fail_for([name for name in still if name in anywhere], what, event, code="never-moved")
        if at_the_end and updates >= 10 and (stuck := everywhere(lambda rank: rank.stuck)):
            self._fail_stuck(stuck, updates, event)

    def _fail_stuck(self, names: list[str], updates: int, event: Parameters) -> None:
        """Each reason has an earlier warning of its own, and one key allows both."""
        for reason in dict.fromkeys(event.stuck[name] for name in names):
            is_rounding = "too small" in reason
            if not self.allows("updates-rounded-away" if is_rounding else "zero-lr" if "rate is 0" in reason else ""):
                what, part = f"never moved in {updates} updates: {reason}", "precision" if is_rounding else "optimizer"
                alike = [name for name in names if event.stuck[name] == reason]
                self._fail_for(alike, what, event, code="never-moved", part=part)

    def _report_unjudged(
        self, experts: list[str], heads: list[str], waiting: list[str], updates: int, event: Parameters
    ) -> None:
        """Says which parameters had no gradient without failing for it, and why."""
        step, notes = self._step(event.update), []
        if experts:
            notes.append(f"{plural(len(experts), 'expert')} that the router never picked")
            said = f"the router never picked {plural(len(experts), 'expert')} in {updates} updates"
            said = f"{said}: {show_names(experts)}"
            cause = Cause(part="model", where=_place_of(experts))
            usual = [past["idle_experts"] for past in self._past if 0 < past.get("updates", 0) <= 1.25 * updates]
            # Which experts stay idle varies from run to run, so only a clear rise in their number fails.
            if len(usual) >= MIN_RUNS and len(experts) > 2 * max(usual) + 1:
                message = f"{said}; trusted runs left at most {max(usual)} idle"
                self.fail(
                    message, code="idle-experts", step=step, observed=experts, expected=[None, max(usual)], cause=cause
                )
            else:
                self.warn(f"{said}; the others train", code="idle-experts", step=step, observed=experts, cause=cause)
        if heads:
            notes.append("a pretrained model's head that the loss does not use")
            said = f"the loss does not use a pretrained model's head, so it never trains: {show_names(heads)}"
            advice = "if that is meant, freeze it or list it under `weights: {ignore: [...]}`"
            cause = Cause(part="model", where=_place_of(heads))
            self.warn(f"{said} ({advice})", code="unused-head", step=step, observed=heads, cause=cause)
        if waiting:
            notes.append(f"{show_names(waiting)}, which may be used only now and then, in so short a run")
        self.note = f"not judged: {'; '.join(notes)}" if notes else self._manual_note

    def needs_more_steps(self) -> bool:
        return 0 < self.stream.updates < _UPDATES_FOR_BRANCHES

    def _fail_for(self, names: list[str], what: str, event: Parameters, code: str, part: str = "optimizer") -> None:
        if names:
            step = self._step(event.update)
            self.fail(
                f"by step {step}, {plural(len(names), 'trainable parameter')} {what}: {show_names(names)}; expected "
                "each to train (if that is meant, freeze them or list them under `weights: {ignore: [...]}`)",
                code=code,
                step=step,
                observed=names,
                detail="\n".join(names[:500]) if len(names) > 5 else "",
                cause=Cause(part=part, where=_place_of(names), step=self._step(1)),
            )

    def finish(self, ending: Ending) -> None:
        if self._unseen and not self.failed:
            self.judged = 0
        if not ending.complete or self._unseen:
            return
        if self._from_jax and not self.judged:
            self._judge_checkpoints()
        if self._unstepped and (not self._latest or self._steps.never_stepped_again(self._unstepped)):
            self._fail_unstepped(self._unstepped)
        for event in self._latest.values():
            self._judge(event, at_the_end=True)
        if self._by_hand and self._by_hand.unmoved and not self._latest and not self.settings.ignore:
            # With no optimizer, nothing says which parameters were meant to train, or what they are called.
            shapes = list(map(str, self._by_hand.unmoved))
            self.warn(
                f"the script updates its parameters by hand, but {plural(len(shapes), 'parameter')} with gradients "
                f"never moved, of shape {show_names(shapes)} (if that is meant, freeze them)",
                code="never-moved",
                step=self.stream.clock.step,
                observed=shapes,
                cause=Cause(part="optimizer", where="the update by hand"),
            )
        if self._planned_stops:
            planned = f"{show_names(self._planned_stops, 3)} stopped training, as the script seems to intend"
            self.note = f"{self.note}; {planned}" if self.note else planned

    def _judge_checkpoints(self) -> None:
        step = self.stream.clock.step or 0
        found = find_movement(self._from_jax, step, self.settings.ignore)
        self.note = found.note
        # With one checkpoint, the optimizer's state can show a fault, but not that there is none.
        self.judged += 0 if found.unjudged else len(found.trainable)
        if found.model and found.trainable:
            self._model = found.model
            self._compare_model(Parameters(update=step - self._step(0), **found.model))
        for code, names, said, is_certain in found.faults():
            message = f"{said} (if that is meant, freeze them or list them under `weights: {{ignore: [...]}}`)"
            cause = Cause(part="backward" if names[0] in found.no_gradient else "optimizer", where=_place_of(names))
            (self.fail if is_certain else self.warn)(message, code=code, step=step, observed=names, cause=cause)

    def remember(self) -> Any:
        return self._model and self._model | self._idle


def _place_of(names: list[str]) -> str:
    """The innermost module that has all of these parameters, or else the first few of them."""
    levels = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)) or show_names(names, 3)


def _not_conditional(idle: list[str], intermittent: list[str], branches_taken: bool) -> list[str]:
    """Leaves out parameters that may not have been used yet: experts, dropped layers and other tasks' heads."""
    kinds = {re.sub(r"\d+", "", name) for name in intermittent}
    if not branches_taken and any(not re.search(r"\d", name) and not _ROUTED.search(name) for name in intermittent):
        return []
    routed = {name for name in idle if _ROUTED.search(name)}
    if branches_taken:
        # The probe has excused the experts of every layer that trains, so these belong to a dead one.
        kinds -= {re.sub(r"\d+", "", name) for name in routed}
        routed = set()
    return [name for name in idle if name not in routed and re.sub(r"\d+", "", name) not in kinds]
