"""Sees backward passes, loss scaling and optimizer steps, and gathers them into updates."""

from __future__ import annotations

import atexit
import time
import weakref
from typing import Any

import torch

from .. import loop_calls, models, tensors
from ..hooks import STEP_SIGNALS, Hook, lost
from ..parameters import groups_of
from ..training import LOSS, MODEL, NORM, Update, tracker
from . import _torch_compile
from ._torch_optimizers import DummySteps, is_container

STEP = Hook("optimizer step", *STEP_SIGNALS)
# Without this the loss would be the scaled one, and a skipped step would be merged into the next.
SCALING = Hook("loss scaling", "loss", "backwards", "grad_norm", "fingerprints")
# Without this the probe would measure gradients that are already clipped.
CLIP = Hook("gradient clipping", "grad_norm")
# Without this an optimizer that has yet to step would seem not to exist.
_NEW_OPTIMIZER = Hook("optimizer creation", "parameters", "fingerprints")
_ZERO_GRAD = Hook("zero_grad", "backwards")

# The probe's own gradient norm may take this share of a step, or this long, before it is taken less often.
_NORM_SHARE, _NORM_SECONDS, _LONGEST_NORM_INTERVAL = 0.002, 0.0001, 16
# Another optimizer takes the lead after this many steps without one by the leader.
_LEAD_TIMEOUT = 50


class _StepObserver:
    """Gathers the calls around each optimizer step into an `Update` for the tracker."""

    def __init__(self) -> None:
        self.backward_depth = self.finished_steps = 0
        # A norm from code that torch.compile may trace, where an assignment is all that keeps the graph whole.
        self.traced_norm: Any = None
        # Plain dictionaries of weak references, by id. A WeakValueDictionary is too slow to go through at each step.
        self._optimizers: dict[int, weakref.ref[Any]] = {}
        self._stepped: set[int] = set()
        self._leader: Any = lambda: None
        self._steps_since_leader = self._step_depth = self._backwards_at_zero_grad = 0
        self._in_closure = False
        self._dummy_steps = DummySteps()
        self._update: Update | None = None
        self._held: set[int] | None = None
        self._clip_norms: list[Any] = []
        self._unscaled_loss: Any = None
        self._loss_scale: Any = None
        self._norm_interval, self._norm_seconds = 1, float("inf")

    def note_optimizer(self, _: Any, optimizer: Any, *__: Any, **___: Any) -> None:
        key, tracker.has_optimizer = id(optimizer), True
        self._optimizers[key] = weakref.ref(optimizer, lambda _: self._forget(key))

    def _forget(self, key: int) -> None:
        del self._optimizers[key]
        self._stepped.discard(key)

    def note_scaling(self, scaled: Any, scaler: Any, outputs: Any) -> None:
        if scaler.is_enabled() and torch.is_tensor(outputs) and not tracker.inside_engine:
            self._unscaled_loss = outputs.detach()
            self.note_loss_scale(scaler._scale.clone())

    def note_loss_scale(self, scale: Any) -> None:
        self._loss_scale = scale
        tracker.note_loss_scaling()

    def note_unscaled_loss(self, loss: Any) -> None:
        """For a framework that does its own loss scaling. The next backward pass is reported with this loss."""
        self._unscaled_loss = loss.detach()

    def note_backward(self, roots: Any, gradients: Any) -> None:
        if self.backward_depth or tracker.inside_engine or _is_capturing():
            return
        if not self._in_closure:
            # A step that raised an error never reached `after_step`.
            self._step_depth = 0
        tracker.note_backward(LOSS.run(self._loss_of, roots, gradients), roots)
        self._unscaled_loss, self._clip_norms = None, []

    def _loss_of(self, roots: Any, gradients: Any) -> Any:
        loss = roots[0] if isinstance(roots, (list, tuple)) and len(roots) == 1 else roots
        if self._unscaled_loss is not None:
            loss, gradients = self._unscaled_loss, None
        elif isinstance(gradients, (list, tuple)):
            gradients = next((each for each in gradients if each is not None), None)
        is_loss = torch.is_tensor(loss) and loss.numel() == 1 and gradients is None
        return tensors.scalar(loss, copy=True) if is_loss else None

    def note_clip(self, norm: Any) -> None:
        if not tracker.inside_engine and len(self._clip_norms) < 4096:
            self._clip_norms.append(tensors.scalar(norm))

    def note_zero_grad(self, *_: Any, **__: Any) -> None:
        if tracker.backwards > self._backwards_at_zero_grad and not tracker.inside_engine:
            tracker.note_discarded_gradients()
        self._backwards_at_zero_grad = tracker.backwards

    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns new arguments for a step that has a closure, since its gradients exist only once that has run."""
        if tracker.inside_engine:
            return None
        if is_container(optimizer):
            self._optimizers.pop(id(optimizer), None)
            return None
        self._step_depth += 1
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if self._step_depth > 1 or _is_capturing():
            return None
        if not callable(closure):
            has_gradients = tracker.backwards > self._backwards_at_zero_grad
            if has_gradients or not self._dummy_steps.is_one(optimizer, bool(tracker.backwards or tracker.updates)):
                self._begin_update(optimizer)
            return None

        def watched_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            self._in_closure = True
            try:
                loss = closure(*closure_args, **closure_kwargs)
            finally:
                self._in_closure = False
            if self._update is None:
                _torch_compile.run_untraced(STEP, self._begin_update, optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    def _begin_update(self, optimizer: Any) -> Update:
        if id(optimizer) not in self._optimizers:
            self.note_optimizer(None, optimizer)
        is_new = id(optimizer) not in self._stepped
        self._stepped.add(id(optimizer))
        optimizers = [each for known in self._optimizers.copy().values() if (each := known()) is not None]
        if self._held is None or tracker.sampled:
            self._held = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
        if tracker.model is None:
            tracker.watch_model(models.find_model, optimizer, optimizers, tracker.reached)
        self._steps_since_leader += 1
        if self._leader() is None or self._steps_since_leader > _LEAD_TIMEOUT + len(self._stepped):
            self._leader = weakref.ref(optimizer)
        update = self._update = Update(groups_of(optimizer), optimizers, self._held, leads=self._leader() is optimizer)
        update.optimizer = optimizer
        if tracker.model is not None and tracker.model.masters is not None:
            MODEL.run(update.see_through, tracker.model.masters, is_new or tracker.sampled)
        traced_norm, self.traced_norm = self.traced_norm, None
        if traced_norm is not None and not self._clip_norms:
            CLIP.run(self.note_clip, traced_norm)
        if update.leads:
            self._steps_since_leader = 0
            update.norms = self._clip_norms or NORM.run(self._measure_norm, optimizer, update)
            update.loss_scale = self._loss_scale if SCALING.on else None
            if getattr(optimizer, "found_inf", None) is not None:
                update.skipped = optimizer.found_inf
        if is_new:
            loop_calls.FIRST_STEP.publish(update)
        tracker.before_step(update)
        return update

    def _measure_norm(self, optimizer: Any, update: Update) -> list[Any]:
        if (tracker.updates + 1) % self._norm_interval:
            return []
        began = time.perf_counter()
        norm = update.gradient_norm()
        self._norm_seconds = min(self._norm_seconds, time.perf_counter() - began)
        allowed = max(_NORM_SHARE * tracker.step_seconds, _NORM_SECONDS) * self._norm_interval
        if not tracker.sampled and self._norm_seconds > allowed and self._norm_interval < _LONGEST_NORM_INTERVAL:
            self._norm_interval *= 2
        # A fused optimizer unscales inside its step.
        scale = getattr(optimizer, "grad_scale", None)
        return [tensors.scalar(norm if scale is None else norm / scale)]

    def after_step(self) -> None:
        if tracker.inside_engine:
            return
        self._step_depth = max(self._step_depth - 1, 0)
        if self._step_depth == 0 and self._update is not None:
            update, self._update, self._clip_norms, self._backwards_at_zero_grad = self._update, None, [], 0
            self.finished_steps += 1
            tracker.after_step(update)

    def note_skipped_step(self, optimizer: Any, *_: Any, **__: Any) -> None:
        """Counts an update for a call of a loss scaler's `step` that did not step the optimizer."""
        if (tracker.backwards or "backwards" in lost) and self._loss_scale is not None and not tracker.inside_engine:
            while id(optimizer) not in self._optimizers and hasattr(optimizer, "optimizer"):
                optimizer = optimizer.optimizer
            self._begin_update(optimizer).skipped = True
            self.after_step()


observer = _StepObserver()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _attach_to_steps() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(lambda *call: _torch_compile.run_untraced(STEP, observer.before_step, *call))
    register_optimizer_step_post_hook(lambda *_: _torch_compile.run_untraced(STEP, observer.after_step))
    atexit.register(STEP.run, tracker.at_exit)


def attach() -> None:
    STEP.run(_attach_to_steps)
    _NEW_OPTIMIZER.after(torch, "optim.Optimizer.__init__", observer.note_optimizer)
    _ZERO_GRAD.after(torch, "optim.Optimizer.zero_grad", observer.note_zero_grad)
