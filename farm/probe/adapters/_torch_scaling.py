"""Sees loss scaling, by torch's GradScaler and by its subclasses, such as FSDP's ShardedGradScaler."""

import functools
from typing import Any

import torch

from .. import loop_calls
from . import _torch_compile
from ._torch_compile import LOOP
from ._torch_loop import publish_first
from ._torch_steps import SCALING, STEP, observer

_PUBLISHED = {
    "scale": (loop_calls.SCALE, 2),
    "get_scale": (loop_calls.GET_SCALE, 1),
    "unscale_": (loop_calls.UNSCALE, 2),
    "step": (loop_calls.SCALER_STEP, 2),
}
_wrapped: set[type] = set()


def _step(original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    finished_before = observer.finished_steps
    result = original(scaler, *args, **kwargs)
    if observer.finished_steps == finished_before:
        _torch_compile.run_untraced(STEP, observer.note_skipped_step, *args, **kwargs)
    return result


def _wrap(kind: type, names: Any) -> None:
    _wrapped.add(kind)
    if "scale" in names:
        SCALING.after(kind, "scale", observer.note_scaling)
    if "step" in names:
        SCALING.wrap(kind, "step", _step)
    for name in _PUBLISHED.keys() & names:
        LOOP.wrap(kind, name, functools.partial(publish_first, *_PUBLISHED[name]))


def _wrap_overrides(base: type, _: Any, scaler: Any, *__: Any, **___: Any) -> None:
    for kind in type(scaler).__mro__:
        if issubclass(kind, base) and kind not in _wrapped:
            _wrap(kind, set(vars(kind)))


def attach() -> None:
    base = torch.amp.GradScaler if hasattr(torch.amp, "GradScaler") else torch.cuda.amp.GradScaler
    _wrap(base, _PUBLISHED.keys())
    SCALING.after(base, "__init__", functools.partial(_wrap_overrides, base))
