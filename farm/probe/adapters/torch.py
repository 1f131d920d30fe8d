"""Sees backward passes, clipping, loss scaling and optimizer steps in plain torch and all that is built on it."""

from __future__ import annotations

import atexit
import functools
import sys
import time
import weakref
from typing import Any

import torch
from torch._compile import _disable_dynamo

from .. import loader_calls, loads, loop_calls, models, module_calls, saves, tensors, watchers
from ..hooks import STEP_SIGNALS, Hook, lost
from ..imports import when_imported
from ..parameters import groups_of
from ..topics import Topic
from ..training import LOSS, MODEL, NORM, Update, tracker

_STEP = Hook("optimizer step", *STEP_SIGNALS)
# A backward pass also marks earlier clipping as out of date.
_BACKWARD = Hook("backward", "loss", "backwards", "grad_norm")
# Without this the loss would be the scaled one, and a skipped step would be merged into the next.
_SCALING = Hook("loss scaling", "loss", "backwards", "grad_norm", "fingerprints")
# Without this the probe would measure gradients that are already clipped.
_CLIP = Hook("gradient clipping", "grad_norm")
# Without this an optimizer that has yet to step would seem not to exist.
_NEW_OPTIMIZER = Hook("optimizer creation", "parameters", "fingerprints")
_ZERO_GRAD = Hook("zero_grad", "backwards")
_LOOP = Hook("loop calls", "loop")
_COMPILE = Hook("torch.compile", "fingerprints")
_PLATEAU = Hook("ReduceLROnPlateau", "fingerprints")

# The probe's own gradient norm may take this share of a step, or this long, before it is taken less often.
_NORM_SHARE, _NORM_SECONDS, _LONGEST_NORM_INTERVAL = 0.002, 0.0001, 16
# Another optimizer takes the lead after this many steps without one by the leader.
_LEAD_TIMEOUT = 50


class _StepObserver:
    """Gathers the calls around each optimizer step into an `Update` for the tracker."""

    def __init__(self) -> None:
        self.backward_depth = self.scheduler_depth = self.finished_steps = 0
        # A norm from code that torch.compile may trace, where an assignment is all that keeps the graph whole.
        self.traced_norm: Any = None
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._leader: Any = lambda: None
        self._steps_since_leader = self._step_depth = self._backwards_at_zero_grad = 0
        self._in_closure = False
        self._update: Update | None = None
        self._held: set[int] | None = None
        self._clip_norms: list[Any] = []
        self._unscaled_loss: Any = None
        self._loss_scale: Any = None
        self._norm_interval, self._norm_seconds = 1, float("inf")

    def note_optimizer(self, _: Any, optimizer: Any, *__: Any, **___: Any) -> None:
        self._optimizers[id(optimizer)], tracker.has_optimizer = optimizer, True

    def note_scaling(self, scaled: Any, scaler: Any, outputs: Any) -> None:
        if scaler.is_enabled() and torch.is_tensor(outputs) and not tracker.inside_engine:
            self._unscaled_loss, self._loss_scale = outputs.detach(), scaler._scale.clone()

    def note_unscaled_loss(self, loss: Any) -> None:
        """For a framework that does its own loss scaling. The next backward pass is reported with this loss."""
        self._unscaled_loss = loss.detach()

    def note_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.backward_depth or tracker.inside_engine or _is_capturing():
            return
        if not self._in_closure:
            # A step that raised an error never reached `after_step`.
            self._step_depth = 0
        tracker.note_backward(LOSS.run(self._loss_of, *args, **kwargs), args[0] if args else kwargs.get("tensors"))
        self._unscaled_loss, self._clip_norms = None, []

    def _loss_of(self, *args: Any, **kwargs: Any) -> Any:
        roots = args[0] if args else kwargs.get("tensors")
        gradients = args[1] if len(args) > 1 else kwargs.get("grad_tensors")
        loss = roots[0] if isinstance(roots, (list, tuple)) and len(roots) == 1 else roots
        loss = loss if self._unscaled_loss is None else self._unscaled_loss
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
        self._step_depth += 1
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if self._step_depth > 1 or _is_capturing():
            return None
        if not callable(closure):
            self._begin_update(optimizer)
            return None

        def watched_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            self._in_closure = True
            try:
                loss = closure(*closure_args, **closure_kwargs)
            finally:
                self._in_closure = False
            if self._update is None:
                _run_untraced(_STEP, self._begin_update, optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    def _begin_update(self, optimizer: Any) -> Update:
        self._optimizers[id(optimizer)] = self._stepped[id(optimizer)] = optimizer
        optimizers = list(self._optimizers.values())
        if self._held is None or tracker.sampled:
            self._held = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
        if tracker.model is None:
            tracker.watch_model(models.find_model, optimizer, self._held)
        self._steps_since_leader += 1
        if self._leader() is None or self._steps_since_leader > _LEAD_TIMEOUT + len(self._stepped):
            self._leader = weakref.ref(optimizer)
        update = self._update = Update(groups_of(optimizer), optimizers, self._held, leads=self._leader() is optimizer)
        update.optimizer = optimizer
        traced_norm, self.traced_norm = self.traced_norm, None
        if traced_norm is not None and not self._clip_norms:
            _CLIP.run(self.note_clip, traced_norm)
        if update.leads:
            self._steps_since_leader = 0
            update.norms = self._clip_norms or NORM.run(self._measure_norm, optimizer, update)
            update.loss_scale = self._loss_scale if _SCALING.on else None
            if getattr(optimizer, "found_inf", None) is not None:
                update.skipped = optimizer.found_inf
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
        """Counts an update for a call of `GradScaler.step` that did not step the optimizer."""
        if (tracker.backwards or "backwards" in lost) and self._loss_scale is not None and not tracker.inside_engine:
            while id(optimizer) not in self._optimizers and hasattr(optimizer, "optimizer"):
                optimizer = optimizer.optimizer
            self._begin_update(optimizer).skipped = True
            self.after_step()


_observer = _StepObserver()
note_unscaled_loss = _observer.note_unscaled_loss
_run_untraced: Any = Hook.run


def _note_compile(*_: Any, **__: Any) -> None:
    """torch.compile must not trace the probe. Hiding from it costs time at each step, so we hide only from now on."""
    global _run_untraced
    _run_untraced = _disable_dynamo(Hook.run)
    tracker.fingerprints.ignore_inputs()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _backward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    _run_untraced(_BACKWARD, _observer.note_backward, args, kwargs)
    # Activation checkpointing calls backward from inside backward.
    _observer.backward_depth += 1
    try:
        result = original(*args, **kwargs)
    finally:
        _observer.backward_depth -= 1
    if loop_calls.BACKWARD_DONE.listeners and not _observer.backward_depth:
        _publish(loop_calls.BACKWARD_DONE)
    return result


def _publish(topic: Topic, *args: Any) -> None:
    if not (torch.compiler.is_compiling() or tracker.inside_engine):
        _run_untraced(_LOOP, topic.publish, *args)


def _publish_first(topic: Topic, count: int, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Publishes a method's first `count` arguments before it runs."""
    _publish(topic, *[*args, *kwargs.values()][:count])
    return original(*args, **kwargs)


def _scheduler_step(original: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(scheduler, *args, **kwargs)
    # A scheduler that is made of others steps them.
    _observer.scheduler_depth += 1
    try:
        result = original(scheduler, *args, **kwargs)
    finally:
        _observer.scheduler_depth -= 1
    if not _observer.scheduler_depth and sys._getframe(2).f_code.co_name not in ("_initial_step", "__init__"):
        _publish(loop_calls.SCHEDULER, scheduler)
    return result


def _announce_clip(original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the arguments with the parameters as a list, since a generator could be read only once."""
    if torch.compiler.is_compiling() or not loop_calls.CLIP.listeners:
        return args
    given = args[0] if args else kwargs.get("parameters", ())
    if isinstance(given, torch.nn.Module):
        parameters: list[Any] = list(given.parameters())
    else:
        parameters = [given] if torch.is_tensor(given) else list(given)
        if args:
            args = (parameters, *args[1:])
        elif "parameters" in kwargs:
            kwargs["parameters"] = parameters
    limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
    _publish(loop_calls.CLIP, original.__name__, parameters, limit)
    return args


def _clip_by_norm(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = _announce_clip(original, args, kwargs)
    norm = original(*args, **kwargs)
    if torch.compiler.is_compiling():
        _observer.traced_norm = norm
    else:
        _CLIP.run(_observer.note_clip, norm)
    return norm


def _clip_with_norm(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    _observer.traced_norm = args[2] if len(args) > 2 else kwargs.get("total_norm")
    args = _announce_clip(original, args, kwargs)
    return original(*args, **kwargs)


def _clip_by_value(original: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = [parameters] if torch.is_tensor(parameters) else list(parameters)
    _announce_clip(original, (parameters, *args), kwargs)
    if not torch.compiler.is_compiling():
        _CLIP.run(lambda: _observer.note_clip(tensors.norm([p.grad for p in parameters if p.grad is not None])))
    return original(parameters, *args, **kwargs)


def _scaler_step(original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    finished_before = _observer.finished_steps
    result = original(scaler, *args, **kwargs)
    if _observer.finished_steps == finished_before:
        _run_untraced(_STEP, _observer.note_skipped_step, *args, **kwargs)
    return result


def _attach_to_steps() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(lambda *call: _run_untraced(_STEP, _observer.before_step, *call))
    register_optimizer_step_post_hook(lambda *_: _run_untraced(_STEP, _observer.after_step))
    atexit.register(_STEP.run, tracker.at_exit)


def _attach_to_clipping() -> None:
    for name, around in (("clip_grad_norm_", _clip_by_norm), ("clip_grad_value_", _clip_by_value)):
        _CLIP.wrap(torch.nn.utils.clip_grad, name, around)
        setattr(torch.nn.utils, name, getattr(torch.nn.utils.clip_grad, name))
    if hasattr(torch.nn.utils, "clip_grads_with_norm_"):
        _CLIP.wrap(torch.nn.utils, "clip_grads_with_norm_", _clip_with_norm)


def _attach_to_fsdp(module: Any) -> None:
    _CLIP.wrap(module, "FullyShardedDataParallel.clip_grad_norm_", _clip_by_norm)
    MODEL.after(module, "FullyShardedDataParallel.__init__", lambda _, model, *__, **___: models.note_module(model))


def _on_save(_: Any, obj: Any, f: Any, *__: Any, **___: Any) -> None:
    # Pickling a tensor calls torch.save on its storage, which is no checkpoint.
    if isinstance(obj, (dict, list, tuple, torch.nn.Module)):
        tracker.note_save(saves.labels_of(obj, f))


def _on_distributed_save(_: Any, state_dict: Any, *__: Any, **options: Any) -> None:
    folder = options.get("checkpoint_id") or getattr(options.get("storage_writer"), "path", "")
    tracker.note_save(saves.labels_of(state_dict, folder))


def _on_safetensors_save(_: Any, tensors: Any, filename: Any, *__: Any, **___: Any) -> None:
    tracker.note_save(saves.labels_of(None, filename))


def _attach_to_saves() -> None:
    # Both names must be the same function, or it could not be pickled for a process that saves in the background.
    saves.HOOK.after(torch.serialization, "save", _on_save)
    torch.save = torch.serialization.save
    when_imported("safetensors.torch", lambda module: saves.HOOK.after(module, "save_file", _on_safetensors_save))
    when_imported("torch.distributed.checkpoint.state_dict_saver", _attach_to_distributed_saves)


def _attach_to_distributed_saves(module: Any) -> None:
    for name in {"save", "async_save"} & set(vars(module)):
        saves.HOOK.after(module, name, _on_distributed_save)


def _note_plateau(*_: Any, **__: Any) -> None:
    tracker.fingerprints.adaptive_lr = True


def _attach_to_loop_calls(scaler: str) -> None:
    for owner in ("optim.Optimizer", "nn.Module"):
        _LOOP.wrap(torch, f"{owner}.zero_grad", functools.partial(_publish_first, loop_calls.ZERO_GRAD, 1))
    _LOOP.wrap(torch, f"{scaler}.unscale_", functools.partial(_publish_first, loop_calls.UNSCALE, 2))
    for kind in {each for each in vars(torch.optim.lr_scheduler).values() if isinstance(each, type)}:
        if "step" in vars(kind) and kind.__module__ == "torch.optim.lr_scheduler":
            _LOOP.wrap(kind, "step", _scheduler_step)


def attach(_: Any) -> None:
    _STEP.run(_attach_to_steps)
    _CLIP.run(_attach_to_clipping)
    saves.HOOK.run(_attach_to_saves)
    MODEL.run(models.track_modules)
    _BACKWARD.wrap(torch, "autograd.backward", _disable_dynamo(_backward, recursive=False))
    _NEW_OPTIMIZER.after(torch, "optim.Optimizer.__init__", _observer.note_optimizer)
    _ZERO_GRAD.after(torch, "optim.Optimizer.zero_grad", _observer.note_zero_grad)
    _COMPILE.after(torch, "compile", _note_compile)
    _PLATEAU.after(torch, "optim.lr_scheduler.ReduceLROnPlateau.__init__", _note_plateau)
    scaler = "amp.GradScaler" if hasattr(torch.amp, "GradScaler") else "cuda.amp.GradScaler"
    _SCALING.after(torch, f"{scaler}.scale", _observer.note_scaling)
    _SCALING.wrap(torch, f"{scaler}.step", _scaler_step)
    _LOOP.run(_attach_to_loop_calls, scaler)
    module_calls.HOOK.run(module_calls.attach)
    loader_calls.HOOK.run(loader_calls.attach)
    watchers.attach()
    loads.HOOK.wrap(torch, "nn.Module.load_state_dict", loads.load_state_dict)
    when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", _attach_to_fsdp)
