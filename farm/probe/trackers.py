"""Sees what Trainer, Lightning and `wandb.log` are given: with its step, and before any rounding."""

from __future__ import annotations

import re
import sys
from typing import Any

from .. import channel
from .guard import after, send

_NOT_PER_STEP = re.compile(r"(^|[/_])(val|valid|validation|test|eval)([/_]|$)|_epoch$")


def _tell(source: str, step: int | None, logged: dict[Any, Any]) -> None:
    if "torch" not in sys.modules:
        send("Metrics", source=source, step=step, values=channel.numbers(logged))
        return
    from . import tensors

    on_device = {str(name): value for name, value in logged.items() if getattr(value, "is_cuda", False)}
    values = channel.numbers({name: value for name, value in logged.items() if str(name) not in on_device})
    on_device = {name: tensors.local(value) for name, value in on_device.items() if value.numel() == 1}
    if values or on_device:
        tensors.later(
            list(on_device.values()),
            lambda found: send("Metrics", source=source, step=step, values={**values, **dict(zip(on_device, found))}),
        )


def attach_trainer(module: Any) -> None:
    def logged(_: Any, handler: Any, args: Any, state: Any, control: Any, logs: Any, **__: Any) -> None:
        if state.is_world_process_zero:
            _tell("framework", state.global_step, logs)

    after(module.CallbackHandler, "on_log", logged)


def attach_lightning(module: Any) -> None:
    told = [-1]

    def batch_ended(_: Any, connector: Any, *__: Any) -> None:
        trainer = connector.trainer
        if trainer.training and trainer.global_step not in (told[0], 0):
            told[0] = trainer.global_step
            metrics = connector._callback_metrics
            _tell("framework", told[0], {name: metrics[name] for name in metrics if not _NOT_PER_STEP.search(name)})

    def epoch_ended(_: Any, connector: Any) -> None:
        trainer, metrics = connector.trainer, connector._callback_metrics
        if trainer.validating or trainer.testing:
            names = [name for name in metrics if _NOT_PER_STEP.search(name) and not name.startswith("train")]
            _tell("framework", trainer.global_step, {name: metrics[name] for name in names})

    after(module._LoggerConnector, "on_batch_end", batch_ended)
    after(module._LoggerConnector, "on_epoch_end", epoch_ended)


def attach_wandb(wandb: Any) -> None:
    linked: set[str] = set()

    def logged(_: Any, run: Any, data: Any = None, step: Any = None, *__: Any, **___: Any) -> None:
        _tell("wandb", None if step is None else int(step), data or {})

    def started(run: Any, *_: Any, **__: Any) -> None:
        if getattr(run, "disabled", False):
            # A disabled run has a `log` of its own, which does nothing.
            if type(run) not in wrapped and "log" in vars(type(run)):
                wrapped.append(type(run))
                after(type(run), "log", logged)
            elif "log" in vars(run):
                after(run, "log", lambda result, *given, **named: logged(result, run, *given, **named))
            wandb.log = run.log if wandb.run is run else wandb.log
        elif run.id not in linked:
            linked.add(run.id)
            send("Link", name="wandb", url=f"offline run {run.id}" if run.offline else run.url or run.id)

    wrapped = [wandb.sdk.wandb_run.Run]
    after(wrapped[0], "log", logged)
    after(wandb, "init", started)
