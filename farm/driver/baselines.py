"""Where a sweep's baselines come from, and where its stages go."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from farm.history.records import BaselineLookup, StageKey
from farm.model.context import Baseline, Trace
from farm.model.plan import Plan
from farm.model.result import RunResult, StageResult

if TYPE_CHECKING:
    from farm.history.store import History


@dataclass(kw_only=True)
class BaselineProvider:
    history: History | None = None
    writes: bool = False
    baselines: dict[tuple[str, str], Baseline] = field(default_factory=dict)
    """By job and stage, for use without a history."""
    keeps_traces: bool = False
    traces: dict[tuple[str, str], Trace] = field(default_factory=dict)
    served: list[Baseline] = field(default_factory=list)
    """With `keeps_traces`, the baselines that stages were judged against."""

    def durations(self, plan: Plan) -> dict[tuple[str, str], float]:
        names = [(job.name, stage.name) for job in plan.jobs for stage in job.stages]
        return self.history.durations(plan.name, names) if self.history else {}

    def past(self, key: StageKey) -> BaselineLookup:
        past = (
            self.history.past(key)
            if self.history
            else BaselineLookup(baseline=self.baselines.get((key.job, key.stage), Baseline()))
        )
        if self.keeps_traces:
            self.served.append(past.baseline)
        return past

    def record(
        self, run: RunResult, key: StageKey, stage: StageResult, trace: Trace, packages: dict[str, str], seconds: float
    ) -> None:
        if self.keeps_traces:
            self.traces[key.job, key.stage] = trace
        if self.history and self.writes:
            self.history.record(run.run, key, stage, trace, packages, seconds)
