"""One stage: waits for a crew, tries as often as it may, and settles its result."""

from __future__ import annotations

import asyncio
import json
import shutil
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.backends.ray.worker_group import WorkerGroup
from farm.driver.attempt import StageAttempt
from farm.history.records import BaselineLookup, Provenance, StageKey
from farm.model.context import Context
from farm.model.plan import StagePlan
from farm.model.result import Attempt, StageResult
from farm.model.verdict import Finding, Status, Verdict
from farm.reports.charts import charts_of
from farm.runner.messages import Listing, Outcome, Prepared
from farm.util.errors import FarmError, Lost
from farm.util.excerpts import lines_around

if TYPE_CHECKING:
    from farm.driver.job import JobRun

# The supervisor of a dead runner needs a moment to clear its processes.
_RETRY_PAUSE = 0.5


class StartOver(Exception):
    """The files of the job's earlier stages are gone or spoilt."""


@dataclass
class _Judged:
    verdict: Verdict
    outcome: Outcome
    key: StageKey
    past: BaselineLookup
    packages: dict[str, str]
    seconds: float


class StageRun:
    def __init__(self, job: JobRun, plan: StagePlan, result: StageResult) -> None:
        self._job, self._sweep, self.plan, self.result = job, job.sweep, plan, result
        self._folder = job.sweep.folder.stage(job.plan.name, plan.name)
        self.cancelled = False
        self._waiting: asyncio.Task[WorkerGroup] | None = None
        self._group: WorkerGroup | None = None
        self._attempt: StageAttempt | None = None
        self._losses = self._failures = 0
        self._recorded = False
        self._before: dict[str, Listing] = {}

    def cancel(self) -> None:
        self.cancelled = True
        if self._waiting:
            self._waiting.cancel()
        if self._attempt:
            self._attempt.cancel()

    def reset(self) -> None:
        self.cancelled = bool(self._sweep.cancellation)
        # A failure stands: running it again could turn it green.
        if self.result.status not in ("regressed", "crashed", "error"):
            self.set_status("pending", "its job starts over")

    def give_up(self, message: str) -> None:
        log = lines_around(self._folder.log(), None)
        self.result.findings = [Finding(check="farm", step=self.result.last_step, message=message, log=log)]
        self.set_status("error")

    def set_status(self, status: Status, reason: str = "") -> None:
        if (status, reason) != (self.result.status, self.result.reason):
            self.result.status, self.result.reason = status, reason
            self._sweep.changed(self._job.plan, self.result)

    async def run(self) -> None:
        while not self.cancelled:
            try:
                judged = await self._try()
            except Lost as lost:
                self._end_attempt("error", str(lost))
                self._losses += 1
                if self._losses > self.plan.retries:
                    self.give_up(f"{lost}; gave up after {self._losses} attempts")
                    return
            except (FarmError, OSError) as error:
                self._end_attempt("error", str(error))
                self.give_up(str(error))
                return
            else:
                if judged is None:
                    break
                verdict = judged.verdict
                self._end_attempt(verdict.status, verdict.findings[0].message if verdict.findings else "")
                self._failures += verdict.status in ("regressed", "crashed")
                if verdict.status not in ("regressed", "crashed") or self._failures > self.plan.retry_failures:
                    await self._settle(judged)
                    return
            await self._make_clean()
        self._end_attempt("cancelled", "")
        self.set_status("cancelled", self._sweep.cancellation)

    async def _make_clean(self) -> None:
        job, pool = self._job, self._sweep.cluster.pool
        self.set_status("pending", "it will be tried again")
        await asyncio.sleep(_RETRY_PAUSE)
        await pool.refresh()
        others = [stage.result for stage in job.stages.values() if stage is not self]
        began = self.result.attempt_log[-1].started if self.result.attempt_log else time.time()
        overlapped = any((each.ended or time.time()) > began for other in others for each in other.attempt_log)
        alone = not any(other.attempts for other in others)
        if alone or overlapped or (job.home is not None and job.home not in pool.nodes):
            raise StartOver
        job.spoilt |= self._before

    def _end_attempt(self, status: Status, message: str) -> None:
        if self.result.attempt_log and (last := self.result.attempt_log[-1]).status == "running":
            last.status, last.message, last.ended = status, message, last.ended or time.time()

    async def _acquire(self) -> WorkerGroup | None:
        job = self._job
        async with AsyncExitStack() as stack:
            if job.home is None and not self._sweep.plan.storage:
                await stack.enter_async_context(job.finding_home)
            if self.cancelled:
                return None
            priority = (*job.priority, list(job.stages).index(self.plan.name))
            wait = self._sweep.cluster.pool.acquire(
                job.need(self.plan), priority, lambda why: self.set_status("pending", why)
            )
            self._waiting = asyncio.create_task(wait)
            try:
                await asyncio.wait([self._waiting])
            finally:
                waiting, self._waiting = self._waiting, None
                waiting.cancel()
            if waiting.cancelled():
                return None
            job.home = None if self._sweep.plan.storage else waiting.result().nodes[0]
            return waiting.result()

    async def _try(self) -> _Judged | None:
        group = self._group = await self._acquire()
        if group is None:
            return None
        attempt, judged = None, None
        try:
            self._begin_attempt()
            orders = await self._sweep.orders(self._job, self.plan, self.result.attempts, group, self._folder)
            attempt = self._attempt = StageAttempt(group, orders, self._sweep.cluster.monitor, self._folder)
            self._sweep.watched[attempt.key] = self.result
            if self.cancelled:
                attempt.cancel()
            judged = await self._follow(attempt)
            return judged
        finally:
            self._attempt = None
            if attempt:
                del self._sweep.watched[attempt.key]
                await attempt.close(passed=judged is not None and judged.verdict.status == "passed")
            if self._sweep.options.fail_fast and judged and judged.verdict.status in ("regressed", "crashed"):
                self._fail_fast()
            self._release(reusable=attempt is None or attempt.reusable)

    def _release(self, reusable: bool, at_once: bool = False) -> None:
        group, self._group = self._group, None
        if group:
            self._sweep.cluster.pool.release(group, reusable, at_once)

    def _fail_fast(self) -> None:
        if self._failures >= self.plan.retry_failures:
            self._sweep.cancel(f"--fail-fast, after {self._job.plan.name} failed")

    def _begin_attempt(self) -> None:
        result, path = self.result, self._folder.path
        if result.attempts:
            earlier = [each for each in path.iterdir() if each.is_file()]
            (path / f"attempt-{result.attempts}").mkdir()
            for each in earlier:
                shutil.move(each, path / f"attempt-{result.attempts}")
        path.mkdir(parents=True, exist_ok=True)
        result.attempts += 1
        result.attempt_log.append(Attempt(started=time.time()))
        result.folder = path.relative_to(self._sweep.folder.path).as_posix()
        result.last_step, result.findings, self._before = None, [], {}
        self.set_status("running")

    async def _follow(self, attempt: StageAttempt) -> _Judged | None:
        key = StageKey.of(self._sweep.plan.name, self._job.plan, self.plan, self._hardware(attempt.group))
        preparing = asyncio.create_task(attempt.prepare())
        try:
            past = await self._sweep.in_store(self._sweep.records.past, key)
        except FarmError:
            attempt.cancel()
            raise
        finally:
            prepared = await preparing
        if isinstance(prepared, Outcome):
            await attempt.fetch()
            return self._unprepared(prepared, key)
        if not all(each.clean for each in prepared):
            self._end_attempt("cancelled", "an earlier attempt changed the job's files")
            raise StartOver
        self.result.hardware = key.hardware
        self._note_placement(attempt.group, prepared)
        context = Context(
            stage=self.plan.info,
            baseline=past.baseline,
            original=self._job.traces.get(self.plan.resumes or ""),
            checks=self.plan.checks,
            custom_checks=self._sweep.plan.custom_checks,
        )
        began = time.monotonic()
        outcome = await attempt.run(prepared[0], context)
        seconds = time.monotonic() - began
        if outcome.closed and not self._sweep.options.fail_fast:
            # A stopped stage cannot pass, so its GPUs need not wait for its verdict.
            self.result.attempt_log[-1].ended = time.time()
            self._release(attempt.reusable, at_once=True)
        verdict = await attempt.judge(outcome, context)
        # A hang is what the ranks of a lost node's peers show; any other finding stands.
        if outcome.how in ("lost", "error") and all(finding.stall for finding in verdict.findings):
            raise Lost(outcome.message) if outcome.how == "lost" else FarmError(outcome.message)
        if verdict.status == "passed" and outcome.checkpoint:
            await self._sweep.keep_checkpoint(attempt, self.result, outcome.checkpoint)
        return _Judged(verdict, outcome, key, past, prepared[0].packages, seconds)

    def _unprepared(self, outcome: Outcome, key: StageKey) -> _Judged | None:
        if outcome.how in ("lost", "error"):
            raise Lost(outcome.message) if outcome.how == "lost" else FarmError(outcome.message)
        if outcome.how == "cancelled":
            return None
        verdict = Verdict(status="crashed", findings=[Finding(check="setup", message=outcome.message)])
        return _Judged(verdict, outcome, key, BaselineLookup(), {}, 0)

    def _hardware(self, group: WorkerGroup) -> str:
        if not self.plan.resources.gpus:
            return f"{group.machines[group.nodes[0]]} CPU"
        first = self._sweep.cluster.pool.nodes.get(group.nodes[0])
        return f"{first.accelerator if first and first.accelerator else 'unnamed'} GPU"

    def _note_placement(self, group: WorkerGroup, prepared: list[Prepared]) -> None:
        for node in group.nodes:
            self._job.spoilt.pop(node, None)
        attempt, pool = self.result.attempt_log[-1], self._sweep.cluster.pool
        several = len(pool.nodes) > 1
        attempt.nodes = [each.host + f"/{node[:6]}" * several for each, node in zip(prepared, group.nodes, strict=True)]
        attempt.devices = [each.devices for each in prepared]
        self._before = {node: each.listing for each, node in zip(prepared, group.nodes, strict=True)}
        self._sweep.changed(self._job.plan, self.result)

    async def _settle(self, judged: _Judged) -> None:
        result, verdict, sweep = self.result, judged.verdict, self._sweep
        result.take(verdict)
        result.flaky = verdict.status == "passed" and self._failures > 0
        result.checkpoint = judged.outcome.checkpoint
        self._count_savings(judged)
        for finding in result.findings:
            finding.log = lines_around(self._folder.log(), finding.line)
        if judged.past.reset:
            result.notices.append(f"the baseline starts afresh: {judged.past.reset}")
        if (good := judged.past.last_good) and result.findings:
            now = Provenance(commit=sweep.result.commit, dirty=sweep.result.dirty, packages=judged.packages)
            result.last_good_run, result.last_good_commit = good.run, good.commit
            result.changes = now.changes_since(good)
        verdict.trace.run = sweep.result.run
        if any(stage.resumes == self.plan.name for stage in self._job.plan.stages):
            self._job.traces[self.plan.name] = verdict.trace
        self._job.stored += filter(None, [judged.outcome.stored])
        try:
            await self._keep(judged)
        except (FarmError, OSError) as error:
            self._cannot_vouch(str(error))
        if sweep.options.require_baseline and any(
            c.name == "baseline" and c.status == "learning" for c in result.checks
        ):
            self._cannot_vouch("--require-baseline: the stage has no baseline yet, or the history was lost")
        result.reason = sweep.cancellation if result.status == "cancelled" else ""
        sweep.changed(self._job.plan, result)

    async def _keep(self, judged: _Judged) -> None:
        sweep, verdict = self._sweep, judged.verdict
        if verdict.trace.curves:
            original = self._job.traces.get(self.plan.resumes or "")
            self._folder.charts.write_text(json.dumps(charts_of(verdict, original, judged.past.baseline)))
        # A job that starts over repeats stages that are already on record.
        if verdict.status != "cancelled" and not (self._recorded and verdict.status == "passed"):
            self._recorded = True
            facts = judged.key, self.result, verdict.trace, judged.packages, judged.seconds
            await sweep.in_store(sweep.records.record, sweep.result, *facts)

    def _cannot_vouch(self, message: str) -> None:
        self.result.findings.append(Finding(check="farm", message=message))
        if self.result.status == "passed":
            self.result.status = "error"

    def _count_savings(self, judged: _Judged) -> None:
        result, info = self.result, self.plan.info
        result.stopped_early = judged.outcome.how == "stopped"
        origin = info.from_step or 0
        last = min(info.steps or 2**62, origin + (info.exit_after or 2**62))
        if result.stopped_early and last < 2**62:
            result.steps_saved = max(last - (result.last_step or origin), 0)
            result.gpu_seconds_saved = round(result.steps_saved * judged.verdict.step_seconds * result.gpus, 3)
