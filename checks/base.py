"""The check interface: settings in, events in, findings out. No I/O, and constant work per event."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

from farm.events import Event
from farm.model.context import Context, Ending, StageKind
from farm.model.verdict import Finding
from farm.series.stream import Listener, Series, Stream


class Settings(BaseModel):
    """What stands under a check's name in a suite."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def as_list(written: Any) -> Any:
    """Lets one text stand for a list of one."""
    return [written] if isinstance(written, str) else written


Patterns = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=list[str] | str)]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """`*` stands for any text."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


SettingsT = TypeVar("SettingsT", bound=Settings)


class Check(Generic[SettingsT]):
    """One instance judges one run of one stage. After it fails it hears no more, unless it `keeps_going`."""

    name: ClassVar[str]
    settings_model: ClassVar[type[Settings]] = Settings
    events: ClassVar[tuple[type[Event], ...]] = ()
    """The types that `on_event` gets. `Metrics` here means every rank's and source's, before any series."""
    kinds: ClassVar[tuple[StageKind, ...]] = ("train", "resume")
    """The stages that inherit it, where a job or the suite's `defaults` names it."""
    keeps_going: ClassVar[bool] = False
    order: ClassVar[int] = 50
    """Lower goes first, so that a cause is reported before its symptoms."""
    needs: ClassVar[tuple[str, ...]] = ()
    """What it cannot judge without. `whole-run`: a run that is not cut short, as a bisection's trials are."""
    looks_for: str = "anything to judge"
    """Ends the sentence "never saw ...", for a check that was asked for and judged nothing."""

    def __init__(
        self,
        settings: SettingsT,
        context: Context,
        stream: Stream,
        asked: bool,
        report: Callable[[Finding], None],
    ) -> None:
        self.settings = settings
        self.context = context
        self.stage = context.stage
        self.stream = stream
        self.asked = asked
        """The suite names this check."""
        self.judged = 0
        """How many values it has judged. At the end, zero fails if it was asked for and is `not run` if not."""
        self.learning = False
        """It has too little history to judge."""
        self.note = ""
        """One line to show beside its status."""
        self.failed = False
        self._report = report
        self.start()

    @classmethod
    def on_by_default(cls, context: Context) -> bool:
        return False

    @classmethod
    def signature(cls, finding: Finding) -> object:
        """Two findings of this check show the same fault if this is equal for both. `farm bisect` asks."""
        return finding.series or finding.stall

    def start(self) -> None:
        """Sets up the running state."""

    def follow(self, series: Series) -> Listener | None:
        """Returns what to call with each `(step, value)` of a new series, or None to ignore it.

        Values may be NaN or infinite, and steps may repeat or fall. A name can be offered again near its
        start, when a better source gives it or it stops leading: forget what was kept for it.
        """
        return None

    def on_event(self, event: Any) -> None:
        """Gets each event of the types in `events`."""

    def finish(self, ending: Ending) -> None:
        """Judges what only the end can show. Most should fail only if `ending.complete`."""

    def remember(self) -> Any:
        """Strict JSON for later runs, which find it in `Trace.facts` under this check's name."""
        return None

    def chart(self) -> dict[str, dict[str, list[float]]]:
        """For reports: by series, lists `steps`, `low` and `high` that show what was expected."""
        return {}

    def fail(
        self,
        message: str,
        *,
        step: int | None = None,
        series: str | None = None,
        detail: str = "",
        stall: bool = False,
    ) -> None:
        """Reports a regression, which stops the stage. Give the step, the value and what was expected."""
        if self.keeps_going or not self.failed:
            self.failed = True
            self._report(
                Finding(check=self.name, step=step, message=message, series=series, detail=detail, stall=stall)
            )
