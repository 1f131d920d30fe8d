"""One stage: waits for runners, and tries again as often as the suite allows."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import shutil
import time
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from farm.driver.attempt import StageAttempt
from farm.driver.cluster import UNNAMED_GPU, WorkerGroup
from farm.driver.code_state import read_code_state
from farm.driver.comparisons import keep_comparison
from farm.driver.stage_result import JudgedAttempt, add_source_changes, fill_result
from farm.history.records import BaselineLookup, StageKey
from farm.model.context import Context
from farm.model.plan import StagePlan
from farm.model.result import Attempt, StageResult
from farm.model.verdict import Finding, Status, Verdict
from farm.reports.charts import write_charts
from farm.runner.messages import Listing, Outcome, Prepared
from farm.util.disks import NO_ROOM, describe_error
from farm.util.errors import CannotPlace, DiskFull, FarmError, Lost
from farm.util.excerpts import lines_around
from farm.util.text import plural

if TYPE_CHECKING:
    from farm.driver.job import JobRun

log = logging.getLogger(__name__)
# The supervisor of a dead runner needs a moment to end its processes.
_RETRY_PAUSE = 0.5


class StartOver(Exception):
    """The files of the job's earlier stages are gone or changed, so the whole job must run again."""


class StageRun:
    def __init__(self, job: JobRun, plan: StagePlan, result: StageResult) -> None:
        self._job, self._sweep, self.plan, self.result = job, job.sweep, plan, result
        self._pool = job.sweep.cluster.pool
        self._folder = job.sweep.folder.stage(job.plan.name, plan.name)
        self.cancelled = False
        self._waiting: asyncio.Task[WorkerGroup] | None = None
        self._attempt: StageAttempt | None = None
        self._lost_attempts = self._failed_attempts = 0
        self._recorded = False
        self._files_before: dict[str, Listing] = {}

    def _log(self, message: str) -> None:
        # Several revisions' copies of one stage may run at once.
        revision = f" at {(self._sweep.result.commit or '')[:10]}" if self._sweep.plan.copy_of else ""
        log.info("%s / %s%s: %s", self._job.plan.name, self.plan.name, revision, message)

    def cancel(self) -> None:
        self.cancelled = True
        if self._waiting:
            self._waiting.cancel()
        if self._attempt:
            self._attempt.cancel()

    def reset(self) -> None:
        self.cancelled = bool(self._sweep.cancellation)
        # A failure stands, because running the stage again could turn it green.
        if self.result.status not in ("regressed", "crashed", "error"):
            self.set_status("pending", "its job starts over")

    def give_up(self, code: str, message: str) -> None:
        self._log(message)
        self._end_attempt("error", message)
        lines = lines_around(self._folder.log(), None)
        self.result.findings = [
            Finding(check="farm", code=code, step=self.result.last_step, message=message, log=lines)
        ]
        self.set_status("error")

    def set_status(self, status: Status, reason: str = "", announce: bool = True) -> None:
        if (status, reason) != (self.result.status, self.result.reason):
            self.result.status, self.result.reason = status, reason
            self._log(f"{status} ({reason})" if reason else status)
            if announce:
                self._sweep.changed(self._job.plan, self.result)

    async def run(self) -> None:
        while not self.cancelled:
            try:
                judged = await self._try_once()
            except Lost as lost:
                self._end_attempt("error", str(lost))
                self._lost_attempts += 1
                if self._lost_attempts > self.plan.retries:
                    self.give_up("lost", f"{lost}; gave up after {self._lost_attempts} attempts")
                    return
                self._log(f"retry {self._lost_attempts} of {self.plan.retries}, because {lost}")
            except CannotPlace as error:
                self.give_up("cannot-place", str(error))
                return
            except (FarmError, OSError) as error:
                message = describe_error(error, self._sweep.written_folders)
                is_full = isinstance(error, DiskFull) or getattr(error, "errno", None) in NO_ROOM
                self.give_up("disk-full" if is_full else "not-judged", message)
                return
            else:
                if judged is None:
                    break
                verdict = judged.verdict
                self._end_attempt(verdict.status, verdict.findings[0].message if verdict.findings else "")
                self._failed_attempts += judged.failed
                if not judged.failed or self._failed_attempts > self.plan.retry_failures:
                    await self._settle(judged)
                    return
                self._log(
                    f"retry {self._failed_attempts} of the {self.plan.retry_failures} that `retry_failures` allows"
                )
            await self._prepare_retry()
        self._end_attempt("cancelled", "")
        self.set_status("cancelled", self._sweep.cancellation)

    async def _prepare_retry(self) -> None:
        """Arranges for the next attempt not to see this one's files. If they cannot be told apart, raises StartOver."""
        job = self._job
        self.set_status("pending", "it will be tried again")
        await asyncio.sleep(_RETRY_PAUSE)
        await self._pool.refresh()
        others = [stage.result for stage in job.stages.values() if stage is not self]
        began = self.result.attempt_log[-1].started if self.result.attempt_log else time.time()
        overlapped = any((each.ended or time.time()) > began for other in others for each in other.attempt_log)
        is_first = not any(other.attempts for other in others)
        if is_first or overlapped or (job.home is not None and job.home not in self._pool.nodes):
            raise StartOver
        job.roll_back_to |= self._files_before

    def _end_attempt(self, status: Status, message: str) -> None:
        if self.result.attempt_log and (last := self.result.attempt_log[-1]).status == "running":
            last.status, last.message, last.ended = status, message, time.time()
            self._log(f"attempt {self.result.attempts} ends: {status} {message}".rstrip())

    async def _acquire(self) -> WorkerGroup | None:
        """Waits for runners. Returns None if the stage is cancelled first."""
        job = self._job

        def explain(reason: str, unusual: bool) -> None:
            self.set_status("pending", reason, announce=unusual)

        async with AsyncExitStack() as stack:
            if job.home is None and not self._sweep.plan.storage:
                await stack.enter_async_context(job.choosing_home)
            if self.cancelled:
                return None
            priority = (*job.priority, list(job.stages).index(self.plan.name))
            self._waiting = asyncio.create_task(self._pool.acquire(job.request(self.plan), priority, explain))
            try:
                await asyncio.wait([self._waiting])
            finally:
                waiting, self._waiting = self._waiting, None
                waiting.cancel()
            if waiting.cancelled():
                return None
            job.home = None if self._sweep.plan.storage else waiting.result().nodes[0]
            return waiting.result()

    async def _try_once(self) -> JudgedAttempt | None:
        sweep, group = self._sweep, await self._acquire()
        if group is None:
            return None
        attempt, judged = None, None
        try:
            self._begin_attempt()
            specs = await sweep.attempt_specs(self._job, self.plan, self.result.attempts, group, self._folder)
            attempt = self._attempt = StageAttempt(group, specs, sweep.cluster.monitor, self._folder)
            sweep.watched[attempt.key] = self.result
            if self.cancelled:
                attempt.cancel()
            ended = await self._run_and_judge(attempt)
            if ended and (ended.stands_despite_signals or not await sweep.is_evicted()):
                judged = ended
            return judged
        except FarmError:
            if await sweep.is_evicted():
                return None
            raise
        finally:
            self._attempt = None
            if attempt:
                del sweep.watched[attempt.key]
                await attempt.close(passed=judged is not None and judged.verdict.status == "passed")
            # This comes before the release, or a waiting stage would start on the freed GPUs.
            if (
                sweep.options.fail_fast
                and judged
                and judged.failed
                and self._failed_attempts >= self.plan.retry_failures
            ):
                sweep.cancel(f"--fail-fast, after {self._job.plan.name} failed")
            self._pool.release(group, reusable=attempt is None or attempt.reusable)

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
        result.last_step, result.findings, result.warnings, self._files_before = None, [], [], {}
        self.set_status("running", announce=False)

    async def _run_and_judge(self, attempt: StageAttempt) -> JudgedAttempt | None:
        sweep = self._sweep
        key = StageKey.of(sweep.plan.name, self._job.plan, self.plan, self._pool.hardware(attempt.group))
        prepared = await attempt.prepare()
        if isinstance(prepared, Outcome):
            await attempt.fetch()
            judged = _failed_setup(prepared, key)
            if judged and prepared.packages:
                # A new image may be what broke `setup`. Its packages were not listed, so they count as unchanged.
                good = judged.lookup.last_good = (await sweep.in_store(sweep.baselines.look_up, key)).last_good
                judged.packages = (good.packages if good else {}) | prepared.packages
            return judged
        if not all(each.clean for each in prepared):
            self._end_attempt("cancelled", "an earlier attempt changed the job's files")
            raise StartOver
        self.result.hardware = key.hardware
        self._note_placement(attempt.group, prepared)
        lookup = await sweep.in_store(sweep.baselines.look_up, key)
        self._log(f"its baseline on {key.hardware} has {plural(len(lookup.baseline.recent), 'trusted run')}")
        setting = sweep.code, sorted(prepared[0].packages.items()), sorted(self.plan.env.items())
        context = Context(
            stage=self.plan.info,
            baseline=lookup.baseline,
            original=self._job.traces.get(self.plan.resumes or ""),
            checks=self.plan.checks,
            custom_checks=sweep.plan.custom_checks,
            strict=sweep.options.strict,
            has_real_gpus=bool(self.plan.gpus_written) and all(_are_real(each, key.hardware) for each in prepared),
            code=sweep.code and hashlib.sha256(repr(setting).encode()).hexdigest()[:32],
        )
        run = sweep.result
        code = await asyncio.to_thread(read_code_state, run.run, sweep.plan.folder, run.commit, run.dirty)
        began = time.monotonic()
        outcome = await attempt.run(prepared[0], context)
        seconds = time.monotonic() - began
        verdict = await attempt.judge(outcome, context)
        # A lost node or a full disk makes ranks hang or crawl, and cuts reports short. Other findings stand.
        if all(finding.stall or finding.code in ("slow-steps", "unreadable") for finding in verdict.findings):
            _raise_if_unjudged(outcome)
        if outcome.how in ("stopped", "bounded"):
            by = (
                f"the {verdict.findings[0].check} check"
                if outcome.how == "stopped" and verdict.findings
                else "`exit_after`"
            )
            self._log(f"stopped at step {verdict.last_step} by {by}")
        if verdict.status == "passed" and outcome.checkpoint:
            await sweep.keep_checkpoint(attempt, self.result, outcome.checkpoint)
        return JudgedAttempt(verdict, outcome, key, lookup, prepared[0].packages, seconds, code)

    def _note_placement(self, group: WorkerGroup, prepared: list[Prepared]) -> None:
        attempt = self.result.attempt_log[-1]
        for node, each in zip(group.nodes, prepared, strict=True):
            self._job.roll_back_to.pop(node, None)
            self._files_before[node] = each.listing
            attempt.nodes.append(f"{each.host}/{node[:6]}" if len(self._pool.nodes) > 1 else each.host)
            attempt.devices.append(each.devices)
            gpus = f" (GPU ids {', '.join(each.devices)})" if each.devices else ""
            self._log(
                f"attempt {self.result.attempts} is placed on {attempt.nodes[-1]}, with {self.plan.resources}{gpus}"
            )
        self._sweep.changed(self._job.plan, self.result)

    async def _settle(self, judged: JudgedAttempt) -> None:
        """Makes the last attempt's verdict the stage's result, and stores it."""
        result, verdict, sweep = self.result, judged.verdict, self._sweep
        await asyncio.to_thread(add_source_changes, judged, sweep.plan.folder)
        fill_result(result, judged, self.plan.info, sweep.result, self._folder)
        result.flaky = verdict.status == "passed" and self._failed_attempts > 0
        for line in (
            *verdict.series_reasons,
            *(f"warning: {each.message}" for each in verdict.warnings),
            *result.notices,
        ):
            self._log(line)
        verdict.trace.run = sweep.result.run
        if any(stage.resumes == self.plan.name for stage in self._job.plan.stages):
            self._job.traces[self.plan.name] = verdict.trace
        if judged.outcome.stored:
            self._job.stored.append(judged.outcome.stored)
        try:
            await self._store(judged)
        except (FarmError, OSError) as error:
            result.add_error("not-stored", describe_error(error, sweep.written_folders))
        if result.status == "crashed" and sweep.baselines.crashed_alike(job := self._job.plan.name, result):
            result.status = "error"
            result.findings.insert(
                0, Finding(check="farm", code="no-baseline", message=sweep.baselines.why_missing[job])
            )
        elif sweep.options.require_baseline and verdict.no_baseline:
            usual = "--require-baseline: the stage has no baseline yet, or the history was lost"
            result.add_error("no-baseline", sweep.baselines.why_missing.get(self._job.plan.name, usual))
        result.reason = sweep.cancellation if result.status == "cancelled" else ""
        sweep.changed(self._job.plan, result)

    async def _store(self, judged: JudgedAttempt) -> None:
        sweep, verdict = self._sweep, judged.verdict
        write_charts(self._folder, verdict, self._job.traces.get(self.plan.resumes or ""), judged.lookup.baseline)
        await asyncio.to_thread(keep_comparison, self._folder, verdict.trace, verdict.comparison)
        # A job that starts over repeats stages that are already in the history.
        if verdict.status != "cancelled" and not (self._recorded and verdict.status == "passed"):
            self._recorded = True
            stored = judged.key, self.result, verdict.trace, judged.packages, judged.seconds
            await sweep.in_store(sweep.baselines.record, sweep.result.run, *stored)


def _are_real(node: Prepared, hardware: str) -> bool:
    """A node whose driver failed to load has no device files, but its cluster may still name the type of its GPUs."""
    if not node.devices or not node.gpu_files:
        return bool(node.devices) and hardware != UNNAMED_GPU
    return all(not each.isdecimal() or int(each) < node.gpu_files for each in node.devices)


def _raise_if_unjudged(outcome: Outcome) -> None:
    if outcome.how == "lost":
        raise Lost(outcome.message)
    if outcome.how == "error":
        raise {"disk-full": DiskFull, "cannot-place": CannotPlace}.get(outcome.code, FarmError)(outcome.message)


def _failed_setup(outcome: Outcome, key: StageKey) -> JudgedAttempt | None:
    _raise_if_unjudged(outcome)
    if outcome.how == "cancelled":
        return None
    finding = Finding(check="setup", code=outcome.code, observed=outcome.observed, message=outcome.message)
    return JudgedAttempt(Verdict(status="crashed", findings=[finding]), outcome, key, BaselineLookup(), {}, 0)
