"""Sees the updates of Keras 3 on the torch backend. With any other backend, only Keras's log is read."""

from typing import Any

from ..hooks import STEP_SIGNALS, Hook
from ..imports import when_imported

_ATTACH = Hook("Keras", *STEP_SIGNALS)


def _attach_to_torch_backend(keras: Any, backend_optimizers: Any) -> None:
    # This imports torch, which a job on another backend may not have.
    from . import _keras_on_torch

    _keras_on_torch.attach(keras, backend_optimizers)


def attach(keras: Any) -> None:
    name = "keras.src.backend.torch.optimizers.torch_optimizer"
    when_imported(name, lambda module: _ATTACH.run(_attach_to_torch_backend, keras, module))
