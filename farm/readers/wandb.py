"""Reads the history of a W&B run, given as `wandb://ENTITY/PROJECT/RUN`. RUN is its id or its name."""

import os
from collections.abc import Iterator
from typing import Any

from farm.events import Event, Notice
from farm.readers.records import record_event
from farm.util.errors import FarmError, InputError
from farm.util.masking import shorten

_TIMEOUT = 30


def read_wandb_run(address: str, step_name: str | None) -> Iterator[Event]:
    parts = address.removeprefix("wandb://").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{address} is not of the form wandb://ENTITY/PROJECT/RUN")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    try:
        run, notice = _find(wandb.Api(timeout=_TIMEOUT), *parts)
        if notice:
            yield Notice(message=notice)
        if run.state != "finished":
            yield Notice(message=f"the W&B run is {run.state}, so its history may be incomplete")
        # Unlike `history`, this gives every row and not a sample.
        for row in run.scan_history():
            yield from record_event(dict(row), step_name, None)
    except FarmError:
        raise
    except Exception as error:
        raise FarmError(f"cannot read {address}: {shorten(' '.join(str(error).split()), 300)}") from None


def _find(api: Any, entity: str, project: str, wanted: str) -> tuple[Any, str]:
    for field in ("name", "displayName"):
        runs = api.runs(f"{entity}/{project}", filters={field: wanted}, order="-created_at", per_page=2)
        if newest := next(iter(runs), None):
            several = f"{len(runs)} W&B runs are called {wanted!r}; the newest, {newest.id}, was taken"
            return newest, several if len(runs) > 1 else ""
    raise InputError(f"{entity}/{project} has no W&B run with the id or name {wanted!r}")
