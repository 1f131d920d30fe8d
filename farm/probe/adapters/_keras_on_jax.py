"""Reports the updates of Keras on JAX. The step is compiled, so this looks at the state between steps."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ... import channel
from .. import saves
from ..hooks import STEP_SIGNALS, Hook, send
from ..stage import STAGE, enable_stack_dumps
from . import _keras_state

STEP = Hook("Keras step", *STEP_SIGNALS, "script_metrics")
_WEIGHTS = Hook("parameter watch", "parameters")
_FINGERPRINTS = Hook("fingerprints", "fingerprints")
_RATES_AT_ONCE, _MAX_SAVES = 1024, 32


class _Rates:
    """The learning rate at each batch of one `fit`, without waiting for the device at each."""

    def __init__(self, model: Any) -> None:
        self._model, self._optimizer = model, getattr(model.optimizer, "inner_optimizer", model.optimizer)
        self._first = int(self._optimizer._iterations.value)
        self._start, self._rates = 0, np.empty(0)
        self._schedule: Any = None

    def at(self, batch: int) -> float:
        rate = self._optimizer._learning_rate
        if hasattr(rate, "assign") or not hasattr(rate, "get_config"):
            # A callback can change the rate only after it has had the state written back to the variables.
            if self._model._jax_state_synced or not self._rates.size:
                self._rates = np.asarray([float(np.asarray(self._optimizer.learning_rate))])
            return float(self._rates[0])
        if self._model.run_eagerly or not self._model.jit_compile:
            return float(rate(self._first + batch))
        if batch >= self._start + self._rates.size:
            self._schedule = self._schedule or jax.jit(jax.vmap(rate))
            steps = np.arange(_RATES_AT_ONCE, dtype=np.int32) + self._first + batch
            self._start, self._rates = batch, np.asarray(self._schedule(steps))
        return float(self._rates[batch - self._start])


class _Fits:
    def __init__(self, keras: Any, count_batch: Callable[..., tuple[int, dict[str, Any]]]) -> None:
        self._keras, self._count_batch = keras, count_batch
        self._model: Any = None
        self._pending: deque[tuple[int, dict[str, Any], int, tuple[int, float] | None]] = deque()
        self._updates = self._batches = self._in_epoch = self._saves = 0
        self._mean, self._counted, self._lr = 0.0, 0, 0.0
        self._losses: list[float] = []
        self._weights = _keras_state.WeightWatch()
        self._origin: int = STAGE["from_step"] or 0
        self._wanted = {step + offset for step in STAGE["resumed_at"] for offset in (-1, 0, 1)}
        self._wanted |= {self._origin} if STAGE["resumes"] or STAGE["is_resumed"] else set()
        self._labels: list[int] | None = None
        self._is_fitting = False

    def begin(self, _: Any, callbacks: Any, logs: Any = None) -> None:
        model = callbacks._model
        # A loop of the script's own may call the callbacks too.
        self._model = model if getattr(model, "train_function", None) and model.optimizer else None
        if self._model is not None:
            enable_stack_dumps()
            self._is_fitting, self._batches, self._rates = True, 0, _Rates(model)
            self._window = getattr(model.optimizer, "inner_optimizer", model.optimizer).gradient_accumulation_steps or 1
            self._is_standard = type(model).train_step is self._keras.Model.train_step
            _WEIGHTS.run(self._weights.begin, model, self._is_standard)

    def begin_batch(self, _: Any, callbacks: Any, batch: int, logs: Any = None) -> None:
        self._in_epoch = batch
        if self._model is not None:
            self._lr = self._rates.at(self._batches)
            if self._labels is not None or self._origin + self._updates in self._wanted:
                _FINGERPRINTS.run(self._send_fingerprint, self._lr)

    def end_batch(self, _: Any, callbacks: Any, batch: int, logs: Any = None) -> None:
        step, values = self._count_batch(callbacks, batch, logs or {})
        end = min(batch + 1, (callbacks.params or {}).get("steps") or batch + 1)
        update = None
        if self._model is not None:
            before, self._batches = self._batches, self._batches + end - self._in_epoch
            if made := self._batches // self._window - before // self._window:
                self._updates += made
                update = self._updates, self._lr
                self._weights.count(made, self._lr)
        self._pending.append((step, values, end, update))
        if update and self._weights.is_due:
            self.flush()
            _WEIGHTS.run(self._weights.report, self._updates)
        while self._pending and all(map(_is_ready, self._pending[0][1].values())):
            self._send(*self._pending.popleft())

    def flush(self, *_: Any, **__: Any) -> None:
        while self._pending:
            self._send(*self._pending.popleft())

    def _send(self, step: int, logged: dict[str, Any], batches: int, update: tuple[int, float] | None) -> None:
        values = channel.numbers(logged)
        if (mean := values.get("running loss")) is not None and self._model is not None:
            # Keras logs the mean since the epoch began. A step of the script's own may log anything.
            before = self._counted if self._is_standard and batches > self._counted and math.isfinite(mean) else 0
            self._losses.append((batches * mean - before * self._mean) / (batches - before))
            self._mean, self._counted = mean, batches
        if update:
            loss = {"loss": sum(self._losses) / len(self._losses)} if self._losses else {}
            send("Metrics", source="probe", step=update[0], values={"lr": update[1], **loss})
            self._losses = []
        send("Metrics", source="framework", step=step, values=values)

    def end(self, *_: Any, **__: Any) -> None:
        self.flush()
        if self._model is not None:
            self._is_fitting = False
            _WEIGHTS.run(self._weights.report, self._updates, is_last=True)
            if STAGE["is_resumed"]:
                _FINGERPRINTS.run(self._send_fingerprint, None)

    def note_save(self, _: Any, model: Any, filepath: Any, *__: Any, **___: Any) -> None:
        if self._updates and STAGE["is_resumed"] and self._model is not None and self._saves < _MAX_SAVES:
            self._saves += 1
            self._labels = (self._labels or []) + saves.labels_of(None, filepath)
            if not self._is_fitting:
                self._send_fingerprint(None)

    def _send_fingerprint(self, lr: float | None) -> None:
        step, labels, self._labels = self._origin + self._updates, self._labels, None
        self._wanted.discard(step)
        send("Fingerprint", step=step, lr=lr, labels=labels, **_keras_state.fingerprint(self._model, lr is not None))


def _is_ready(value: Any) -> bool:
    return not isinstance(value, jax.Array) or bool(value.is_ready())


def attach(keras: Any, count_batch: Callable[..., tuple[int, dict[str, Any]]]) -> None:
    fits = _Fits(keras, count_batch)
    moments: dict[str, Callable[..., None]] = {
        "train_begin": fits.begin, "train_batch_begin": fits.begin_batch, "train_batch_end": fits.end_batch,
        "epoch_end": fits.flush, "train_end": fits.end,
    }  # fmt: skip
    for moment, observe in moments.items():
        STEP.after(keras, f"callbacks.CallbackList.on_{moment}", observe)
    for name in ("save", "save_weights"):
        _FINGERPRINTS.after(keras, f"Model.{name}", fits.note_save)
