"""Runs in a DataLoader's workers, and says what each one's first batches were and which random states made them."""

from __future__ import annotations

import os
from typing import Any

import torch

from ...hooks import Hook, send
from . import generators, hashes

HOOK = Hook("loader workers", "batches")
_BATCHES = 2


class _Worker:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.digests: list[int | None] = []
        self._before: dict[str, tuple[Any, tuple[Any, ...]]] = {}
        self._drawn: dict[str, int] = {}

    def _generators(self, fetcher: Any) -> dict[str, Any]:
        return generators.reachable({type(fetcher.dataset).__name__: fetcher.dataset, "collate_fn": fetcher.collate_fn})

    def before_batch(self, fetcher: Any) -> None:
        if not self.digests:
            self._before = {name: (each, generators.state_of(each)) for name, each in self._generators(fetcher).items()}

    def after_batch(self, fetcher: Any, batch: Any) -> None:
        if not self.digests:
            held = self._generators(fetcher)
            for name, (each, state) in self._before.items():
                if held.get(name) is each and generators.was_drawn_from(state, generators.state_of(each)):
                    self._drawn[name] = generators.checksum(state)
        self.digests.append(hashes.digest(batch))
        info: Any = torch.utils.data.get_worker_info()
        send(
            "WorkerBatches",
            dataset=type(fetcher.dataset).__name__,
            iterable=isinstance(fetcher.dataset, torch.utils.data.IterableDataset),
            seed=info.seed - info.id,
            worker=info.id,
            pid=self.pid,
            digests=self.digests,
            generators=self._drawn,
        )


_workers: dict[int, _Worker] = {}


def _fetch(original: Any, fetcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.utils.data.get_worker_info() is None:
        return original(fetcher, *args, **kwargs)
    worker = _workers.get(os.getpid()) or _workers.setdefault(os.getpid(), _Worker())
    # A dataset may read from a loader of its own.
    if len(worker.digests) >= _BATCHES or fetcher.dataset is not getattr(
        torch.utils.data.get_worker_info(), "dataset", 0
    ):
        return original(fetcher, *args, **kwargs)
    HOOK.run(worker.before_batch, fetcher)
    batch = original(fetcher, *args, **kwargs)
    HOOK.run(worker.after_batch, fetcher, batch)
    return batch


def attach() -> None:
    for kind in ("_MapDatasetFetcher", "_IterableDatasetFetcher"):
        HOOK.wrap(torch.utils.data._utils.fetch, f"{kind}.fetch", _fetch)
