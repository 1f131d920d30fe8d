"""Sees DeepSpeed's steps from its engine, since torch's hooks would see clipped gradients of flat shards."""

from __future__ import annotations

from typing import Any

from . import loads, models, tensors
from .guard import safely, send, wrap
from .parameters import Group
from .torch_hooks import groups_of
from .training import TRAINING, Model, Update

_engines: list[int] = []


def _inside(original: Any, *arguments: Any, **keywords: Any) -> Any:
    TRAINING.inside_engine += 1
    try:
        return original(*arguments, **keywords)
    finally:
        TRAINING.inside_engine -= 1


def _note_backward(engine: Any, loss: Any, scaled: bool) -> None:
    _meet(engine)
    TRAINING.note_backward(tensors.local(loss).float() / (engine.gradient_accumulation_steps() if scaled else 1))


def _meet(engine: Any) -> None:
    if not _engines:
        _engines.append(id(engine))
        named = models.named_parameters([engine.module])
        whole = engine.mp_world_size == 1 and not getattr(engine, "pipeline_parallelism", False)
        model = Model(named, engine.zero_optimization_stage() == 3, "all" if whole else "", by_hooks=True)
        model.replicated = {id(each) for each in named.values() if getattr(each, "allreduce", True)}
        model.master_weights = True
        TRAINING.meet(model)


def _backward(original: Any, engine: Any, /, loss: Any, *arguments: Any, **keywords: Any) -> Any:
    if not TRAINING.inside_engine:
        safely(_note_backward, engine, loss, keywords.get("scale_wrt_gas", True))
    return _inside(original, engine, loss, *arguments, **keywords)


def _before_step(engine: Any) -> tuple[Update, int] | None:
    if not engine.is_gradient_accumulation_boundary():
        return None
    _meet(engine)
    outer = engine.optimizer
    inner = getattr(outer, "optimizer", outer)
    groups = groups_of(inner)
    originals = next(filter(None, (getattr(outer, f"{name}_groups", None) for name in ("bit16", "bf16", "fp16"))), None)
    if originals and groups:
        owners = getattr(outer, "sub_group_to_group_id", None) or range(len(originals))
        groups = [Group(each, groups[owners[i]].lr, groups[0].adaptive) for i, each in enumerate(originals)]
    update = Update(groups, [inner], {id(each) for group in groups for each in group.parameters})
    if inner is outer:
        update.norms = [tensors.norm([p.grad for group in groups for p in group.parameters if p.grad is not None])]
    if engine.fp16_enabled():
        update.loss_scale = getattr(outer, "loss_scale", None) or getattr(outer, "cur_scale", 2.0)
    TRAINING.before_step(update, id(engine) == _engines[0])
    return update, engine.skipped_steps


def _after_step(engine: Any, update: Update, skipped_before: int) -> None:
    update.skipped = engine.skipped_steps > skipped_before
    norm = float("inf") if update.skipped else engine.get_global_grad_norm()
    if norm is not None and not update.norms:
        update.norms = [tensors.local(norm).clone() if hasattr(norm, "detach") else norm]
    TRAINING.after_step(update, id(engine) == _engines[0])


def _step(original: Any, engine: Any, /, *arguments: Any, **keywords: Any) -> Any:
    begun = safely(_before_step, engine)
    result = _inside(original, engine, *arguments, **keywords)
    if begun:
        safely(_after_step, engine, *begun)
    return result


def _load_checkpoint(original: Any, engine: Any, /, load_dir: Any, *arguments: Any, **keywords: Any) -> Any:
    # Under ZeRO-3 the module's own state dict holds only placeholders.
    with loads.unreported(engine.zero_optimization_stage() == 3):
        result = original(engine, load_dir, *arguments, **keywords)
    failure = "" if result[0] else "DeepSpeed found no checkpoint there, and went on"
    safely(lambda: send("Load", source="probe", what=str(load_dir), failure=failure, whole=True))
    return result


def attach(module: Any) -> None:
    wrap(module.DeepSpeedEngine, "backward", _backward)
    wrap(module.DeepSpeedEngine, "step", _step)
    wrap(module.DeepSpeedEngine, "load_checkpoint", _load_checkpoint)
