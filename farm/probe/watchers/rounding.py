"""Follows a sample of half-precision weights through a few updates, to see whether rounding undoes those."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch

from .. import loop_calls, sources, tensors, transfers
from ..hooks import Hook, send
from ..training import Update, tracker
from ._optimizers import names_by_id, origin_of, some_values, spread

_HOOK = Hook("rounded updates", "midway")
_UPDATES, _PARAMETERS = 5, 64
# Below this, a gradient is rounding noise around a true zero.
_NOISE = 1e-7
_STUCK_SHARE, _FEWEST_VALUES = 0.9, 4
# Adam moves a value by at most about this many times the learning rate.
_LARGEST_STEP = 3
# Others may round stochastically or carry the error forward, so that a value that stays has lost nothing.
_PLAIN_OPTIMIZERS = ("torch.optim.", "transformers.")
_LAST_NEW_OPTIMIZER = 64


class _Followed:
    def __init__(self, parameter: Any, group: dict[str, Any]) -> None:
        self.parameter, self.group = parameter, group
        self._first = some_values(parameter).clone()
        self._pushed = torch.ones_like(self._first, dtype=torch.bool)
        self._moved = torch.zeros_like(self._pushed)

    def see_step(self) -> None:
        gradient = self.parameter.grad
        has_gradient = gradient is not None and gradient.layout is torch.strided and _rate_of(self.group) > 0
        self._pushed &= some_values(gradient).abs() > _NOISE if has_gradient else False

    def see_values(self) -> None:
        self._moved |= some_values(self.parameter) != self._first

    def results(self) -> list[Any]:
        """How many values had a gradient each time, how many of them stayed, and the least that could move any."""
        smallest = torch.linalg.vector_norm(tensors.local(self.parameter), -math.inf)
        least = smallest.float() * torch.finfo(self._first.dtype).eps / 4
        return [self._pushed.sum(), (self._pushed & ~self._moved).sum(), least]


class _Trial:
    """One optimizer's weights are followed at once, and again after a warm-up."""

    def __init__(self, optimizer: Any) -> None:
        self.is_over = not type(optimizer).__module__.startswith(_PLAIN_OPTIMIZERS) or not _halves_of(optimizer)
        self._followed: list[_Followed] = []
        self._updates = 0
        self._lr = 0.0
        self._waits_for_peak = self._was_warming = False

    def before_step(self, update: Update) -> None:
        is_rising, self._lr = 0 < self._lr < update.lr, update.lr
        is_warming = is_rising or update.lr < max(map(_peak_of, update.optimizer.param_groups)) / 2
        if not self._followed:
            if self._waits_for_peak and is_warming:
                return
            self._followed = [_Followed(*each) for each in spread(_halves_of(update.optimizer), _PARAMETERS)]
            self._updates, self._was_warming, self.is_over = 0, False, not self._followed
        self._was_warming |= is_warming
        for each in self._followed:
            each.see_step()

    def after_step(self, update: Update) -> None:
        for each in self._followed:
            each.see_values()
        self._updates += bool(self._followed)
        if self._followed and self._updates == _UPDATES:
            self._report(update)
            self.is_over = self._waits_for_peak or not self._was_warming
            self._followed, self._waits_for_peak = [], True

    def _report(self, update: Update) -> None:
        followed, was_warming, known = self._followed, self._was_warming, names_by_id()
        fields = {"update": tracker.updates, "updates": _UPDATES, "source": origin_of(update.optimizer).line}
        peaks = [max(_peak_of(each.group), _rate_of(each.group)) for each in followed]
        knows_peak = any(_peak_of(x.group) for x in followed) or not (was_warming or sources.mentions("(?i)warm"))
        is_bounded = knows_peak and "Adam" in type(update.optimizer).__name__

        def deliver(numbers: list[float]) -> None:
            stuck, hopeless = [], []
            for each, peak, pushed, stayed, least in zip(followed, peaks, *(numbers[i::3] for i in range(3))):
                is_hopeless = is_bounded and stayed == pushed and least > _LARGEST_STEP * peak
                if pushed >= _FEWEST_VALUES and stayed >= _STUCK_SHARE * pushed and (is_hopeless or not was_warming):
                    stuck.append(each)
                    hopeless += [each] * is_hopeless
            if stuck:
                send(
                    "RoundedAway",
                    names=[known.get(id(each.parameter), "a parameter of no known model") for each in stuck],
                    hopeless=[known[id(each.parameter)] for each in hopeless if id(each.parameter) in known],
                    dtype=str(stuck[0].parameter.dtype).removeprefix("torch."),
                    lr=peaks[followed.index(stuck[0])],
                    share=sum(numbers[1::3]) / sum(numbers[::3]),
                    **fields,
                )

        transfers.read_later(_HOOK, [value for each in followed for value in each.results()], deliver)


def _halves_of(optimizer: Any) -> list[tuple[Any, dict[str, Any]]]:
    pairs = ((each, group) for group in optimizer.param_groups for each in group["params"] if each.requires_grad)
    return [
        pair for pair in pairs if pair[0].dtype in (torch.float16, torch.bfloat16) and tensors.local(pair[0]).numel()
    ]


def _rate_of(group: dict[str, Any], name: str = "lr") -> float:
    rate = group.get(name)
    return 0.0 if rate is None or getattr(rate, "is_cuda", False) else float(rate)


def _peak_of(group: dict[str, Any]) -> float:
    """The rate that a scheduler starts from or aims at, or 0 if there is none."""
    return max(_rate_of(group, "initial_lr"), _rate_of(group, "max_lr"))


class _RoundingWatch:
    def __init__(self) -> None:
        self._trials: weakref.WeakKeyDictionary[Any, _Trial] = weakref.WeakKeyDictionary()
        self._current: _Trial | None = None

    def before_step(self, update: Update) -> None:
        self._current = None
        if tracker.updates > _LAST_NEW_OPTIMIZER and all(each.is_over for each in self._trials.values()):
            loop_calls.STEP.unsubscribe(self.before_step)
            loop_calls.STEP_DONE.unsubscribe(self.after_step)
        elif update.optimizer is not None and tracker.model is not None and not tracker.model.managed:
            trial = self._trials.get(update.optimizer)
            if trial is None:
                trial = self._trials[update.optimizer] = _Trial(update.optimizer)
            if not trial.is_over and update.skipped is not True and update.lr > 0:
                self._current = trial
                trial.before_step(update)

    def after_step(self, update: Update) -> None:
        if self._current is not None:
            self._current.after_step(update)


def attach() -> None:
    watch = _RoundingWatch()
    loop_calls.STEP.subscribe(_HOOK, watch.before_step)
    loop_calls.STEP_DONE.subscribe(_HOOK, watch.after_step)
