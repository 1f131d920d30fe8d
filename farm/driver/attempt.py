"""One attempt at a stage, from the driver's side: prepare, run, conclude, judge."""

from __future__ import annotations

import asyncio
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from farm.backends.ray.worker_group import WorkerGroup
from farm.events import Tick
from farm.events.codec import read_events
from farm.judging.judge import Judge
from farm.model.context import Context, Ending
from farm.model.paths import StageFolder
from farm.model.verdict import Verdict
from farm.runner.archives import unpack
from farm.runner.messages import AttemptSpec, Outcome, Prepared
from farm.runner.runner import CHUNK_BYTES
from farm.util.errors import FarmError, Lost

_FETCH_SECONDS = 2.0
_PRECEDENCE = ("error", "lost", "crashed", "timeout", "stopped", "cancelled", "bounded", "finished")


@dataclass
class StageAttempt:
    group: WorkerGroup
    orders: list[AttemptSpec]
    monitor: Any
    folder: StageFolder
    reusable: bool = True
    """Its runners can serve another stage."""
    closed: bool = False
    """Its runners have let go of it, and may already serve another."""
    _sizes: dict[int, int] = field(default_factory=dict)
    _fetched: dict[Path, int] = field(default_factory=dict)
    _fetching: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def key(self) -> str:
        return self.orders[0].key

    def cancel(self) -> None:
        if not self.closed:
            self._tell("cancel")

    def _tell(self, order: str) -> None:
        for runner in self.group.runners:
            runner.order.remote(self.key, order)

    async def _call(self, call: Any) -> Any:
        """A dead runner, or a bug in one, becomes an outcome like any other."""
        try:
            answer = await call
        except RayError as error:
            self.reusable = False
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, OutOfMemoryError) or "running low on memory" in str(cause):
                return Outcome(how="lost", message="the node ran out of memory, and Ray killed the stage's runner")
            if isinstance(cause, RayError):
                return Outcome(how="lost", message="its runner or its node was lost")
            return Outcome(how="error", message=f"the runner failed: {type(cause).__name__}: {cause}")
        if isinstance(failure := _failure_in(answer) if isinstance(answer, Prepared) else answer, Outcome):
            self.reusable &= failure.how not in ("lost", "error")
        return answer

    async def _everywhere(self, calls: list[Any], fails: Callable[[Any], bool]) -> list[Any]:
        """The first node to fail ends the others."""
        tasks = [asyncio.ensure_future(self._call(call)) for call in calls]
        for done in asyncio.as_completed(tasks) if len(tasks) > 1 else ():
            if fails(await done):
                self._tell("cancel")
        return list(await asyncio.gather(*tasks))

    async def prepare(self) -> list[Prepared] | Outcome:
        runners = self.group.runners
        calls = [runner.prepare.remote(order) for runner, order in zip(runners, self.orders, strict=True)]
        answers = await self._everywhere(calls, lambda answer: _failure_in(answer) is not None)
        failures = [failure for answer in answers if (failure := _failure_in(answer))]
        if not failures and all(answer.clean for answer in answers) and answers[0].listing:
            pulls = [self._call(runner.pull.remote(runners[0], False)) for runner in runners[1:]]
            failures = [failure for failure in await asyncio.gather(*pulls) if failure]
        return _worst(failures) if failures else answers

    async def run(self, first: Prepared, context: Context) -> Outcome:
        pickled, runners = pickle.dumps(context), self.group.runners
        calls = [runner.run.remote(first.address, first.port, self.monitor, pickled) for runner in runners]
        fetching = asyncio.create_task(self._keep_fetching()) if any(not each.here for each in self.orders) else None
        try:
            outcomes = await self._everywhere(calls, lambda each: each.how in ("error", "lost", "crashed", "timeout"))
            self._sizes = {node: outcome.event_bytes for node, outcome in enumerate(outcomes)}
            outcome = _worst(outcomes)
            self.closed = outcome.closed
            if outcome.how == "finished":
                outcome = await self._conclude()
            elif outcome.how in ("crashed", "stopped") and len(runners) > 1:
                # A rank whose peer's node has died crashes or hangs before Ray has noticed.
                answers = await asyncio.gather(*(self._call(runner.node.remote()) for runner in runners))
                outcome = _worst([outcome, *(answer for answer in answers if isinstance(answer, Outcome))])
            return outcome
        finally:
            if fetching:
                fetching.cancel()

    async def _conclude(self) -> Outcome:
        first, *others = self.group.runners
        for other in others:
            if failure := await self._call(first.pull.remote(other, True)):
                return _worst([failure])
        stage = self.orders[0].stage
        if not (stage.info.checkpoint or stage.info.outputs or self.orders[0].storage):
            return Outcome(how="finished")
        outcome: Outcome = await self._call(first.conclude.remote())
        self._sizes[0] = outcome.event_bytes or self._sizes[0]
        return outcome

    async def _keep_fetching(self) -> None:
        while True:
            await asyncio.sleep(_FETCH_SECONDS)
            await self.fetch()

    async def fetch(self) -> bool:
        """Brings the logs and events of other nodes into the run folder. False if a node did not answer."""
        whole = True
        async with self._fetching:
            for node, (runner, order) in enumerate(zip(self.group.runners, self.orders, strict=True)):
                for path in () if order.here else (self.folder.log(node), self.folder.events(node)):
                    whole = await self._fetch_file(runner, path) and whole
        return whole

    async def _fetch_file(self, runner: Any, path: Path) -> bool:
        while True:
            offset = self._fetched.get(path, 0)
            chunk = await self._call(runner.read_record.remote(path.name, offset))
            if isinstance(chunk, Outcome):
                return False
            with path.open("ab" if offset else "wb") as file:
                file.write(chunk)
            self._fetched[path] = offset + len(chunk)
            if len(chunk) < CHUNK_BYTES:
                return True

    async def fetch_checkpoint(self, path: str, into: Path) -> Path | None:
        runner = self.group.runners[0]
        remote = await self._call(runner.export.remote(False, path))
        with tempfile.TemporaryFile() as file:
            while isinstance(remote, str) and (chunk := await self._call(runner.read.remote(remote, file.tell()))):
                if isinstance(chunk, Outcome):
                    return None
                file.write(chunk)
            if not file.tell():
                return None
            file.seek(0)
            await asyncio.to_thread(unpack, file, into)
        return next(into.iterdir())

    async def judge(self, outcome: Outcome, context: Context) -> Verdict:
        """Raises Lost or FarmError where the stage cannot be judged."""
        how = outcome.how
        ending = Ending("cancelled") if how in ("lost", "error") else Ending(how, outcome.message)
        answer = None
        with suppress(RayActorError):
            answer = await self.monitor.close.remote(self.key, self._sizes, ending)
        fetched = await self.fetch()
        if answer is None and (fetched or how in ("lost", "error")):
            answer = await asyncio.to_thread(self._replay, context, ending)
        if answer is None:
            raise Lost("the monitor and a runner were both lost")
        if isinstance(answer, str):
            raise FarmError(answer)
        verdict: Verdict = answer
        return verdict

    def _replay(self, context: Context, ending: Ending) -> Verdict | str:
        try:
            judge = Judge(context)
            for node in range(len(self.orders)):
                if (path := self.folder.events(node)).exists():
                    judge.feed(event for event in read_events(path) if not (node and isinstance(event, Tick)))
            return judge.finish(ending)
        except Exception as error:
            return f"the stage's events could not be judged: {type(error).__name__}: {error}"

    async def close(self, passed: bool) -> None:
        if not self.closed:
            await asyncio.gather(*(self._call(runner.close.remote(passed)) for runner in self.group.runners))


def _failure_in(answer: Prepared | Outcome) -> Outcome | None:
    return answer if isinstance(answer, Outcome) else answer.failure


def _worst(outcomes: list[Outcome]) -> Outcome:
    return min(outcomes, key=lambda outcome: _PRECEDENCE.index(outcome.how))
