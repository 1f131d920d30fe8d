"""Sees what Keras 3's `fit` logs on any backend, and its updates on torch and on JAX."""

from __future__ import annotations

from typing import Any

from .. import job_notes
from ..hooks import STEP_SIGNALS, Hook
from ..imports import when_imported
from ..script_metrics import send_logged
from ..stage import STAGE

_ATTACH = Hook("Keras", *STEP_SIGNALS)
_LOGS = Hook("Keras logs", "script_metrics")


class _Logs:
    """Gives the values that Keras's bar would, at the same steps, but unrounded and whatever `verbose` is."""

    def __init__(self) -> None:
        self._done: int = STAGE["from_step"] or 0
        """The step at the end of the latest epoch."""
        self.step: int | None = None

    def begin_epoch(self, _: Any, callbacks: Any, epoch: int, logs: Any = None) -> None:
        if self.step is None and epoch and (callbacks.params or {}).get("steps"):
            # The run was resumed with `initial_epoch`.
            self._done = epoch * callbacks.params["steps"]

    def count_batch(self, callbacks: Any, batch: int, logs: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        """Returns the batch's step, and the values to send for it."""
        is_first, steps = self.step is None, (callbacks.params or {}).get("steps")
        # With `steps_per_execution`, the last call may claim batches that the epoch does not have.
        self.step = self._done + min(batch + 1, steps or batch + 1)
        running = {"running loss": logs["loss"]} if "loss" in logs else {}
        return self.step, {**logs, **running} if is_first and batch + 1 < (steps or batch + 2) else running

    def end_batch(self, _: Any, callbacks: Any, batch: int, logs: Any = None) -> None:
        send_logged(_LOGS, "framework", *self.count_batch(callbacks, batch, logs or {}))

    def end_epoch(self, _: Any, callbacks: Any, epoch: int, logs: Any = None) -> None:
        if self.step is not None:
            self._done = self.step
            send_logged(_LOGS, "framework", self.step, logs or {})


def _attach_to_torch_backend(keras: Any, backend_optimizers: Any) -> None:
    # This imports torch, which a job on another backend may not have.
    from . import _keras_on_torch

    _keras_on_torch.attach(keras, backend_optimizers)


def _on_save(_: Any, model: Any, filepath: Any, *__: Any, **___: Any) -> None:
    job_notes.note_save(filepath)


def attach(keras: Any) -> None:
    job_notes.note_python()
    logs = _Logs()
    _LOGS.after(keras, "callbacks.CallbackList.on_epoch_begin", logs.begin_epoch)
    if keras.backend.backend() == "jax":
        from . import _keras_on_jax

        _keras_on_jax.attach(keras, logs.count_batch)
        # An epoch's step is wrong once the hook that counts its batches has failed.
        hook = _keras_on_jax.STEP
    else:
        hook = _LOGS
        _LOGS.after(keras, "callbacks.CallbackList.on_train_batch_end", logs.end_batch)
    hook.after(keras, "callbacks.CallbackList.on_epoch_end", logs.end_epoch)
    for name in ("save", "save_weights"):
        job_notes.HOOK.after(keras, f"Model.{name}", _on_save)
    name = "keras.src.backend.torch.optimizers.torch_optimizer"
    when_imported(name, lambda module: _ATTACH.run(_attach_to_torch_backend, keras, module))
