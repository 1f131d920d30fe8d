"""Sees backward passes, clipping, loss scaling and optimizer steps in plain torch and all that is built on it."""

from __future__ import annotations

import atexit
import time
import weakref
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import loads, models, tensors
from .guard import after, safely, wrap
from .parameters import Group
from .training import TRAINING, Model, Update

# The probe's own gradient norm may take this share of a step, or this long, before it is taken less often.
_NORM_SHARE, _NORM_SECONDS, _LONGEST_INTERVAL = 0.002, 0.0001, 16
_TAKEOVER = 50


def groups_of(optimizer: Any) -> list[Group]:
    adaptive = "SGD" not in type(optimizer).__name__
    rates = [group.get("lr") for group in optimizer.param_groups]
    # A rate that is absent, or on the GPU where reading it would wait, counts as barely above 0.
    known = [1e-12 if getattr(rate, "is_cuda", False) else float(1e-12 if rate is None else rate) for rate in rates]
    return [Group(group["params"], lr, adaptive) for group, lr in zip(optimizer.param_groups, known)]


class _Steps:
    def __init__(self) -> None:
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.backward_depth = 0
        self.total_norm: Any = None
        self.made_an_optimizer = False
        self._stepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._leader: Any = lambda: None
        self._since_leader = self._depth = 0
        self._in_closure = False
        self._update: Update | None = None
        self._held: set[int] = set()
        self._clipped: list[Any] = []
        self._unscaled: Any = None
        self._scale: Any = None
        self._norm_interval, self._norm_seconds = 1, float("inf")
        self._cleared_at = 0

    def note_optimizer(self, _: Any, optimizer: Any, *__: Any, **___: Any) -> None:
        self.optimizers[id(optimizer)], self.made_an_optimizer = optimizer, True

    def note_scaling(self, scaled: Any, scaler: Any, outputs: Any) -> None:
        if scaler.is_enabled() and torch.is_tensor(outputs) and not TRAINING.inside_engine:
            self._unscaled, self._scale = outputs.detach(), scaler._scale.clone()

    def note_backward(self, roots: Any, gradients: Any) -> None:
        if not self._in_closure:
            self._depth = 0
        loss = roots[0] if isinstance(roots, (list, tuple)) and len(roots) == 1 else roots
        loss = loss if self._unscaled is None else self._unscaled
        is_loss = torch.is_tensor(loss) and loss.numel() == 1 and gradients is None
        self._unscaled, self._clipped = None, []
        TRAINING.note_backward(tensors.local(loss).clone() if is_loss else None)

    def note_clip(self, norm: Any) -> None:
        if not TRAINING.inside_engine and len(self._clipped) < 4096:
            self._clipped.append(tensors.local(norm) if torch.is_tensor(norm) else norm)

    def note_clip_by_value(self, parameters: list[Any]) -> None:
        self.note_clip(tensors.norm([each.grad for each in parameters if each.grad is not None]))

    def note_clearing(self, *_: Any, **__: Any) -> None:
        if TRAINING.backwards > self._cleared_at and not TRAINING.inside_engine:
            TRAINING.cleared += 1
            if TRAINING.cleared in (3, 20):
                TRAINING.tell_unstepped()
        self._cleared_at = TRAINING.backwards

    def before_step(self, optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if TRAINING.inside_engine:
            return None
        self._depth += 1
        closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
        if self._depth > 1 or _is_capturing():
            return None
        if not callable(closure):
            self._take_gradients(optimizer)
            return None

        def watched_closure(*inner: Any, **inner_keywords: Any) -> Any:
            self._in_closure = True
            try:
                loss = closure(*inner, **inner_keywords)
            finally:
                self._in_closure = False
            if self._update is None:
                _untraced(self._take_gradients, optimizer)
            return loss

        if "closure" in keywords:
            return arguments, {**keywords, "closure": watched_closure}
        return (arguments[0], watched_closure, *arguments[2:]), keywords

    def _take_gradients(self, optimizer: Any) -> None:
        self.optimizers[id(optimizer)] = self._stepped[id(optimizer)] = optimizer
        if TRAINING.model is None or TRAINING.sampled:
            everything = list(self.optimizers.values())
            self._held = {id(p) for each in everything for group in each.param_groups for p in group["params"]}
        if TRAINING.model is None:
            TRAINING.meet(self._find_model(optimizer))
        self._since_leader += 1
        if self._leader() is None or self._since_leader > _TAKEOVER + len(self._stepped):
            self._leader = weakref.ref(optimizer)
        leads = self._leader() is optimizer
        update = self._update = Update(groups_of(optimizer), list(self.optimizers.values()), self._held)
        total, self.total_norm = self.total_norm, None
        if total is not None and not self._clipped:
            self.note_clip(total)
        if leads:
            self._since_leader = 0
            update.norms = self._clipped or self._own_norm(optimizer)
            update.loss_scale = self._scale
            if getattr(optimizer, "found_inf", None) is not None:
                update.skipped = optimizer.found_inf
        TRAINING.before_step(update, leads)

    def _find_model(self, optimizer: Any) -> Model:
        roots = models.find_roots(self._held)
        named = models.named_parameters(roots)
        known = set(map(id, named.values()))
        for number, group in enumerate(optimizer.param_groups):
            unnamed = {index: each for index, each in enumerate(group["params"]) if id(each) not in known}
            named.update({f"group{number}.parameter{index}": each for index, each in unnamed.items()})
        named = {name: each for name, each in named.items() if not torch.nn.parameter.is_lazy(each)}
        return Model(named, models.is_sharded(roots, list(named.values())), *models.replica_group(roots))

    def _own_norm(self, optimizer: Any) -> list[Any]:
        if (TRAINING.updates + 1) % self._norm_interval:
            return []
        began = time.perf_counter()
        norm = tensors.norm([p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None])
        self._norm_seconds = min(self._norm_seconds, time.perf_counter() - began)
        allowed = max(_NORM_SHARE * TRAINING.step_seconds, _NORM_SECONDS) * self._norm_interval
        if not TRAINING.sampled and self._norm_seconds > allowed and self._norm_interval < _LONGEST_INTERVAL:
            self._norm_interval *= 2
        # A fused optimizer unscales inside its step.
        scale = getattr(optimizer, "grad_scale", None)
        return [norm if scale is None else norm / scale]

    def after_step(self, optimizer: Any) -> None:
        if TRAINING.inside_engine:
            return
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0 and self._update is not None:
            update, self._update, self._clipped, self._cleared_at = self._update, None, [], 0
            TRAINING.after_step(update, self._leader() is optimizer)

    def note_skip(self, optimizer: Any, backwards: int) -> None:
        """After GradScaler.step. If the backward passes are still unanswered, it skipped the optimizer."""
        if backwards and TRAINING.backwards == backwards and self._scale is not None and not TRAINING.inside_engine:
            while id(optimizer) not in self.optimizers and hasattr(optimizer, "optimizer"):
                optimizer = optimizer.optimizer
            self._take_gradients(optimizer)
            assert self._update is not None
            self._update.skipped = True
            self.after_step(optimizer)


_STEPS = _Steps()
_untraced: Any = safely


def _note_compile(*_: Any, **__: Any) -> None:
    """torch.compile must not trace the probe. Hiding from it costs time at each step, so that waits until now."""
    global _untraced
    _untraced = _disable_dynamo(safely)
    TRAINING.fingerprints.note_compile()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _backward(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if not (_STEPS.backward_depth or TRAINING.inside_engine or _is_capturing()):
        roots = arguments[0] if arguments else keywords.get("tensors")
        _untraced(_STEPS.note_backward, roots, arguments[1] if len(arguments) > 1 else keywords.get("grad_tensors"))
    # Activation checkpointing calls backward from inside backward.
    _STEPS.backward_depth += 1
    try:
        return original(*arguments, **keywords)
    finally:
        _STEPS.backward_depth -= 1


def _clip_by_norm(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    norm = original(*arguments, **keywords)
    if torch.compiler.is_compiling():
        # An assignment is all that can be traced without breaking the graph.
        _STEPS.total_norm = norm
    else:
        safely(_STEPS.note_clip, norm)
    return norm


def _clip_to_norm(original: Any, /, parameters: Any, max_norm: Any, total_norm: Any, *rest: Any, **named: Any) -> Any:
    _STEPS.total_norm = total_norm
    return original(parameters, max_norm, total_norm, *rest, **named)


def _clip_by_value(original: Any, /, parameters: Any, *arguments: Any, **keywords: Any) -> Any:
    parameters = [parameters] if torch.is_tensor(parameters) else list(parameters)
    if not torch.compiler.is_compiling():
        safely(_STEPS.note_clip_by_value, parameters)
    return original(parameters, *arguments, **keywords)


def _scaler_step(original: Any, scaler: Any, /, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
    backwards = TRAINING.backwards
    result = original(scaler, optimizer, *arguments, **keywords)
    _untraced(_STEPS.note_skip, optimizer, backwards)
    return result


def attach(_: Any) -> None:
    loads.attach_torch(torch)
    torch.nn.modules.module.register_module_module_registration_hook(models.note_module)
    torch.nn.modules.module.register_module_parameter_registration_hook(models.note_module)
    wrap(torch.autograd, "backward", _disable_dynamo(_backward, recursive=False))
    for name, around in (("clip_grad_norm_", _clip_by_norm), ("clip_grad_value_", _clip_by_value)):
        setattr(torch.nn.utils, name, wrap(torch.nn.utils.clip_grad, name, around))
    if hasattr(torch.nn.utils, "clip_grads_with_norm_"):
        wrap(torch.nn.utils, "clip_grads_with_norm_", _clip_to_norm)
    after(torch.optim.Optimizer, "__init__", _STEPS.note_optimizer)
    after(torch.optim.Optimizer, "zero_grad", _STEPS.note_clearing)
    after(torch, "compile", _note_compile)
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    after(scaler, "scale", _STEPS.note_scaling)
    wrap(scaler, "step", _scaler_step)
    register_optimizer_step_pre_hook(lambda *call: _untraced(_STEPS.before_step, *call))
    register_optimizer_step_post_hook(lambda optimizer, *_: _untraced(_STEPS.after_step, optimizer))
    atexit.register(lambda: safely(TRAINING.at_exit, _STEPS.made_an_optimizer))


def attach_fsdp(module: Any) -> None:
    wrap(module.FullyShardedDataParallel, "clip_grad_norm_", _clip_by_norm)
    after(module.FullyShardedDataParallel, "__init__", lambda _, model, *__, **___: models.note_module(model))
