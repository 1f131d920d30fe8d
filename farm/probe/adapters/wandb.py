"""Sees what the job gives to `wandb.log`, and links the stage to the job's own W&B run."""

from typing import Any

from ..hooks import Hook, send
from ..script_metrics import send_logged

_LOG, _INIT = Hook("wandb.log", "script_metrics"), Hook("wandb.init", "script_metrics")


def _on_log(_: Any, run: Any, data: Any = None, step: Any = None, *__: Any, **___: Any) -> None:
    send_logged(_LOG, "wandb", None if step is None else int(step), data or {})


def attach(wandb: Any) -> None:
    linked: set[str] = set()
    wrapped: set[type] = set()

    def on_init(run: Any, *_: Any, **__: Any) -> None:
        if getattr(run, "disabled", False):
            # A disabled run has a `log` of its own, on its class or on itself according to wandb's version.
            if type(run) not in {wandb.sdk.wandb_run.Run, *wrapped} and "log" in vars(type(run)):
                wrapped.add(type(run))
                _LOG.after(type(run), "log", _on_log)
            elif "log" in vars(run):
                _LOG.after(run, "log", lambda result, *args, **kwargs: _on_log(result, run, *args, **kwargs))
            wandb.log = run.log if wandb.run is run else wandb.log
        elif run.id not in linked:
            linked.add(run.id)
            send("Link", name="wandb", url=f"offline run {run.id}" if run.offline else run.url or run.id)

    _LOG.after(wandb, "sdk.wandb_run.Run.log", _on_log)
    _INIT.after(wandb, "init", on_init)
