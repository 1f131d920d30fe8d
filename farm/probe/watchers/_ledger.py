"""Follows each gradient from the backward passes that made it to the step that applies it, or to its clearing.

It goes by the gradients' norms between the loop's calls, so it sees clearing and editing however they are done.
Parameters are given by their ids.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Readings = dict[int, tuple[float, int]]
"""For each parameter, the norm of its gradient and the id of that tensor."""
Found = tuple[str, dict[str, Any]]
"""The kind of a `Misstep`, and its other fields."""
# A script that clips to this much only wants to know the norm.
_NO_LIMIT = 1000


@dataclass(eq=False)
class Pass:
    """One backward pass."""

    line: str
    stack: int
    """Equal for passes that are called in the same way."""
    scaled: bool | None
    """None if that cannot be told."""
    scale: float = 1.0
    useful: bool = False
    """True if it may have a use other than a step's: it reached an input, or the weights changed after it."""
    examined: bool = False
    """True if the script may have looked at its gradients."""
    flow: Any = None
    """Its `Dataflow`, if there are several optimizers."""
    reached: set[int] = field(default_factory=set)
    holders: int = 0
    """How many gradients still hold it."""
    applied_by: list[Stepper] = field(default_factory=list)
    cleared_at: str = ""


@dataclass(eq=False)
class Clip:
    line: str
    limit: float
    keys: set[int]
    optimizers: set[int]
    """The numbers of those that hold any of its parameters."""
    knows_scale: bool
    after: Pass | None = None
    of_applied: bool = False
    """True if a step had already applied the gradients."""


@dataclass(eq=False)
class Stepper:
    """What is kept of one optimizer from step to step."""

    number: int
    keys: list[int] = field(default_factory=list)
    had_gradients: bool = False
    began_empty: bool | None = None
    first_stacks: set[int] | None = None
    clips: list[Clip] = field(default_factory=list)
    """All the clipping since its last step."""
    doubtful_clip: Clip | None = None


@dataclass
class _Gradient:
    norm: float = 0.0
    tensor: int = 0
    passes: list[Pass] = field(default_factory=list)
    """Those that no step has applied."""
    applied_by: Stepper | None = None
    """Whose step applied some of what it still holds."""
    edited: bool = False
    unscaled: bool = False
    clips: list[tuple[Clip, int]] = field(default_factory=list)
    """Each with the number of passes that it held then."""
    scaled_clip: Clip | None = None
    lost: Pass | None = None


class Ledger:
    def __init__(self) -> None:
        self._gradients: dict[int, _Gradient] = {}
        self._passes: list[Pass] = []
        """Those since any optimizer last stepped."""
        self._latest: Pass | None = None
        self._weights: list[float] = []
        self._changing: set[int] = set()
        """The gradients that the latest call may change, which is then no edit by hand."""
        self._zero_grad_line: str | None = None
        self._effective_clips: set[str] = set()
        self._has_indirect_passes = False

    def settle(self, readings: Readings, moved_aside: set[int]) -> None:
        """Accounts for what the script has done since the last readings."""
        for key, (norm, tensor) in readings.items():
            gradient = self._gradients.setdefault(key, _Gradient(norm, tensor))
            if gradient.norm and not norm:
                self._clear(key, for_certain=key not in moved_aside or self._zero_grad_line is not None)
            elif norm != gradient.norm and key not in self._changing:
                gradient.edited = True
                if tensor != gradient.tensor or not gradient.passes:
                    gradient.applied_by = None
            self._gradients[key].norm, self._gradients[key].tensor = norm, tensor
        self._changing, self._zero_grad_line = set(), None

    def _clear(self, key: int, for_certain: bool) -> None:
        passes = self._gradients[key].passes
        for each in passes:
            each.holders -= 1
            each.cleared_at = self._zero_grad_line or ""
            each.useful |= not for_certain
        self._gradients[key] = _Gradient(lost=passes[-1] if passes and for_certain else None)

    def note_zero_grad(self, line: str) -> None:
        self._zero_grad_line = line

    def begin_pass(self, new: Pass, weights: list[float]) -> None:
        if weights != self._weights:
            # SAM, and an update by hand, move the weights along a gradient that no optimizer applies.
            for each in self._passes:
                each.useful = True
        self._weights, self._latest = weights, new
        self._passes.append(new)

    def end_pass(self, readings: Readings) -> None:
        latest = self._latest
        if latest is None:
            return
        for key, (norm, tensor) in readings.items():
            gradient = self._gradients.setdefault(key, _Gradient())
            if norm and (norm != gradient.norm or math.isinf(norm)):
                gradient.passes.append(latest)
                latest.reached.add(key)
                latest.holders += 1
                # Dropping gradients that overflowed is right.
                latest.useful |= math.isinf(norm)
            gradient.norm, gradient.tensor = norm, tensor
        self._has_indirect_passes |= not latest.reached

    def note_unscale(self, keys: set[int]) -> None:
        self._changing = keys
        for key in keys & self._gradients.keys():
            self._gradients[key].unscaled = True

    def note_clip(self, clip: Clip, steppers: list[Stepper]) -> None:
        self._changing, clip.after = clip.keys, self._latest
        for gradient in (self._gradients[key] for key in clip.keys & self._gradients.keys()):
            clip.of_applied |= gradient.applied_by is not None and not gradient.passes
            for each in gradient.passes:
                each.examined = True
            if gradient.passes or gradient.edited:
                gradient.clips.append((clip, len(gradient.passes)))
            scale = _scale_of(gradient)
            # A script may multiply its limit by the scale, as torch's manual suggests.
            if scale > 1 and not clip.knows_scale and clip.limit < max(scale / 100, math.sqrt(scale)):
                gradient.scaled_clip = clip
        for stepper in steppers if clip.limit < _NO_LIMIT else ():
            stepper.clips.append(clip)

    def judge_step(self, stepper: Stepper, line: str, unscales: bool) -> list[Found]:
        """`unscales` is true for a fused optimizer, which takes the loss scale out of the gradients itself."""
        live = {key: each for key in stepper.keys if (each := self._gradients.get(key)) and each.norm}
        fresh = {key: each for key, each in live.items() if each.passes}
        found = list(self._reuse(stepper, live, line) if live else self._emptiness(stepper, line))
        clipped = [clip for each in live.values() for clip, passes in each.clips if passes == len(each.passes)]
        self._effective_clips.update(clip.line for clip in clipped)
        if fresh and not any(each.edited for each in live.values()):
            # Gradients that are never cleared also hold whatever other passes left in them.
            found = found or list(self._leak(stepper, fresh))
            found += [*self._waste(stepper, fresh), *self._scaling(fresh, line, unscales)]
            found += _early_clips(fresh, clipped) if clipped else self._idle_clips(stepper, fresh)
        if stepper.began_empty is None:
            stepper.began_empty = self._latest is None
        stepper.had_gradients |= bool(live)
        stepper.clips = []
        return found

    def treatment(self, stepper: Stepper) -> dict[str, bool]:
        own = [self._gradients[key] for key in stepper.keys if key in self._gradients]
        scaled = any(each.scaled for gradient in own for each in gradient.passes)
        return {"clipped": any(each.clips for each in own), "scaled": scaled}

    def end_step(self, stepper: Stepper, readings: Readings) -> None:
        for key in stepper.keys:
            old = self._gradients.get(key, _Gradient())
            for each in old.passes:
                each.useful = True
                if stepper not in each.applied_by:
                    each.applied_by.append(stepper)
            norm, tensor = readings.get(key, (0.0, 0))
            is_applied = norm and (old.passes or old.applied_by)
            self._gradients[key] = _Gradient(norm, tensor, applied_by=stepper if is_applied else None)
        self._passes = []

    def _emptiness(self, stepper: Stepper, line: str) -> Iterator[Found]:
        latest = self._latest
        own = (self._gradients[key] for key in stepper.keys if key in self._gradients)
        if latest is None or stepper.had_gradients or not any(each.lost is latest for each in own):
            return
        if latest.useful and not latest.applied_by:
            return
        # One of several optimizers may be held back at first, by taking away its gradients.
        certain = not latest.applied_by and not latest.holders
        if stepper.began_empty:
            yield "step-before-backward", {"source": line, "certain": certain}
        elif certain or latest.cleared_at:
            yield "cleared-before-step", {"source": latest.cleared_at or line, "certain": certain}

    def _reuse(self, stepper: Stepper, live: dict[int, _Gradient], line: str) -> Iterator[Found]:
        old = {key: each for key, each in live.items() if each.applied_by is not None}
        shared = [key for key, each in old.items() if each.applied_by is not stepper and not each.passes]
        if shared:
            yield "two-optimizers", {"source": line, "keys": shared}
        elif old and not any(each.passes or each.edited for each in live.values()):
            yield "stepped-twice", {"source": line}
        elif old:
            yield "not-cleared", {"source": line, "keys": list(old) if len(old) < len(live) else []}

    def _waste(self, stepper: Stepper, fresh: dict[int, _Gradient]) -> Iterator[Found]:
        lost = [each for each in self._passes if not (each.holders or each.useful or each.reached.isdisjoint(fresh))]
        kept = {each.stack for gradient in fresh.values() for each in gradient.passes}
        # A pass of another sort whose gradients the script reads is a measurement, as in A-GEM or GradNorm.
        lost = [each for each in lost if each.stack in kept or not each.examined]
        if lost:
            certain = all(each.stack in kept and not each.examined for each in lost)
            source = lost[-1].cleared_at or lost[-1].line
            yield "passes-wiped", {"source": source, "count": len(lost), "certain": certain}

    def _leak(self, stepper: Stepper, fresh: dict[int, _Gradient]) -> Iterator[Found]:
        """Finds a pass that was made for another optimizer, and is applied along with this one's own."""
        if stepper.first_stacks is None:
            stepper.first_stacks = {each.stack for gradient in fresh.values() for each in gradient.passes}
        for *earlier, own in (each.passes for each in fresh.values()):
            for foreign in (each for each in earlier if each.applied_by and each.stack != own.stack):
                if not own.applied_by:
                    is_left_over = foreign.stack not in stepper.first_stacks
                    is_mutual = not own.reached.isdisjoint(foreign.applied_by[0].keys)
                    # A shared trunk comes before the other optimizer's layers, and a critic comes after them.
                    is_critic = bool(foreign.flow and foreign.flow.feeds(foreign.applied_by[0].keys, fresh))
                    yield "leak", {"source": foreign.line, "certain": is_left_over or is_mutual or is_critic}
                    return

    def _scaling(self, fresh: dict[int, _Gradient], line: str, unscales: bool) -> Iterator[Found]:
        for gradient in fresh.values():
            scale = max(each.scale for each in gradient.passes)
            if _scale_of(gradient) > 1 and not unscales:
                yield "step-scaled", {"source": line, "scale": scale}
            elif gradient.scaled_clip:
                yield "clip-scaled", {"source": gradient.scaled_clip.line, "scale": scale}
            elif (gradient.unscaled or unscales) and (plain := [x for x in gradient.passes if x.scaled is False]):
                # Gradient caching scales one loss, and passes its gradients on through a second.
                if self._has_indirect_passes:
                    return
                yield "loss-not-scaled", {"source": plain[0].line}
            else:
                continue
            return

    def _idle_clips(self, stepper: Stepper, fresh: dict[int, _Gradient]) -> Iterator[Found]:
        """Explains a step whose gradients were not clipped, although the script clips."""
        doubtful, stepper.doubtful_clip = stepper.doubtful_clip, None
        if doubtful is not None and doubtful.line not in self._effective_clips:
            yield "clip-others", {"source": doubtful.line}
        for clip in (each for each in stepper.clips if each.line not in self._effective_clips or not each.keys):
            if not clip.keys:
                yield "clip-nothing", {"source": clip.line}
            elif not clip.keys.isdisjoint(fresh):
                yield "clip-after-step" if clip.of_applied else "clip-before-backward", {"source": clip.line}
            elif stepper.number not in clip.optimizers and clip.after is self._latest:
                # The optimizer that holds those parameters may have yet to step.
                stepper.doubtful_clip = clip
                continue
            else:
                continue
            return


def _scale_of(gradient: _Gradient) -> float:
    """The loss scale that a gradient still carries."""
    if gradient.unscaled or gradient.edited:
        return 1.0
    return min((each.scale for each in gradient.passes), default=1.0)


def _early_clips(fresh: dict[int, _Gradient], clipped: list[Clip]) -> Iterator[Found]:
    lines = {clip.line for clip in clipped if clip.limit < _NO_LIMIT}
    for gradient in fresh.values():
        if early := [clip for clip, passes in gradient.clips if passes < len(gradient.passes) and clip.line in lines]:
            yield "clip-every-pass", {"source": early[0].line, "count": len(gradient.passes)}
            return
