"""Sees what a LightningModule logs, whichever logger it has."""

import re
from typing import Any

from ..hooks import Hook
from ..imports import when_imported
from ..script_metrics import send_logged

_PER_EPOCH = re.compile(r"(^|[/_])(val|valid|validation|test|eval)([/_]|$)|_epoch$")
_BATCH, _EPOCH = Hook("Lightning batch end", "script_metrics"), Hook("Lightning epoch end", "script_metrics")
_step_before_batch = 0


def _on_batch_start(_: Any, connector: Any, *__: Any, **___: Any) -> None:
    global _step_before_batch
    _step_before_batch = connector.trainer.global_step


def _on_batch_end(_: Any, connector: Any, *__: Any) -> None:
    """A batch that only accumulates gradients is left out: it would be numbered as the update before it."""
    trainer, metrics = connector.trainer, connector._callback_metrics
    if trainer.training and trainer.global_step != _step_before_batch:
        per_step = {name: value for name, value in metrics.items() if not _PER_EPOCH.search(name)}
        send_logged(_BATCH, "framework", trainer.global_step, per_step)


def _on_epoch_end(_: Any, connector: Any) -> None:
    trainer, metrics = connector.trainer, connector._callback_metrics
    if trainer.validating or trainer.testing:
        names = [name for name in metrics if _PER_EPOCH.search(name) and not name.startswith("train")]
        send_logged(_EPOCH, "framework", trainer.global_step, {name: metrics[name] for name in names})


def _wrap_connector(module: Any) -> None:
    _BATCH.after(module, "_LoggerConnector.on_batch_start", _on_batch_start)
    _BATCH.after(module, "_LoggerConnector.on_batch_end", _on_batch_end)
    _EPOCH.after(module, "_LoggerConnector.on_epoch_end", _on_epoch_end)


def attach(package: Any) -> None:
    root = "lightning.pytorch" if package.__name__ == "lightning" else package.__name__
    when_imported(f"{root}.trainer.connectors.logger_connector.logger_connector", _wrap_connector)
