"""A run from start to end: its folder, its row in the history, and its reports."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from farm.driver.baselines import BaselineProvider
from farm.driver.cluster import Cluster
from farm.driver.dead_runs import end_dead_run, end_dead_runs, ended_if_killed, heartbeat
from farm.driver.folder_lock import own_folder
from farm.driver.options import Options
from farm.driver.reruns import keep_jobs
from farm.driver.secrets import hide_secrets
from farm.driver.sweep import Sweep
from farm.model.paths import RunFolder, farm_home, slug, write_atomically
from farm.model.plan import Plan, StagePlan
from farm.model.result import JobResult, RunResult, StageResult, new_run_id
from farm.reports.publisher import Publisher
from farm.util.disks import describe_error, reserved_room
from farm.util.errors import FarmError
from farm.util.git import commit_of
from farm.util.log_file import logging_to
from farm.util.masking import KNOWN

if TYPE_CHECKING:
    from farm.history.store import History

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25


def pending_result(plan: Plan, run: str | None = None) -> RunResult:
    def pending(stage: StagePlan) -> StageResult:
        gpus = stage.resources.gpus * stage.resources.nodes
        return StageResult(name=stage.name, kind=stage.info.kind, steps=stage.info.steps, gpus=gpus)

    jobs = [JobResult(name=job.name, stages=list(map(pending, job.stages))) for job in plan.jobs]
    result = RunResult(run=run or new_run_id(), suite=plan.name, notices=list(plan.warnings), jobs=jobs)
    if plan.path:
        result.suite_path = os.path.relpath(plan.path) if plan.path.is_relative_to(Path.cwd()) else str(plan.path)
    return result


@dataclass
class Run:
    plan: Plan
    options: Options
    folder: RunFolder
    result: RunResult
    publisher: Publisher

    async def sweep(self, cluster: Cluster, baselines: BaselineProvider) -> None:
        sweep = Sweep(cluster, self.plan, self.options, self.folder, self.result, baselines, self.publisher.observers)
        group = _ConcurrencyGroup(cluster, self.plan.concurrency, self.result.run) if self.plan.concurrency else None
        with self.stoppable(group), self.options.interruption.calling(sweep.cancel):
            await sweep.run()
        self.result.interrupted = bool(self.options.interruption.reason)
        self.result.update_status()

    @contextmanager
    def stoppable(self, group: "_ConcurrencyGroup | None" = None) -> Iterator[None]:
        """While the block runs, `farm stop` interrupts the run, and so does a newer run of the group."""
        watching = asyncio.create_task(self._watch_for_stop_requests(group))
        try:
            yield
        finally:
            watching.cancel()

    async def _watch_for_stop_requests(self, group: "_ConcurrencyGroup | None") -> None:
        interruption = self.options.interruption
        while not interruption.reason:
            await asyncio.sleep(_POLL_SECONDS)
            if any(file and file.exists() for file in (self.folder.stop_request, self.options.stop_request)):
                interruption.request("stopped by `farm stop`")
            elif group and (successor := await asyncio.to_thread(group.successor)):
                interruption.request(f"superseded by run {successor}")


class _ConcurrencyGroup:
    """Each run writes its id under the farm's home and in the cluster, so an older run sees that a newer one began."""

    def __init__(self, cluster: Cluster, name: str, run: str) -> None:
        self._cluster, self._key, self._run = cluster, f"concurrency/{name}", run
        self._file = farm_home() / "concurrency" / slug(name)
        self._file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._file, run.encode())
        cluster.set_value(self._key, run)

    def successor(self) -> str | None:
        newest = [self._cluster.get_value(self._key)]
        with suppress(OSError):
            newest.append(self._file.read_text())
        return next((run for run in newest if run and run != self._run), None)


@contextmanager
def _taking_over(folder: RunFolder, result: RunResult, plan: Plan, options: Options) -> Iterator[None]:
    with own_folder(folder, result.run, plan.kept_jobs, options.allocation.job if options.allocation else ""):
        keep_jobs(result, folder, plan.kept_jobs)
        yield


@contextmanager
def open_run(plan: Plan, options: Options, history: "History | None") -> Iterator[Run]:
    """However the block ends, the run is left with a final status and its reports."""
    hide_secrets(plan, options)
    result = pending_result(plan, options.run_id)
    result.commit, result.dirty = (options.commit, options.dirty) if options.commit else commit_of(plan.folder)
    result.recorded = history is not None and options.record
    folder = RunFolder.for_run(result.run, options.out)
    # A submitted run's folder is new, but may hold its own first result, with the kept jobs.
    if not (options.run_id or options.stop_request):
        end_dead_run(folder, history.url if history else None)
    if history:
        end_dead_runs(history)
    with (
        _taking_over(folder, result, plan, options),
        ended_if_killed(folder, history),
        logging_to(folder.log),
        Publisher(plan, folder, result, history, options.display) as publisher,
    ):
        log.info("run %s of %s begins, at commit %s", result.run, plan.name, result.commit or "unknown")
        try:
            if history and result.recorded:
                history.start_run(result)
            # A job may fill the disk, and the reports must still be able to say so.
            with (
                reserved_room(folder.path),
                heartbeat(history, result.run) if history and result.recorded else nullcontext(),
            ):
                yield Run(plan, options, folder, result, publisher)
        except KeyboardInterrupt:
            result.interrupted = True
            raise
        except Exception as error:
            # Slurm's signal ends Ray too, so whatever failed meanwhile is not the cause.
            if options.allocation and (options.interruption.reason or options.allocation.why_ending()):
                result.interrupted = True
                raise KeyboardInterrupt from error
            said = describe_error(error, {"the run folder": folder.path})
            reason = said if isinstance(error, FarmError | OSError) else f"internal error: {error!r}"
            log.info("the run cannot go on: %s", reason)
            result.close_unfinished("error", KNOWN.text(reason))
            raise
        finally:
            if result.interrupted and options.allocation and (why := options.allocation.why_ending()):
                result.notices.append(f"the run did not finish: {why}")
            result.close_unfinished("cancelled" if result.interrupted else "error", "the run ended before it")
            result.ended = time.time()
            result.update_status()
            log.info("run %s ends: %s", result.run, result.status)
            if history and result.recorded:
                try:
                    history.finish_run(result)
                except FarmError as error:
                    # The verdicts stand. The next run finds this one's result.json, and stores its end.
                    result.notices.append(f"the run's end is not in the history yet: {error}")
