"""The optimizer steps on exactly every Nth micro-batch, except in an epoch's shorter last window."""

from typing import Literal

from pydantic import Field

from farm.checks.base import Check, Settings
from farm.events import Sync
from farm.events.probe import Unstepped
from farm.model.causes import Cause
from farm.model.context import Ending
from farm.series.accumulation import OneRank, SharedPipe
from farm.series.names import Kind
from farm.series.stream import Listener, Series
from farm.util.text import plural


class GradSyncSettings(Settings):
    every: int = Field(ge=1)
    """How many micro-batches make one optimizer step."""
    short_windows: Literal["epoch", "any", "none"] = "epoch"
    """Where a shorter window may come: at equal intervals (`epoch`), anywhere (`any`) or nowhere (`none`)."""


class GradSync(Check[GradSyncSettings]):
    name = "grad_sync"
    settings_model = GradSyncSettings
    needs = ("steps", "backwards", "script_metrics")
    events = (Sync, Unstepped)
    order = 25
    looks_for = "a sync flag such as `sync_gradients=True`, or an optimizer step that the probe could see"

    def start(self) -> None:
        self._ranks: dict[int | None, OneRank | SharedPipe] = {}
        self._followed: list[OneRank] = []

    def follow(self, series: Series) -> Listener | None:
        if series.name == "probe/backwards":
            sizes = _WindowSizes(self, "the optimizer stepped")
            # A micro-batch may take several backward passes, so a logged flag is trusted over this count.
            return lambda step, value: None if self._ranks else sizes.add(int(value), step)
        if series.kind is Kind.SYNC and series.leads:
            flags = OneRank(self.settings.every, _WindowSizes(self, f"{series.name} was true").add)
            self._followed.append(flags)
            return lambda step, value: flags.add(Sync(boundary=bool(value), step=step))
        return None

    def on_event(self, event: Sync | Unstepped) -> None:
        every = self.settings.every
        if isinstance(event, Unstepped):
            if event.backwards > every and not self._ranks and not event.moved:
                step = (self.stage.from_step or 0) + event.update + 1
                message = f"no optimizer step after {event.backwards} micro-batches at step {step}"
                message += f"; expected one every {every}"
                self.fail(message, code="no-optimizer-step", step=step, observed=event.backwards, expected=every)
            return
        if event.rank not in self._ranks:
            sizes = _WindowSizes(self, "gradients were synchronised" + (f" on rank {event.rank}" if event.rank else ""))
            reader = SharedPipe if event.rank is None else OneRank
            self._ranks[event.rank] = reader(every, sizes.add)
        self._ranks[event.rank].add(event)

    def finish(self, ending: Ending) -> None:
        if ending.how == "finished":
            for flags in (*self._ranks.values(), *self._followed):
                flags.close(self.stream.clock.step)


class _WindowSizes:
    """Checks each window's size. A short one is taken for an epoch's end, unless the next epoch ends differently."""

    def __init__(self, check: GradSync, what: str) -> None:
        self._check, self._what = check, what
        self._windows = 0
        self._short: tuple[int, int, int] | None = None
        """The latest short window's number, size and step."""
        self._epoch_windows: int | None = None

    def add(self, size: int, step: int | None) -> None:
        settings = self._check.settings
        self._check.judged += 1
        self._windows += 1
        step = self._windows if step is None else step
        since = self._windows - (self._short[0] if self._short else 0)
        regular = settings.short_windows == "epoch"
        if size > settings.every or (size < settings.every and settings.short_windows == "none"):
            self._fail(size, step, "")
        elif size < settings.every:
            if self._short and since == 1:
                self._fail(size, step, ", and the window before was short too")
            elif regular and self._epoch_windows not in (None, since):
                self._fail(size, step, ", and that is not where an epoch ends")
            elif self._short or self._check.stage.kind == "train":
                self._epoch_windows = since
            self._short = self._windows, size, step
        elif regular and self._short and self._epoch_windows is not None and since >= self._epoch_windows:
            self._fail(self._short[1], self._short[2], ", and no later epoch ends that way")

    def _fail(self, size: int, step: int, why: str) -> None:
        batches = plural(size, "micro-batch").replace("batchs", "batches")
        message = f"{self._what} after {batches} at step {step}{why}; expected every {self._check.settings.every}"
        every, cause = self._check.settings.every, Cause(part="backward", where="gradient accumulation")
        self._check.fail(message, code="wrong-window", step=step, observed=size, expected=every, cause=cause)
