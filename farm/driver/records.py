"""Where a sweep's baselines come from, and where its stages go."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from farm.checks.context import Baseline, Trace
from farm.history.records import Past, StageKey
from farm.plan import Plan
from farm.result import RunResult, StageResult

if TYPE_CHECKING:
    from farm.history.store import History


@dataclass
class Records:
    """Keeps traces in memory only, and judges against the baselines that it is given."""

    baselines: dict[tuple[str, str], Baseline] = field(default_factory=dict)
    traces: dict[tuple[str, str], Trace] = field(default_factory=dict)
    keeps_traces: bool = False

    def durations(self, plan: Plan) -> dict[tuple[str, str], float]:
        return {}

    def past(self, key: StageKey) -> Past:
        return Past(baseline=self.baselines.get((key.job, key.stage), Baseline()))

    def record(
        self, run: RunResult, key: StageKey, stage: StageResult, trace: Trace, packages: dict[str, str], seconds: float
    ) -> None:
        if self.keeps_traces:
            self.traces[key.job, key.stage] = trace


class StoredRecords(Records):
    def __init__(self, history: History, writes: bool) -> None:
        super().__init__()
        self._history, self._writes = history, writes

    def durations(self, plan: Plan) -> dict[tuple[str, str], float]:
        return self._history.durations(plan.name, [(job.name, stage.name) for job in plan.jobs for stage in job.stages])

    def past(self, key: StageKey) -> Past:
        return self._history.past(key)

    def record(
        self, run: RunResult, key: StageKey, stage: StageResult, trace: Trace, packages: dict[str, str], seconds: float
    ) -> None:
        if self._writes:
            self._history.record(run.run, key, stage, trace, packages, seconds)
