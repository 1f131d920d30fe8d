"""Tells the torch adapter what only Megatron knows: the loss and its scale, skipped steps and the norm."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import tensors
from ..imports import when_imported
from ..training import LOSS, call_engine
from ._torch_steps import CLIP, SCALING, STEP, observer

_freed_losses = WeakIdKeyDictionary()


def _keep_loss(output: Any, *_: Any, **__: Any) -> None:
    if torch.is_tensor(output) and output.numel() == 1:
        _freed_losses.setdefault(output, output.detach())


def _deallocate(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pipeline frees each stage's output before its backward pass, and the last stage's is the loss."""
    LOSS.run(_keep_loss, *args, **kwargs)
    return original(*args, **kwargs)


def _note_loss(_: Any, optimizer: Any, loss: Any) -> None:
    # Auxiliary losses learn the scale by having a constant scaled.
    if loss.requires_grad:
        observer.note_unscaled_loss(_freed_losses.get(loss, loss))
        _note_scale(optimizer)


def _first_of(optimizer: Any) -> Any:
    """Dense and expert parameters each have an optimizer, and the two are chained."""
    chained = getattr(optimizer, "chained_optimizers", [optimizer])
    return next((each for each in chained if each.optimizer is not None), None)


def _note_scale(optimizer: Any) -> None:
    scaler = getattr(_first_of(optimizer), "grad_scaler", None)
    if scaler is not None:
        observer.note_loss_scale(tensors.scalar(scaler.scale, copy=True))


def _note_result(optimizer: Any, result: Any) -> None:
    if not result[0] and (first := _first_of(optimizer)) is not None:
        observer.note_skipped_step(first.optimizer)


def _step(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Only the last stage of a pipeline has scaled a loss.
    SCALING.run(_note_scale, optimizer)
    finished_before = observer.finished_steps
    result = original(optimizer, *args, **kwargs)
    if observer.finished_steps == finished_before:
        STEP.run(_note_result, optimizer, result)
    return result


def _note_norm(_: Any, parameters: Any, max_norm: Any, total_norm: Any, *__: Any, **___: Any) -> None:
    observer.traced_norm = total_norm


def _attach_to_optimizers(module: Any) -> None:
    SCALING.after(module, "MegatronOptimizer.scale_loss", _note_loss)
    for name in ("MixedPrecisionOptimizer", "ChainedOptimizer"):
        SCALING.wrap(module, f"{name}.step", _step)
    CLIP.after(module, "clip_grad_by_total_norm_fp32", _note_norm)


def _attach_to_offloading(module: Any) -> None:
    # It makes the optimizer's state for a load by stepping on random gradients, which could pass for an update.
    STEP.wrap(module, "HybridDeviceOptimizer.dummy_step", call_engine)


def _attach_to_schedules(module: Any) -> None:
    LOSS.wrap(module, "deallocate_output_tensor", _deallocate)


def attach() -> None:
    """`megatron` is a namespace package, whose import runs no code that the probe could wait for."""
    when_imported("megatron.core.pipeline_parallel.schedules", _attach_to_schedules)
    when_imported("megatron.core.optimizer.optimizer", _attach_to_optimizers)
    when_imported("megatron.core.optimizer.cpu_offloading.hybrid_optimizer", _attach_to_offloading)
