"""Where a sweep gets its baselines, and where it records its stages."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from farm.history.records import BaselineLookup, StageKey
from farm.model.context import Baseline, Trace
from farm.model.plan import Plan
from farm.model.result import StageResult
from farm.util.errors import FarmError

if TYPE_CHECKING:
    from farm.history.store import History


@dataclass(kw_only=True)
class BaselineProvider:
    history: "History | None" = None
    writes: bool = False
    baselines: dict[tuple[str, str], Baseline] = field(default_factory=dict)
    """Baselines by job and stage, which are used if there is no `history`."""
    why_missing: dict[str, str] = field(default_factory=dict)
    """By job, what to say if a baseline is required and `baselines` has none."""
    crashed_alike: Callable[[str, StageResult], bool] = lambda job, stage: False
    """True if a crashed stage gave no baseline because it crashed in the same way at the base of a comparison."""
    traces: dict[tuple[str, str], Trace] | None = None
    """If given, each stage's trace is put here, by job and stage."""
    served: list[Baseline] = field(default_factory=list)
    """If `traces` is given, the baselines that stages were judged against are put here."""

    def durations(self, plan: Plan) -> dict[tuple[str, str], float]:
        names = [(job.name, stage.name) for job in plan.jobs for stage in job.stages]
        # They only order the jobs, so a damaged history must not end the sweep here.
        with suppress(FarmError):
            return self.history.durations(plan.name, names) if self.history else {}
        return {}

    def look_up(self, key: StageKey) -> BaselineLookup:
        given = BaselineLookup(baseline=self.baselines.get((key.job, key.stage), Baseline()))
        found = self.history.look_up_baseline(key) if self.history else given
        if self.traces is not None:
            # A trial runs an old commit, which is not to blame for how later ones have drifted.
            found.baseline.trends, found.baseline.costs = {}, {}
            self.served.append(found.baseline)
        return found

    def record(
        self, run: str, key: StageKey, stage: StageResult, trace: Trace, packages: dict[str, str], seconds: float
    ) -> None:
        if self.traces is not None:
            self.traces[key.job, key.stage] = trace
        if self.history and self.writes:
            self.history.record(run, key, stage, trace, packages, seconds)
