"""Reports the steps of Keras's optimizers, which are not torch.optim's. The torch adapter sees the backward passes."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import torch

from .. import models, tensors
from ..hooks import STEP_SIGNALS, Hook
from ..parameters import Group
from ..training import LOSS, NORM, Update, tracker
from . import _torch_steps

_STEP = Hook("Keras step", *STEP_SIGNALS)


class _OptimizerView:
    """Shows a Keras optimizer's state in the form that a torch optimizer has."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.calls = int(optimizer._iterations.value)
        self.param_groups: list[dict[str, Any]] = []
        self._variables: list[Any] = []

    def refresh(self, optimizer: Any) -> None:
        self._variables = optimizer.variables

    @property
    def state(self) -> dict[int, dict[str, Any]]:
        # A variable's name ends with its kind, as in `dense_kernel_momentum`.
        kinds = (("step" if x.name == "iteration" else x.name.rpartition("_")[2], x.value) for x in self._variables)
        return {number: {kind: value} for number, (kind, value) in enumerate(kinds) if kind != "rate"}


class _StepObserver:
    def __init__(self, keras: Any) -> None:
        self._keras = keras
        self._views: dict[int, _OptimizerView] = {}
        self._leader: _OptimizerView | None = None
        self._loss_scale: Any = None
        self.applied = 0

    def note_fit(self, *_: Any, **__: Any) -> None:
        """Each `fit` may come with a new optimizer, as in fine-tuning. The first to step counts the updates."""
        self._leader = self._loss_scale = None

    def note_scaling(self, scaled: Any, optimizer: Any, loss: Any) -> None:
        if scaled is not loss and not torch.compiler.is_compiling():
            _torch_steps.observer.note_unscaled_loss(loss)
            if hasattr(optimizer, "inner_optimizer"):
                tracker.note_loss_scaling()
            self._loss_scale = (
                tensors.scalar(optimizer.dynamic_scale.value, copy=True) if _is_dynamic(optimizer) else None
            )

    def _model_of(self, stepped: list[Any], gradients: list[Any]) -> models.Model:
        ids = set(map(id, stepped))
        layers = [each for each in gc.get_objects() if issubclass(type(each), self._keras.Model)]
        owners = [each.weights for each in layers if each.built and not ids.isdisjoint(map(id, each.weights))]
        variables = {
            id(each): each for weights in (*sorted(owners, key=len, reverse=True), stepped) for each in weights
        }
        named: dict[str, Any] = {}
        trainable = {}
        for variable in variables.values():
            name = f"{variable.path}{len(named)}" if variable.path in named else variable.path
            named[name] = variable.value
            # Freezing a layer that is already built leaves `requires_grad` on, so Keras's own flag decides.
            if variable.trainable or id(variable) in ids:
                trainable[name] = variable.value
        # `torch.autograd.grad` gives gradients without setting `.grad`.
        managed = any(x.value.grad is None and grad is not None for x, grad in zip(stepped, gradients))
        sharded = any(hasattr(each, "_local_tensor") for each in named.values())
        model = models.Model(named, sharded, "", set(), managed=managed)
        model.trainable = {name: each for name, each in trainable.items() if each.requires_grad}
        return model

    def before_step(self, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Update | None:
        self.applied += 1
        # Looking into an iterator would use it up.
        if not isinstance(grads, (list, tuple)) or not isinstance(trainable_variables, (list, tuple, type(None))):
            return None
        variables = list(trainable_variables or optimizer._trainable_variables)
        view = self._views.get(id(optimizer))
        if view is None or view.optimizer() is not optimizer:
            self._views = {key: each for key, each in self._views.items() if each.optimizer() is not None}
            view = self._views[id(optimizer)] = _OptimizerView(optimizer)
        view.calls += 1
        if view.calls % (optimizer.gradient_accumulation_steps or 1) or not grads:
            return None
        view.refresh(optimizer)
        if tracker.model is None:
            tracker.watch_model(self._model_of, variables, list(grads))
        if self._leader is None or self._leader.optimizer() is None:
            self._leader = view
        rate = optimizer.learning_rate
        group = Group(
            [x.value for x in variables], float(getattr(rate, "value", rate)), "SGD" not in type(optimizer).__name__
        )
        view.param_groups = [{"params": group.parameters, "lr": group.lr}]
        # An optimizer learns its variables only at its first step, so none can be said to be in no optimizer.
        held = set(map(id, tracker.model.trainable.values())) if tracker.model else set()
        update = Update([group], list(self._views.values()), held, leads=view is self._leader)
        update.loss_scale = self._loss_scale
        # With accumulation these are one micro-batch's gradients, whose norm is not the update's.
        if update.leads and not optimizer.gradient_accumulation_steps:
            update.norms = NORM.run(_norm_of, grads, optimizer.loss_scale_factor or 1)
        tracker.before_step(update)
        return update

    def note_skipped_step(self, scaler: Any, *args: Any, **kwargs: Any) -> None:
        """Counts an update for a step that loss scaling skipped."""
        inner = scaler.inner_optimizer
        if not inner.gradient_accumulation_steps and (update := self.before_step(inner, *args, **kwargs)):
            update.skipped = True
            tracker.after_step(update)


def _is_dynamic(optimizer: Any) -> bool:
    return bool(optimizer.built) and hasattr(optimizer, "dynamic_scale")


def _norm_of(gradients: Any, scale: float) -> list[Any]:
    return [tensors.scalar(tensors.norm([each for each in gradients if each is not None]) / scale)]


def attach(keras: Any, backend_optimizers: Any) -> None:
    observer = _StepObserver(keras)

    def apply(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Under `jit_compile=True` the step is traced, and the probe must stay out of the graph.
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        update = _STEP.run(observer.before_step, *args, **kwargs)
        result = original(*args, **kwargs)
        if update:
            _STEP.run(tracker.after_step, update)
        return result

    def apply_scaled(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        applied_before = observer.applied
        result = original(*args, **kwargs)
        if observer.applied == applied_before:
            _STEP.run(observer.note_skipped_step, *args, **kwargs)
        return result

    _STEP.wrap(backend_optimizers, "TorchOptimizer.apply", apply)
    _STEP.wrap(keras, "optimizers.LossScaleOptimizer.apply", apply_scaled)
    _STEP.after(keras, "callbacks.CallbackList.on_train_begin", observer.note_fit)
    for owner in ("Optimizer", "LossScaleOptimizer"):
        LOSS.after(keras, f"optimizers.{owner}.scale_loss", observer.note_scaling)
