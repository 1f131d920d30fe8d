"""A run from start to end: its folder, its record in history, and its reports."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from farm.backends.ray.session import Interruption, expect_secrets, in_session
from farm.driver.baselines import BaselineProvider
from farm.driver.folder_lock import Concurrency, own_folder
from farm.driver.options import Options
from farm.model.paths import RunFolder
from farm.model.plan import Plan
from farm.model.result import JobResult, RunResult, StageResult, new_run_id
from farm.reports.publisher import Publisher
from farm.util.errors import FarmError
from farm.util.git import commit_of

if TYPE_CHECKING:
    from farm.backends.ray.cluster import Cluster
    from farm.history.store import History

_POLL_SECONDS = 0.25


def pending_result(plan: Plan, run: str | None = None) -> RunResult:
    jobs = [
        JobResult(
            name=job.name,
            stages=[
                StageResult(
                    name=stage.name,
                    kind=stage.info.kind,
                    steps=stage.info.steps,
                    gpus=stage.resources.gpus * stage.resources.nodes,
                )
                for stage in job.stages
            ],
        )
        for job in plan.jobs
    ]
    near = plan.path and plan.path.is_relative_to(Path.cwd())
    path = (os.path.relpath(plan.path) if near else str(plan.path)) if plan.path else None
    return RunResult(run=run or new_run_id(), suite=plan.name, suite_path=path, notices=list(plan.warnings), jobs=jobs)


@dataclass
class Run:
    plan: Plan
    options: Options
    folder: RunFolder
    result: RunResult
    publisher: Publisher

    async def sweep(self, cluster: Cluster, interruption: Interruption, records: BaselineProvider) -> None:
        from farm.driver.sweep import Sweep

        sweep = Sweep(cluster, self.plan, self.options, self.folder, self.result, records, self.publisher.observers)
        interruption.listeners.append(sweep.cancel)
        if interruption.reason:
            sweep.cancel(interruption.reason)
        listening = asyncio.create_task(self._listen(interruption))
        try:
            await sweep.run()
        finally:
            listening.cancel()
            interruption.listeners.remove(sweep.cancel)
        self.result.interrupted = bool(interruption.reason)

    async def _listen(self, interruption: Interruption) -> None:
        group = self.plan.concurrency and Concurrency(self.plan.concurrency, self.result.run)
        while not interruption.reason:
            await asyncio.sleep(_POLL_SECONDS)
            if self.folder.stop_request.exists():
                interruption.request("stopped by `farm stop`")
            elif group and (successor := await asyncio.to_thread(group.successor)):
                interruption.request(f"superseded by run {successor}")


@contextmanager
def open_run(plan: Plan, options: Options, history: History | None) -> Iterator[Run]:
    """However the block ends, the run is left with a final status and its reports."""
    result = pending_result(plan, options.run_id)
    result.commit, result.dirty = (options.commit, options.dirty) if options.commit else commit_of(plan.folder)
    folder = RunFolder(options.out.absolute()) if options.out else RunFolder.under_home(result.run)
    result.recorded = history is not None and options.record
    with own_folder(folder, result.run), Publisher(plan, options, folder, result, history) as publisher:
        try:
            if history and result.recorded:
                history.start_run(result)
            yield Run(plan, options, folder, result, publisher)
        except KeyboardInterrupt:
            result.interrupted = True
        except FarmError as error:
            result.close_unfinished("error", str(error))
            raise
        finally:
            result.close_unfinished("cancelled" if result.interrupted else "error", "the run ended before it")
            result.ended = time.time()
            result.settle()
        if history and result.recorded:
            history.finish_run(result)


def run_plan(plan: Plan, options: Options) -> RunResult:
    """Runs it `options.repeat` times, or until a run does not pass. Gives the last result."""
    expect_secrets(plan)
    with ExitStack() as outer:
        history = None
        if options.use_history:
            from farm.history.store import History

            history = outer.enter_context(closing(History(options.history)))
        records = BaselineProvider(history=history, writes=options.record)
        current = outer.enter_context(ExitStack())

        def begin(number: int) -> Run:
            current.close()
            own = replace(
                options,
                require_baseline=options.require_baseline and number == options.repeat,
                run_id=options.run_id if number == 1 else None,
            )
            return current.enter_context(open_run(plan, own, history))

        runs = [begin(1)]

        async def work(cluster: Cluster, interruption: Interruption) -> None:
            while True:
                await runs[-1].sweep(cluster, interruption, records)
                runs[-1].result.settle()
                if runs[-1].result.exit_status or len(runs) == options.repeat:
                    break
                runs.append(begin(len(runs) + 1))
            if options.bisect_budget and history and not interruption.reason:
                from farm.revisions.nightly import name_commits

                await name_commits(cluster, interruption, runs[-1], history)

        in_session(plan, options, work)
    return runs[-1].result
