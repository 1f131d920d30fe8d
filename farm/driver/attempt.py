"""One attempt at a stage, as the driver sees it: prepare the nodes, run the command, and get the verdict."""

import asyncio
import logging
import pickle
import tempfile
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from farm.driver.cluster import WorkerGroup
from farm.events import Tick
from farm.events.codec import read_events
from farm.judging.judge import Judge
from farm.model.context import Context, Ending
from farm.model.paths import StageFolder
from farm.model.verdict import Verdict
from farm.runner.archives import unpack
from farm.runner.messages import Actor, AttemptSpec, Outcome, Prepared
from farm.runner.runner import CHUNK_BYTES
from farm.util.errors import FarmError, Lost

log = logging.getLogger(__name__)
_FETCH_SECONDS = 2.0
_WORST_FIRST = ("error", "lost", "crashed", "timeout", "stopped", "cancelled", "bounded", "finished")


class StageAttempt:
    def __init__(self, group: WorkerGroup, specs: list[AttemptSpec], monitor: Actor, folder: StageFolder) -> None:
        self.group, self.specs, self.key = group, specs, specs[0].key
        self._runners, self._monitor, self._folder = group.runners, monitor, folder
        self.reusable = True
        """False once a runner has failed, so that the group cannot serve another stage."""
        self._event_bytes: dict[int, int] = {}
        self._fetched_bytes: dict[Path, int] = {}
        self._fetching = asyncio.Lock()

    def cancel(self) -> None:
        for runner in self._runners:
            runner.send("cancel", self.key)

    async def _call(self, runner: Actor, method: str, *arguments: Any) -> Any:
        """Calls a runner. If it is dead or has a bug, the answer is an `Outcome` that says so."""
        try:
            answer = await runner.call_async(method, *arguments)
        except FarmError as error:
            answer = Outcome(how="lost" if isinstance(error, Lost) else "error", message=str(error))
        if isinstance(answer, Outcome) and answer.how in ("lost", "error"):
            self.reusable = False
        return answer

    async def _on_all_nodes(self, calls: Iterable[Awaitable[Any]]) -> list[Any]:
        """Waits for one call on each node. The first node to fail cancels the others."""
        tasks = [asyncio.ensure_future(call) for call in calls]
        for done in asyncio.as_completed(tasks) if len(tasks) > 1 else ():
            if isinstance(answer := await done, Outcome) and answer.how in ("error", "lost", "crashed", "timeout"):
                self.cancel()
        return list(await asyncio.gather(*tasks))

    async def prepare(self) -> list[Prepared] | Outcome:
        pairs = zip(self._runners, self.specs, strict=True)
        answers = await self._on_all_nodes(self._call(runner, "prepare", spec) for runner, spec in pairs)
        failures = [answer for answer in answers if isinstance(answer, Outcome)]
        if not failures and all(answer.clean for answer in answers) and answers[0].listing:
            first, *others = self._runners
            pulls = await asyncio.gather(*(self._call(runner, "pull", first, False) for runner in others))
            failures = [failure for failure in pulls if failure]
        return _worst(failures) if failures else answers

    async def run(self, first: Prepared, context: Context) -> Outcome:
        arguments = first.address, first.port, self._monitor, pickle.dumps(context)
        fetching = asyncio.create_task(self._keep_fetching())
        try:
            outcomes = await self._on_all_nodes(
                self._call(runner, "run", *arguments, [peer for peer in self._runners if peer is not runner])
                for runner in self._runners
            )
            self._event_bytes = {node: outcome.event_bytes for node, outcome in enumerate(outcomes)}
            outcome = _worst(outcomes)
            if outcome.how == "finished":
                outcome = await self._conclude()
            elif outcome.how in ("crashed", "stopped") and len(self._runners) > 1:
                # When a node dies, the ranks on other nodes crash or hang before Ray notices, so ask each node.
                answers = await asyncio.gather(*(self._call(runner, "node") for runner in self._runners))
                outcome = _worst([outcome, *(answer for answer in answers if isinstance(answer, Outcome))])
            return outcome
        finally:
            fetching.cancel()

    async def _conclude(self) -> Outcome:
        """Gathers every node's new files on the first node, which then inspects and stores them."""
        first, *others = self._runners
        for other in others:
            if failure := await self._call(first, "pull", other, True):
                return _worst([failure])
        outcome: Outcome = await self._call(first, "conclude")
        self._event_bytes[0] = outcome.event_bytes or self._event_bytes[0]
        return outcome

    async def _keep_fetching(self) -> None:
        while True:
            await asyncio.sleep(_FETCH_SECONDS)
            await self.fetch()

    async def fetch(self) -> bool:
        """Copies the logs and events of other nodes into the run folder. Returns False if a node did not answer."""
        whole = True
        async with self._fetching:
            for node, (runner, spec) in enumerate(zip(self._runners, self.specs, strict=True)):
                for path in () if spec.local else (self._folder.log(node), self._folder.events(node)):
                    whole = await self._fetch_file(runner, path) and whole
        return whole

    async def _fetch_file(self, runner: Actor, path: Path) -> bool:
        while True:
            offset = self._fetched_bytes.get(path, 0)
            chunk = await self._call(runner, "read_stage_file", path.name, offset)
            if isinstance(chunk, Outcome):
                return False
            with path.open("ab" if offset else "wb") as file:
                file.write(chunk)
            self._fetched_bytes[path] = offset + len(chunk)
            if len(chunk) < CHUNK_BYTES:
                return True

    async def fetch_checkpoint(self, path: str, into: Path) -> Path | None:
        runner = self._runners[0]
        archive = await self._call(runner, "export", False, path)
        with tempfile.TemporaryFile() as file:
            while isinstance(archive, str) and (chunk := await self._call(runner, "read", archive, file.tell())):
                if isinstance(chunk, Outcome):
                    return None
                file.write(chunk)
            if not file.tell():
                return None
            file.seek(0)
            await asyncio.to_thread(unpack, file, into)
        return next(into.iterdir())

    async def judge(self, outcome: Outcome, context: Context) -> Verdict:
        """Raises Lost or FarmError if the stage cannot be judged."""
        how, answer = outcome.how, None
        ending = (
            Ending("cancelled")
            if how in ("lost", "error")
            else Ending(how, outcome.message, outcome.code, outcome.observed)
        )
        with suppress(Lost):
            answer = await self._monitor.call_async("close", self.key, self._event_bytes, ending)
        fetched = await self.fetch()
        if answer is None and (fetched or how in ("lost", "error")):
            log.info("%s: the monitor lacks some of its events, so they are judged again from their files", self.key)
            answer = await asyncio.to_thread(self._replay, context, ending)
        if answer is None:
            raise Lost("the monitor and a runner were both lost")
        if not isinstance(answer, Verdict):
            raise FarmError(answer)
        return answer.masked()

    def _replay(self, context: Context, ending: Ending) -> Verdict:
        try:
            judge = Judge(context)
            for node in range(len(self.specs)):
                if (path := self._folder.events(node)).exists():
                    judge.feed(event for event in read_events(path) if not (node and isinstance(event, Tick)))
            return judge.finish(ending)
        except Exception as error:
            raise FarmError(f"the stage's events could not be judged: {type(error).__name__}: {error}") from None

    async def close(self, passed: bool) -> None:
        await asyncio.gather(*(self._call(runner, "close", passed) for runner in self._runners))


def _worst(outcomes: list[Outcome]) -> Outcome:
    return min(outcomes, key=lambda outcome: _WORST_FIRST.index(outcome.how))
