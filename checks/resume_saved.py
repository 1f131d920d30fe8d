"""Compares a resumed run's checkpoints with the original's, where the probe cannot see the training state."""

from dataclasses import dataclass, field
from typing import NamedTuple

from farm.checks.base import matches
from farm.checks.saved_state import AVERAGE, SavedState, distance
from farm.events.artifacts import Snapshot
from farm.util.text import plural, show_names


class Fault(NamedTuple):
    code: str
    is_certain: bool
    message: str
    names: list[str]
    where: str


@dataclass
class Compared:
    step: int
    lost_optimizer: str = ""
    """The evidence that the optimizer began again, if there is any."""
    is_same_step: bool = False
    weights: list[str] = field(default_factory=list)
    """The model's arrays that are not identical."""
    distance: float = 0.0
    others: list[str] = field(default_factory=list)
    """Where all that trains is identical, the further arrays that differ beyond the tolerance."""
    total: int = 0
    hint: str = ""
    """What else in the checkpoints may explain different weights."""

    def fault(self, allowed_distance: float, may_be_noise: bool) -> Fault | None:
        said = f"in the checkpoint of step {self.step}, the state differs from the original's; not restored:"
        if self.lost_optimizer:
            message = f"{said} the optimizer's state ({self.lost_optimizer})"
            return Fault("state-not-restored", True, message, ["optimizer"], "the optimizer")
        averages = [name for name in self.others if AVERAGE.search(name)]
        if names := averages or self.others:
            message = f"{said} {show_names(names, 3)} (if that is meant, list it under `resume: {{ignore: [...]}}`)"
            return Fault(
                "state-not-restored" if averages else "state-differs", bool(averages), message, names, names[0]
            )
        if self.distance > allowed_distance:
            code = "not-exact" if may_be_noise else "differs-from-original"
            return Fault(code, not may_be_noise, self.summary, self.weights, "the training state")
        return None

    @property
    def summary(self) -> str:
        if not self.is_same_step:
            return "no step was saved by both runs, so of its checkpoints only the optimizer's count was judged"
        if not self.weights:
            return f"the weights in the checkpoint of step {self.step} equal the original's"
        counts = f"{len(self.weights)} of {plural(self.total, 'array')} in the checkpoint of step {self.step}"
        return f"{counts} differ from the original's, by {self.distance:.2%}: {show_names(self.weights, 3)}{self.hint}"


def _step_of(snapshot: Snapshot) -> int | None:
    return snapshot.number if snapshot.number is not None else snapshot.ended_at


def _is_at_same_step(then: Snapshot, now: Snapshot) -> bool:
    before, after = SavedState(then).counters, SavedState(now).counters
    # A run that numbers its checkpoints from its own start has made more updates than its numbers say.
    if any(count > before.get(name, count) for name, count in after.items()):
        return False
    if (then.number is None) != (now.number is None):
        return then.ended_at is not None and then.ended_at == now.ended_at
    return _step_of(now) is not None and _step_of(then) == _step_of(now)


def compare_checkpoints(
    originals: list[Snapshot], resumed: list[Snapshot], from_step: int | None, tolerance: float, ignore: list[str]
) -> Compared | None:
    """Compares the first step that both runs saved. With none, only the optimizer's counters can be judged."""
    pairs = [(then, now) for now in resumed for then in originals if then.arrays.keys() & now.arrays.keys()]
    same = [pair for pair in pairs if _is_at_same_step(*pair)]
    same = same or [(a, b) for a, b in pairs if (n := SavedState(b).counters) == SavedState(a).counters and n]
    # A run with its own optimizer's count may meet that of an earlier checkpoint by chance.
    same = [(then, now) for then, now in same if (_step_of(then) or 0) >= (_step_of(now) or 0)]
    if same:
        # The checkpoint of `from_step` itself may only be a copy.
        then, now = next((pair for pair in same if _step_of(pair[0]) != from_step), same[0])
        return _at_same_step(then, now, tolerance, ignore)
    return _after_the_original(originals, resumed, from_step, ignore) if pairs else None


def _at_same_step(then: Snapshot, now: Snapshot, tolerance: float, ignore: list[str]) -> Compared:
    before, after = SavedState(then), SavedState(now)
    found = Compared(_step_of(then) or 0, is_same_step=True)
    # Loss scaling may skip another number of updates in each run.
    behind = (name for name, count in after.counters.items() if count < 0.98 * before.counters.get(name, 0))
    if name := next((each for each in behind if not matches(each, ignore)), None):
        found.lost_optimizer = f"{name} is {after.counters[name]}, and was {before.counters[name]} in the original"
    shared = {
        name: (array, before.weights[name])
        for name, array in after.weights.items()
        if name in before.weights and not matches(name, ignore)
    }
    differing = [name for name, (a, b) in shared.items() if a["digest"] != b["digest"]]
    beside = {*after.copies, *(name for name in shared if name.endswith((".mean", ".var")) or "moving_" in name)}
    found.weights, found.total = [name for name in differing if name not in beside], len(shared.keys() - beside)
    found.distance = distance(pair for name, pair in shared.items() if name not in beside)
    if not found.weights:
        found.others = [name for name in differing if distance([shared[name]]) > tolerance]
    keys = [
        name
        for name, x in now.arrays.items()
        if x["dtype"] == "uint32" and x["shape"] and x != then.arrays.get(name, x)
    ]
    if keys:
        found.hint = f"; the random keys differ too: {show_names(keys, 3)}"
    elif not any(each["shape"] for each in before.optimizer.values()):
        found.hint = "; the checkpoint holds no optimizer state, so if the optimizer has any, it was not restored"
    elif not before.counters:
        found.hint = "; the optimizer's state may be what was not restored, but it has no count that would show this"
    return found


def _after_the_original(
    originals: list[Snapshot], resumed: list[Snapshot], from_step: int | None, ignore: list[str]
) -> Compared | None:
    """The optimizer's count must go on from the original's, at the pace that it had there."""
    now = max(resumed, key=lambda each: each.number or 0)
    # A number in a name may count epochs, so it is never compared with the step at which a stage ended.
    alike = [each for each in originals if (each.number is None) == (now.number is None)]
    numbered = [(step, SavedState(each).counters) for each in alike if (step := _step_of(each)) is not None]
    if not numbered or (reached := _step_of(now)) is None:
        return None
    (start, first), (end, last), counters = numbered[0], numbered[-1], SavedState(now).counters
    found, origin = None, end if from_step is None else from_step
    for name in (name for name in counters if last.get(name) and reached > origin and not matches(name, ignore)):
        if end > start:
            pace = (last[name] - first.get(name, 0)) / (end - start)
        elif abs(last[name] - end) <= 1:
            pace = 1
        else:
            continue
        found = found or Compared(reached)
        expected, at_origin = (last[name] + pace * (step - end) for step in (reached, origin))
        if (
            pace > 0
            and expected - counters[name] > max(at_origin / 2, 2)
            and counters[name] <= expected - 0.9 * at_origin
        ):
            evidence = f"{name} is {counters[name]}, and would be {expected:.0f} had it gone on from the original's"
            found.lost_optimizer = found.lost_optimizer or evidence
    return found
