"""Sees what a LightningModule logs, whichever logger it has."""

import re
from typing import Any

from ..hooks import Hook
from ..imports import when_imported
from ..script_metrics import send_logged

_PER_EPOCH = re.compile(r"(^|[/_])(val|valid|validation|test|eval)([/_]|$)|_epoch$")
_BATCH, _EPOCH = Hook("Lightning batch end", "script_metrics"), Hook("Lightning epoch end", "script_metrics")
_last_step = -1


def _on_batch_end(_: Any, connector: Any, *__: Any) -> None:
    global _last_step
    trainer, metrics = connector.trainer, connector._callback_metrics
    if trainer.training and trainer.global_step not in (_last_step, 0):
        _last_step = trainer.global_step
        send_logged(_BATCH, "framework", _last_step, {k: v for k, v in metrics.items() if not _PER_EPOCH.search(k)})


def _on_epoch_end(_: Any, connector: Any) -> None:
    trainer, metrics = connector.trainer, connector._callback_metrics
    if trainer.validating or trainer.testing:
        names = [name for name in metrics if _PER_EPOCH.search(name) and not name.startswith("train")]
        send_logged(_EPOCH, "framework", trainer.global_step, {name: metrics[name] for name in names})


def _wrap_connector(module: Any) -> None:
    _BATCH.after(module, "_LoggerConnector.on_batch_end", _on_batch_end)
    _EPOCH.after(module, "_LoggerConnector.on_epoch_end", _on_epoch_end)


def attach(package: Any) -> None:
    root = "lightning.pytorch" if package.__name__ == "lightning" else package.__name__
    when_imported(f"{root}.trainer.connectors.logger_connector.logger_connector", _wrap_connector)
