"""Finds which update of the original a resumed run continues, and what of that state it restored."""

from collections import Counter
from dataclasses import dataclass, field
from functools import reduce
from math import isclose
from operator import and_

from farm.checks.resume_held import Lost, has_restored_model, lost_pieces
from farm.events.probe import Fingerprint
from farm.model.causes import Cause
from farm.model.context import Baseline, Trace
from farm.series.names import Kind
from farm.series.numbering import Numbering
from farm.util.text import show_names

# Loose enough for state that was saved in half precision.
_STATE_TOLERANCE, _MAGNITUDE_TOLERANCE = 0.01, 0.001
_MAX_NAMED = 3


@dataclass
class Restored:
    """How the state before the first resumed update compares with the original's."""

    update: int
    """The original's update that the run continues."""
    lost: dict[str, str] = field(default_factory=dict)
    """Which of the weights, the optimizer and the scheduler differ."""
    random: list[str] = field(default_factory=list)
    """Which of the data order and the random generators differ."""
    held: list[Lost] = field(default_factory=list)
    """What else the process holds that differs, such as a moving average or a buffer, likeliest cause first."""
    is_broken: bool = False
    """True if what is `lost` cannot be put down to a checkpoint in lower precision."""
    starts_over: bool = False
    weights_equal: bool = False
    is_placed: bool = False
    """True if its weights or its optimizer show that it continues `update`, and not just `from_step`."""
    lr_compared: bool = False
    adaptive_lr: bool = False

    def not_restored(self, kind: Kind) -> list[tuple[str, Cause]]:
        """What may explain a difference in a series of this kind, each in words and as a cause, likeliest first."""
        found = [(said, Cause(part="state", where=said.partition(" (")[0])) for said in self.lost.values()]
        pieces = [each for each in self.held if (each.kind in ("scheduler", "plateau")) == (kind is Kind.LR)]
        pieces = [each for each in pieces if each.kind != "weights" and each.kind not in self.lost]
        random = self.random if kind is Kind.LOSS and not found else []
        # What is only suspected is named if nothing else is.
        pieces = [each for each in pieces if not each.only_explains] or ([] if found or random else pieces)
        found += [(str(each), Cause(part="state", where=each.name)) for each in pieces[:_MAX_NAMED]]
        # Other batches follow from another random state, so they are the cause only where that was restored.
        part = "state" if any("RNG" in each for each in random) else "data"
        where = " and ".join(each.partition(" (")[0] for each in random)
        return found + [(said, Cause(part=part, where=where)) for said in random]


class Checkpoints:
    """The original's fingerprints: where it began, saved and ended, and at each `from_step`."""

    def __init__(self, fingerprints: list[Fingerprint], from_step: int | None) -> None:
        self._all, self._from_step = fingerprints, from_step
        self._saves = [each for each in fingerprints if each.labels is not None]
        self._initial = next((each for each in fingerprints if each.step == 0), None)
        # A number that every checkpoint has belongs to the job, as in run2/last.pt.
        counts = [Counter(each.labels) for each in self._saves]
        self._shared: Counter[int] = reduce(and_, counts) if counts[1:] else Counter()

    def _labels(self, save: Fingerprint) -> set[int]:
        return set(Counter(save.labels) - self._shared)

    def named(self) -> Fingerprint | None:
        """The state that `from_step` most plainly means."""
        labelled = (each for each in self._saves if self._from_step in self._labels(each))
        return next(labelled, None) or next((each for each in self._all if each.step == self._from_step), None)

    def find(self, now: Fingerprint) -> Fingerprint | None:
        """The state that the run loaded, known by its weights or else by its optimizer."""
        named, best, best_score = self.named(), None, (False, False, False)
        for each in self._all:
            same_optimizer = _same_optimizer(each, now)
            same_weights = each.weights == now.weights and (each is not self._initial or each is named)
            score = same_weights, same_optimizer, each is named
            if (same_weights or (same_optimizer and each.world == now.world)) and score > best_score:
                best, best_score = each, score
        if best is None and named is not None and named.world == now.world:
            # The weights are not the original's. Without a save there, that may only mean that it counts otherwise.
            other_update = _unequal(named.optimizer, now.optimizer, _STATE_TOLERANCE) and any(now.optimizer.values())
            return named if named.labels is not None or self._is_fresh(now) or not other_update else None
        return best or (self._initial if self._is_fresh(now) else None)

    def count_in_units_of(self, updates: int) -> bool:
        """True if a number in each checkpoint rises by one for this many updates, as an epoch's does."""
        saves = [each for each in self._saves if each.step and each.lr is not None] or self._saves
        # A lone 0 or 1 beside a step may be anything.
        is_clear = any(each.step > updates or each.step not in self._labels(each) for each in saves)
        return is_clear and any(
            all(each.step % updates == 0 and each.step // updates - start in self._labels(each) for each in saves)
            for start in (0, 1)
        )

    def _is_fresh(self, now: Fingerprint) -> bool:
        return self._initial is not None and self._initial.weights == now.weights

    def is_named_rightly(self, found: Fingerprint, printed: Numbering | None, rl: bool) -> bool:
        """True if `from_step` is that state's number in any unit that the script may count in."""
        step, labels = self._from_step, self._labels(found)
        if step is None or step == found.step or step in labels:
            return True
        if any(step in self._labels(each) for each in self._saves):
            return False
        if any(abs(step - each) <= 1 for each in (found.step, *labels)):
            return True
        if printed and not printed.counts_updates:
            if abs(step - found.step * printed.per_update) <= printed.interval + printed.per_update:
                return True
        elif not printed and step == found.backwards and all(each.step != step for each in self._saves):
            return True
        if labels:
            return False
        if rl and not (printed and printed.counts_updates):
            # Environment steps need not grow in proportion to updates, so only the nearest checkpoint can be told.
            scale = printed.per_update if printed else 0
            return all(abs(step - found.step * scale) <= abs(step - each.step * scale) for each in self._saves)
        return found in self._saves and step - self._saves.index(found) in (0, 1)

    def compare(self, then: Fingerprint, now: Fingerprint, lr_tolerance: float | None, ignore: list[str]) -> Restored:
        """With no `lr_tolerance`, the learning rate may differ unless it is back at its first value."""
        fresh = self._is_fresh(now) and (then.weights != now.weights or (then.step == 0 and self._from_step != 0))
        state = Restored(then.step, weights_equal=then.weights == now.weights and not fresh)
        state.adaptive_lr = then.adaptive_lr or now.adaptive_lr
        is_empty = not any(now.optimizer.values())
        state.starts_over, state.is_broken = fresh and is_empty, fresh
        state.is_placed = state.weights_equal or _same_optimizer(then, now)
        if state.is_placed or then.labels is not None:
            state.held = lost_pieces(then, now, [each for each in self._all if each is not then], ignore)
        if _unlike(then.trainable, now.trainable) and then.lr is not None:
            state.lost["trainable"] = f"which parameters are frozen ({now.trainable} train, and {then.trainable} did)"
        # Sums over other parameters show nothing, as after a layer was unfrozen on schedule.
        sums_differ = not state.weights_equal and (fresh or not _unlike(then.summed, now.summed))
        # A parameter of no module may be in neither sum.
        has_lost_a_part = any(each.kind == "weights" for each in state.held)
        if sums_differ or has_lost_a_part:
            state.lost["weights"] = f"the weights{_which(state.held, then, 'weights')}"
            # One model came back as it was, so the checkpoint's precision cannot explain another that did not.
            state.is_broken |= has_lost_a_part and has_restored_model(then, now)
        if then.world == now.world and (unequal := _unequal(then.optimizer, now.optimizer, _STATE_TOLERANCE)):
            how = "its state is empty" if is_empty else f"{unequal} differ"
            which = _which(state.held, then, "optimizer") if not is_empty else ""
            state.lost["optimizer"] = f"the optimizer{which.removeprefix(' of')} ({how})"
            state.is_broken |= state.weights_equal or is_empty
        if then.lr is not None and now.lr is not None:
            first_lr = self._initial.lr if self._initial else None
            state.lr_compared = lr_tolerance is not None or now.lr == first_lr
            if state.lr_compared and not isclose(then.lr, now.lr, rel_tol=max(lr_tolerance or 0, 1e-6)):
                state.lost["scheduler"] = f"the scheduler (the learning rate is {now.lr:.6g}, and was {then.lr:.6g})"
                state.is_broken |= state.weights_equal
        if None not in (then.inputs, now.inputs) and then.inputs != now.inputs:
            state.random.append("the data order (the first batch differs)")
        # A generator that the original never drew from explains nothing.
        unused = self._initial.rng if self._initial and then is not self._initial else {}
        if names := [name for name, was in then.rng.items() if was not in (now.rng.get(name, was), unused.get(name))]:
            state.random.append(f"the RNG ({show_names(names)})")
        return state


def _which(lost: list[Lost], then: Fingerprint, kind: str) -> str:
    """Names the models or the optimizers that differ, where there are several."""
    names = [each.name for each in lost if each.kind == kind]
    has_several = sum(each["kind"] == kind for each in then.held.values()) > 1
    return f" of {show_names(names)}" if names and has_several else ""


def are_other_weights(then: Fingerprint, now: Fingerprint) -> bool:
    """True if the weights differ by more than rounding."""
    if then.magnitude is None or now.magnitude is None or then.weights == now.weights:
        return False
    if _unlike(then.summed, now.summed):
        return _unlike(then.trainable, now.trainable)
    return not isclose(then.magnitude, now.magnitude, rel_tol=_MAGNITUDE_TOLERANCE)


def was_exact(baseline: Baseline, first_run: Trace) -> bool:
    """True if the last trusted run that shows it resumed exactly."""
    for past in reversed(baseline.recent):
        if "resume" in past.facts:
            if (exact := past.facts["resume"]["exact"]) is not None:
                return bool(exact)
        elif any("labels" in each for each in past.facts.get("fingerprints", [])):
            continue  # This check was turned off.
        elif baseline.accepted is None or past.run != baseline.accepted.run:
            # An older version kept no such fact. It passed a resume only if the losses that both runs had matched.
            then, original = past.curves.get(past.leads.get("loss", "")), first_run.loss
            if then and original and len(set(then.steps) & set(original.steps)) > 1:
                return True
    return False


def _unlike(then: int | None, now: int | None) -> bool:
    """False if either is unknown, as in what an older release stored."""
    return None not in (then, now) and then != now


def _same_optimizer(then: Fingerprint, now: Fingerprint) -> bool:
    return any(then.optimizer.values()) and not _unequal(then.optimizer, now.optimizer, 1e-6)


def _unequal(then: dict[str, float], now: dict[str, float], tolerance: float) -> str:
    return show_names([name for name in then if not isclose(then[name], now.get(name, 0), rel_tol=tolerance)])
