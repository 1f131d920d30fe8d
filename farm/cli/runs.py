"""`farm status`, `logs`, `stop` and `report`: commands about one run, running or done, here or remote."""

from __future__ import annotations

import json
import sys
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from farm.cli import arguments
from farm.util.errors import FarmError, InputError, did_you_mean

if TYPE_CHECKING:
    from farm.model.paths import RunFolder
    from farm.remote.client import RemoteRun

_STOP_SECONDS = 120


def _locate(run: str, address: str | None) -> tuple[RunFolder, RemoteRun | None]:
    from farm.driver.run_lookup import find_folder, run_id
    from farm.model.paths import RunFolder

    try:
        folder = find_folder(run)
    except InputError:
        if not address or run == "last":
            raise
        folder = RunFolder.under_home(run)
    if not folder.remote.exists() and (not address or folder.result.exists()):
        return folder, None
    from farm.remote.client import RemoteRun

    submitted = json.loads(folder.remote.read_bytes()) if folder.remote.exists() else {"run": run_id(run)}
    if folder.result.exists() and folder.fetched.exists():
        return folder, None
    remote = RemoteRun(address or submitted["address"], submitted["run"], folder)
    remote.has_ended()
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.remote.write_text(json.dumps({"address": remote.address, "run": remote.run}))
    return folder, remote


def _is_alive(folder: RunFolder, remote: RemoteRun | None) -> bool:
    from farm.driver.folder_lock import has_driver

    if remote is None:
        return has_driver(folder)
    remote.fetch()
    return not folder.fetched.exists()


def status(
    run: arguments.RunName = "last", as_json: arguments.AsJson = False, address: arguments.Address = None
) -> None:
    """Show how a run stands. Once it has ended, exit with its status."""
    from farm.model.paths import result_json
    from farm.reports.terminal import print_summary

    folder, remote = _locate(run, address)
    alive = _is_alive(folder, remote)
    if remote and not folder.result.exists():
        print("the run is starting" if alive else "the run ended before it began; see `farm logs`", file=sys.stderr)
        raise Exit(0 if alive else remote.exit_status())
    result = folder.read_result()
    if not alive and result.ended is None:
        result.close_unfinished("error", "its driver died")
        result.settle()
        result.status = "error" if result.status == "passed" else result.status
    if as_json:
        sys.stdout.buffer.write(result_json(result))
    else:
        print_summary(result, folder.path)
    raise Exit(0 if result.status == "running" else result.exit_status)


def logs(
    run: arguments.RunName = "last",
    job: Annotated[str | None, Argument(metavar="[JOB]", help="Default: all.", show_default=False)] = None,
    stage: Annotated[str | None, Argument(metavar="[STAGE]", help="Default: all.", show_default=False)] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")] = False,
    address: arguments.Address = None,
) -> None:
    """Print what a run's stages printed."""
    from farm.util.excerpts import printable

    folder, remote = _locate(run, address)
    offsets: dict[str, int] = {}
    heading = ""
    while True:
        alive = _is_alive(folder, remote)
        if remote and not folder.result.exists():
            remote.follow()
            return
        stages = [(each.name, own.name) for each in folder.read_result().jobs for own in each.stages]
        chosen = [names for names in stages if job in (None, names[0]) and stage in (None, names[1])]
        if not chosen:
            choices = {name for names in stages for name in names}
            raise InputError(
                f"the run has no {' / '.join(filter(None, (job, stage)))}{did_you_mean(stage or job or '', choices)}"
            )
        for names in chosen:
            for log in sorted(folder.stage(*names).path.glob("log*.txt"), key=lambda each: (len(each.name), each.name)):
                with log.open("rb") as file:
                    file.seek(offsets.get(str(log), 0))
                    while chunk := file.read(1 << 20):
                        title = printable(f"==> {' / '.join(names)} ({log.name}) <==")
                        if title != heading and (len(chosen) > 1 or "node" in log.name):
                            print(heading := title, flush=True)
                        sys.stdout.buffer.write(chunk)
                    offsets[str(log)] = file.tell()
        sys.stdout.flush()
        if not (follow and alive):
            return
        time.sleep(2 if remote else 0.2)


def stop(run: arguments.RunName = "last", address: arguments.Address = None) -> None:
    """Cancel a run, and wait for its reports."""
    from farm.driver.folder_lock import has_driver

    folder, remote = _locate(run, address)

    def running() -> bool:
        return not remote.has_ended() if remote else has_driver(folder)

    if not running():
        print("the run has already ended")
        return
    deadline = time.monotonic() + _STOP_SECONDS
    while running():
        if time.monotonic() > deadline:
            raise FarmError(f"the run was asked to stop, and still runs after {_STOP_SECONDS} s")
        remote.stop() if remote else folder.stop_request.touch()
        time.sleep(0.5)
    _is_alive(folder, remote)
    print(f"stopped; its reports are in {folder.path}")


def report(
    run: arguments.RunName = "last",
    serve: Annotated[bool, Option("--serve", help="Serve it on loopback.")] = False,
    port: Annotated[int, Option(min=0, max=65535, help="For --serve; 0 takes any that is free.")] = 0,
    history: arguments.HistoryAt = None,
) -> None:
    """Write a run's report.html anew and print its path, or serve it."""
    from farm.history.store import History
    from farm.reports.html import write_report
    from farm.reports.status_history import StatusHistory, read_status_history

    folder, remote = _locate(run, None)
    if not _is_alive(folder, remote) and not folder.remote.exists():
        result, status_history = folder.read_result(), StatusHistory()
        with suppress(InputError), closing(History(history, create=False)) as store:
            status_history = read_status_history(store, result.suite, before=result.started)
        if result.ended is None:
            result.close_unfinished("error", "its driver died")
            result.settle_jobs()
            result.status = "error"
        write_report(folder, result, status_history)
    if serve:
        from farm.reports.server import serve_folder

        serve_folder(folder, port)
    else:
        print(folder.report)
