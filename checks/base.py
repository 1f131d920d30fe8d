"""The base class of every check. A check does no I/O, and a constant amount of work for each event."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Generic, Literal, TypedDict, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict
from typing_extensions import Unpack

from farm.events import Event
from farm.model.context import Context, Ending, StageKind
from farm.model.verdict import Cause, Finding
from farm.series.stream import Listener, Series, Stream

Requirement = Literal[
    "whole-run", "past-runs", "steps", "loss", "grad_norm", "backwards", "memory", "parameters", "replicas", "loads",
    "fingerprints", "saves", "script_metrics", "modules", "batches", "loop", "midway", "quiet-machine",
    "held_state", "replica_buffers",
]  # fmt: skip
Reporter = Callable[[Finding, bool], bool]
"""Takes a finding and whether it is a warning, and returns True if it fails the stage."""
_MAX_WARNINGS = 20


class Settings(BaseModel):
    """What the suite writes under a check's name."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, use_attribute_docstrings=True)


def as_list(written: Any) -> Any:
    """Accepts one string in place of a list of strings."""
    return [written] if isinstance(written, str) else written


Patterns = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=list[str] | str)]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """True if the name matches one of the patterns, in which `*` stands for any text."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class FindingFields(TypedDict, total=False):
    step: int | None
    series: str | None
    observed: Any
    expected: Any
    detail: str
    stall: bool
    cause: Cause | None


@dataclass(frozen=True)
class ArtifactRequest:
    """Asks for the stage's checkpoint or outputs to be read when it ends, and compared with the references."""

    what: Literal["checkpoint", "outputs"]
    references: list[str]
    tolerance: float
    repeat: bool = False


SettingsT = TypeVar("SettingsT", bound=Settings)


class Check(Generic[SettingsT]):
    """Judges one run of one stage. After its first failure it gets no more events, unless it `keeps_going`."""

    name: ClassVar[str]
    settings_model: ClassVar[type[Settings]] = Settings
    list_setting: ClassVar[str | None] = None
    """A list that the suite may write in place of all the settings. A stage's list adds to the inherited ones."""
    events: ClassVar[tuple[type[Event], ...]] = ()
    """The types that `on_event` gets. `Metrics` events come from every rank and source."""
    kinds: ClassVar[tuple[StageKind, ...]] = ("train", "resume")
    """The kinds of stage that inherit the check when a job or the suite's `defaults` names it."""
    default_kinds: ClassVar[tuple[StageKind, ...]] = ()
    """The kinds of stage that run the check even if the suite does not name it."""
    keeps_going: ClassVar[bool] = False
    order: ClassVar[int] = 50
    """Checks with a lower order run first, so that a cause is reported before its symptoms."""
    needs: ClassVar[tuple[Requirement, ...]] = ("steps", "script_metrics")
    """The probe's signals that it reads, and any of these:

    - `whole-run`: it cannot judge a run that is cut short, so `farm bisect` turns it off in short trials.
    - `past-runs`: while it is learning, the stage counts as having no baseline.
    - `quiet-machine`: other work on the node can change its verdict, so `farm bisect` repeats trials.
    """
    history_codes: ClassVar[tuple[str, ...]] = ()
    """Patterns for the codes that come from a comparison with past runs. `farm accept` waives none of these,
    because it gives the comparison a new level."""
    nan_codes: ClassVar[tuple[str, ...]] = ("not-finite",)
    """Patterns for the codes that mean a NaN. A stage with such a finding cannot be accepted."""
    consequences: ClassVar[dict[str, tuple[str, ...]]] = {}
    """For a code, the codes that the same fault leads to if the stage is not stopped. One waiver covers them all."""
    cause_parts: ClassVar[tuple[str, ...] | None] = None
    """The parts of training in which a difference from trusted runs could explain its findings. None means all."""
    judges_cost: ClassVar[bool] = False
    """True if it judges time or memory, which a change can cost although it leaves every number as it was."""
    awaits_checkpoint: bool = False
    """True if the stage should run on after a finding of `baseline`, since its checkpoint will show the cause."""
    looks_for: str = "anything to judge"
    """Ends the sentence "the stage never gave ...", for a check that the suite names and that judged nothing."""

    def __init__(self, settings: SettingsT, context: Context, stream: Stream, asked: bool, report: Reporter) -> None:
        self.settings, self.context, self.stage, self.stream = settings, context, context.stage, stream
        self.asked = asked
        """True if the suite names this check."""
        self.judged = 0
        """How many values it has judged. With none, it fails if the suite names it, and is `not run` otherwise."""
        self.learning = False
        """True if it has too few past runs to judge."""
        self.note = ""
        """One line to show beside its status."""
        self.untrusted = ""
        """Why the run must not join the baseline even if it passes."""
        self.unjudged = ""
        """What a failed hook kept it from judging. A stage that would have passed then ends in an error."""
        self.failed = False
        self.__report = report
        self.__warned: set[tuple[str, str]] = set()
        self.start()

    @classmethod
    def on_by_default(cls, context: Context) -> bool:
        return context.stage.kind in cls.default_kinds

    @classmethod
    def signature(cls, finding: Finding) -> object:
        """`farm bisect` takes two findings of this check for the same fault if their signatures are equal."""
        return finding.series or finding.stall

    @classmethod
    def limits_of(cls, finding: Finding) -> list[float]:
        """The numbers that the observed value was held to. A waiver measures from them how bad a finding is."""
        expected = finding.expected if isinstance(finding.expected, list) else [finding.expected]
        return [each for each in expected if isinstance(each, int | float)]

    @classmethod
    def series_named_in(cls, settings: SettingsT) -> dict[str, str]:
        """Series that the settings choose for the whole stage, in the form of the suite's `series` key."""
        return {}

    @classmethod
    def artifact_request(cls, settings: SettingsT) -> ArtifactRequest | None:
        """The files that must be read for this check. What they hold arrives as events."""
        return None

    def start(self) -> None:
        """Sets up the running state."""

    def follow(self, series: Series) -> Listener | None:
        """Returns what to call with each `(step, value)` of a new series, or None to ignore it.

        Values may be NaN or infinite, and steps may repeat or fall. A name is offered again if a better source
        gives it, or if it stops leading, within its first few values. Forget what was kept for it then.
        """
        return None

    def on_event(self, event: Any) -> None:
        """Gets each event of the types in `events`."""

    def needs_more_steps(self) -> bool:
        """True if the trial of `farm init` should go on, because a run of this length is too short to judge."""
        return False

    def concerns_this_stage(self) -> bool:
        """False leaves the check out of the stage's results, as for `reward` in a supervised run."""
        return True

    def finish(self, ending: Ending) -> None:
        """Judges what only the end can show. Most checks should fail here only if `ending.complete`."""

    def remember(self) -> Any:
        """Returns strict JSON for later runs, which find it in `Trace.facts` under this check's name."""
        return None

    def chart(self) -> dict[str, dict[str, list[float]]]:
        """Returns the expected range of each series for reports to draw, as the lists `steps`, `low` and `high`."""
        return {}

    def fail(self, message: str, *, code: str = "failed", **fields: Unpack[FindingFields]) -> None:
        """Reports a regression, which stops the stage. The message gives the step, the value and what was expected."""
        if self.keeps_going or not self.failed:
            self.failed |= self.__report(Finding(check=self.name, code=code, message=message, **fields), False)

    def warn(self, message: str, *, code: str = "warning", **fields: Unpack[FindingFields]) -> None:
        """Reports something suspicious, once for each code and series. It fails the stage only under `--strict`."""
        key = str(code), str(fields.get("series"))
        if key not in self.__warned and len(self.__warned) < _MAX_WARNINGS:
            self.__warned.add(key)
            self.failed |= self.__report(Finding(check=self.name, code=code, message=message, **fields), True)
