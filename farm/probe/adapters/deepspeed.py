"""Sees DeepSpeed's steps from its engine, because torch's hooks would see only clipped gradients of flat shards."""

from __future__ import annotations

import functools
from typing import Any

from .. import loads, models, tensors
from ..hooks import STEP_SIGNALS, Hook, send
from ..imports import when_imported
from ..parameters import Group, groups_of
from ..training import LOSS, NORM, Update, call_engine, tracker

_STEP = Hook("DeepSpeed step", *STEP_SIGNALS)
_BACKWARD = Hook("DeepSpeed backward", "loss", "backwards")
_LOAD = Hook("DeepSpeed load_checkpoint", "loads")
# The id of the first engine to train. Only its steps count as updates.
_lead_engine: int | None = None


def _model_of(engine: Any) -> models.Model:
    named = models.named_parameters([engine.module])
    group = "all" if engine.mp_world_size == 1 else ""
    if getattr(engine, "pipeline_parallelism", False):
        group = models.name_of_group(engine.data_parallel_group)
    replicated = {id(each) for each in named.values() if getattr(each, "allreduce", True)}
    return models.Model(named, engine.zero_optimization_stage() == 3, group, replicated, managed=True)


def _note_engine(engine: Any) -> None:
    global _lead_engine
    if _lead_engine is None:
        _lead_engine = id(engine)
        tracker.watch_model(_model_of, engine)
        if engine.fp16_enabled():
            tracker.note_loss_scaling()


def _loss_of(engine: Any, loss: Any, *_: Any, scale_wrt_gas: bool = True, **__: Any) -> Any:
    return tensors.scalar(tensors.local(loss).float() / (engine.gradient_accumulation_steps() if scale_wrt_gas else 1))


def _backward(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not tracker.inside_engine:
        _STEP.run(_note_engine, engine)
        _BACKWARD.run(tracker.note_backward, LOSS.run(_loss_of, engine, *args, **kwargs))
    return call_engine(original, engine, *args, **kwargs)


def _pipeline_loss_of(engine: Any) -> Any:
    return _loss_of(engine, engine.loss) if engine.is_last_stage() else None


def _pipeline_backward(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One micro-batch, although a stage with several outputs takes a backward pass for each."""
    _STEP.run(_note_engine, engine)
    _BACKWARD.run(tracker.note_backward, LOSS.run(_pipeline_loss_of, engine))
    return call_engine(original, engine, *args, **kwargs)


def _before_step(engine: Any) -> tuple[Update, int]:
    _note_engine(engine)
    outer = engine.optimizer
    inner = getattr(outer, "optimizer", outer)
    groups = groups_of(inner)
    # The inner optimizer holds flat master copies, and the wrapper keeps the model's own parameters.
    originals = next(filter(None, (getattr(outer, f"{name}_groups", None) for name in ("bit16", "bf16", "fp16"))), None)
    if originals and groups:
        owners = getattr(outer, "sub_group_to_group_id", None) or range(len(originals))
        groups = [Group(each, groups[owners[i]].lr, groups[0].adaptive) for i, each in enumerate(originals)]
    held = {id(each) for group in groups for each in group.parameters}
    update = Update(groups, [inner], held, leads=id(engine) == _lead_engine, optimizer=inner)
    if inner is outer:
        update.norms = NORM.run(lambda: [tensors.scalar(update.gradient_norm())])
    if engine.fp16_enabled():
        update.loss_scale = getattr(outer, "loss_scale", None) or getattr(outer, "cur_scale", 2.0)
    tracker.before_step(update)
    return update, engine.skipped_steps


def _engine_norm(engine: Any, update: Update) -> list[Any]:
    norm = float("inf") if update.skipped else engine.get_global_grad_norm()
    return [] if norm is None else [tensors.scalar(norm, copy=True)]


def _after_step(engine: Any, update: Update, skipped_before: int) -> None:
    update.skipped = engine.skipped_steps > skipped_before
    update.norms = update.norms or NORM.run(_engine_norm, engine, update)
    tracker.after_step(update)


def _step(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    begun = _STEP.run(_before_step, engine)
    result = call_engine(original, engine, *args, **kwargs)
    if begun:
        _STEP.run(_after_step, engine, *begun)
    return result


def _on_checkpoint(result: Any, load_dir: Any, *_: Any, **__: Any) -> None:
    failure = "" if result[0] else "DeepSpeed found no checkpoint there, and went on"
    send("Load", source="probe", what=str(load_dir), failure=failure, whole=True)


def _load_checkpoint(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Under ZeRO-3, or if the stage is unknown, the module's own state dict may hold only placeholders.
    with loads.unreported(_LOAD.run(lambda: engine.zero_optimization_stage()) in (3, None)):
        result = original(engine, *args, **kwargs)
    _LOAD.run(_on_checkpoint, result, *args, **kwargs)
    return result


def _wrap_engine(module: Any) -> None:
    @functools.cache
    def wrap_training() -> None:
        _STEP.wrap(module, "DeepSpeedEngine.step", call_engine)
        # Every update goes through this, whether the engine, the script or a pipeline's schedule decides on it.
        _STEP.wrap(module, "DeepSpeedEngine._take_model_step", _step)
        _BACKWARD.wrap(module, "DeepSpeedEngine.backward", _backward)

    # Other libraries import DeepSpeed without using it. Such a job should not lose its steps to a failure here.
    _STEP.after(module, "DeepSpeedEngine.__init__", lambda *_, **__: wrap_training())
    loads.HOOK.wrap(module, "DeepSpeedEngine.load_checkpoint", _load_checkpoint)


def _wrap_pipeline(kind: Any) -> None:
    _BACKWARD.wrap(kind, "_exec_backward_pass", _pipeline_backward)
    # The schedule calls what this table holds, and never looks a method up.
    kind._INSTRUCTION_MAP.update({key: getattr(kind, each.__name__) for key, each in kind._INSTRUCTION_MAP.items()})


def _wait_for_pipeline(module: Any) -> None:
    wrap = functools.cache(lambda: _wrap_pipeline(module.PipelineEngine))
    _BACKWARD.after(module, "PipelineEngine.__init__", lambda *_, **__: wrap())


def attach(_: Any) -> None:
    when_imported("deepspeed.runtime.pipe.engine", _wait_for_pipeline)
    when_imported("deepspeed.runtime.engine", _wrap_engine)
