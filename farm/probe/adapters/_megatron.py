"""Tells the torch adapter what only Megatron's optimizers know: the loss scale, skipped steps and the whole norm."""

from __future__ import annotations

from typing import Any

from .. import tensors
from ..imports import when_imported
from ..training import call_engine
from ._torch_steps import CLIP, SCALING, STEP, observer


def _note_loss(_: Any, optimizer: Any, loss: Any) -> None:
    # Auxiliary losses learn the scale by having a constant scaled.
    if loss.requires_grad:
        observer.note_unscaled_loss(loss)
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


def attach() -> None:
    """`megatron` is a namespace package, whose import runs no code that the probe could wait for."""
    when_imported("megatron.core.optimizer.optimizer", _attach_to_optimizers)
    when_imported("megatron.core.optimizer.cpu_offloading.hybrid_optimizer", _attach_to_offloading)
