"""The runner actor. It holds one bundle of a placement group and serves one stage after another."""

import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from farm.runner import archives
from farm.runner.attempt import Attempt, EndedEarly
from farm.runner.messages import Actor, AttemptSpec, NodeInfo, Outcome, Prepared
from farm.runner.processes import Processes
from farm.runner.workspace import prune
from farm.util.cleanup import temporary_folder
from farm.util.disks import NO_ROOM, TEMPORARY, describe_error
from farm.util.errors import FarmError, Lost

CHUNK_BYTES = 16 << 20
T = TypeVar("T")


class Runner:
    """Expected failures come back as an `Outcome`, so that an exception always means a lost actor or a bug."""

    def __init__(self, this_node: Callable[[], NodeInfo]) -> None:
        self._processes = Processes()
        self._node = this_node()
        self._attempt: Attempt | None = None
        self._cancelled = ""
        self._pruned = False

    def node(self) -> NodeInfo:
        return self._node

    def _current(self) -> Attempt:
        assert self._attempt is not None
        return self._attempt

    def _catch_failures(self, work: Callable[[], T]) -> T | Outcome:
        outcome: T | Outcome
        try:
            outcome = work()
        except EndedEarly as ended:
            outcome = ended.outcome
        except FarmError as error:
            outcome = Outcome(how="lost" if isinstance(error, Lost) else "error", message=str(error))
        except OSError as error:
            cause = describe_error(error, self._attempt.disks.folders if self._attempt else {TEMPORARY: Path("/tmp")})
            message = f"the stage's files could not be written: {cause}"
            outcome = Outcome(how="error", code="disk-full" * (error.errno in NO_ROOM), message=message)
        if isinstance(outcome, Outcome) and self._attempt:
            return replace(outcome, message=self._attempt.masker.text(outcome.message))
        return outcome

    def prepare(self, spec: AttemptSpec) -> Prepared | Outcome:
        def work() -> Prepared:
            self._attempt = attempt = Attempt(spec, self._processes, self._node)
            if self._cancelled == spec.key:
                attempt.control.request("cancel")
            if not self._pruned:
                self._pruned = True
                threading.Thread(target=prune, args=[attempt.workspace.scratch], daemon=True).start()
            return attempt.prepare()

        self._attempt = None
        return self._catch_failures(work)

    def run(self, address: str, port: int, monitor: Actor, context: bytes, peers: Sequence[Actor] = ()) -> Outcome:
        return self._catch_failures(lambda: self._current().run(address, port, monitor, context, peers))

    def cancel(self, key: str) -> None:
        # The key is remembered because this call may overtake the attempt's `prepare`.
        self._cancelled = key
        if (attempt := self._attempt) and attempt.spec.key == key:
            attempt.control.request("cancel")

    def conclude(self) -> Outcome:
        return self._catch_failures(lambda: self._current().conclude())

    def close(self, passed: bool) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt:
            with suppress(OSError):
                attempt.close(passed)

    def read_stage_file(self, name: str, offset: int) -> bytes:
        """Returns a chunk of the stage's log or event file."""
        attempt = self._attempt
        return self.read(str(attempt.workspace.stage_folder.path / name), offset) if attempt else b""

    def read(self, path: str, offset: int) -> bytes:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)
        return b""

    def export(self, only_changes: bool, within: str | None = None) -> str:
        """Packs the job's folder, or the file or folder `within`, into an archive for `read`."""
        attempt = self._current()
        folder = attempt.workspace.job_dir
        names = archives.changed_since(folder, attempt.before if only_changes else {})
        if within is not None:
            target = Path(within).resolve()
            folder, names = target.parent, [target.name, *(f"{target.name}/{n}" for n in archives.list_folder(target))]
        staging = attempt.cleanup.enter_context(temporary_folder(parent=attempt.workspace.job_dir.parent))
        with open(staging / "export.tar", "wb") as file:
            archives.pack(folder, names, file)
        return file.name

    def pull(self, peer: Actor, only_changes: bool) -> Outcome | None:
        """Copies the job's folder from another runner. If both changed a file, this node's version is kept."""

        def work() -> None:
            attempt = self._current()
            folder, remote = attempt.workspace.job_dir, peer.call("export", only_changes)
            with tempfile.TemporaryFile(dir=folder.parent) as file:
                while chunk := peer.call("read", remote, file.tell()):
                    file.write(chunk)
                file.seek(0)
                archives.unpack(file, folder, {*archives.changed_since(folder, attempt.before)} if only_changes else ())

        return self._catch_failures(work)
