"""`farm status`, `logs`, `stop` and `report`: commands about one run, running or done, here or remote."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from farm.cli import arguments
from farm.cli.guard import print_json
from farm.cli.run import print_now
from farm.cli.terminal import print_notes, print_summary, say
from farm.util.errors import FarmError, InputError, did_you_mean

_STOP_SECONDS = 120


def status(
    run: arguments.RunName = "last", as_json: arguments.AsJson = False, address: arguments.Address = None
) -> None:
    """Show how a run stands. Once it has ended, exit with its status."""
    from farm.api.run_lookup import FoundRun
    from farm.model.paths import result_json

    found = FoundRun(run, address)
    running = found.refresh()
    if found.remote and not found.folder.result.exists():
        print("the run is starting" if running else "the run ended before it began; see `farm logs`", file=sys.stderr)
        raise Exit(0 if running else found.remote.result().exit_status)
    result = found.result(running)
    if as_json:
        print_json(result_json(result).decode())
    else:
        print_summary(result, found.folder.path)
    raise Exit(0 if result.status == "running" else result.exit_status)


def logs(
    run: arguments.RunName = "last",
    job: Annotated[str | None, Argument(metavar="[JOB]", help="Default: all.", show_default=False)] = None,
    stage: Annotated[str | None, Argument(metavar="[STAGE]", help="Default: all.", show_default=False)] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")] = False,
    address: arguments.Address = None,
) -> None:
    """Print what a run's stages printed."""
    from farm.api.run_lookup import FoundRun

    found, heading = FoundRun(run, address), ""
    # The next repeat may write its logs in the same folder.
    offsets: dict[tuple[str, Path], int] = {}
    while True:
        running = found.refresh()
        if found.remote and not found.folder.result.exists():
            found.remote.follow(print_now)
            return
        result = found.folder.read_result()
        stages = [(each.name, own.name) for each, own in result.all_stages()]
        chosen = [names for names in stages if job in (None, names[0]) and stage in (None, names[1])]
        if not chosen:
            advice = did_you_mean(stage or job or "", {name for names in stages for name in names})
            raise InputError(f"the run has no {' / '.join(filter(None, (job, stage)))}{advice}")
        for names in chosen:
            files = found.folder.stage(*names).path.glob("log*.txt")
            for log in sorted(files, key=lambda each: (len(each.name), each.name)):
                with log.open("rb") as file:
                    file.seek(offsets.get((result.run, log), 0))
                    while chunk := file.read(1 << 20):
                        title = f"==> {' / '.join(names)} ({log.name}) <=="
                        if title != heading and (len(chosen) > 1 or "node" in log.name):
                            say(heading := title)
                        sys.stdout.buffer.write(chunk)
                    offsets[result.run, log] = file.tell()
        sys.stdout.flush()
        if not (follow and running):
            return
        time.sleep(2 if found.remote else 0.2)


def stop(run: arguments.RunName = "last", address: arguments.Address = None) -> None:
    """Cancel a run, and wait for its reports."""
    from farm.api.run_lookup import FoundRun

    found, deadline = FoundRun(run, address), time.monotonic() + _STOP_SECONDS
    if not found.is_running():
        print("the run has already ended")
        return
    while found.is_running():
        if time.monotonic() > deadline:
            raise FarmError(f"the run was asked to stop, and still runs after {_STOP_SECONDS} s")
        found.request_stop()
        time.sleep(0.5)
    found.refresh()
    print(f"stopped; its reports are in {found.folder.path}")


def report(
    run: arguments.RunName = "last",
    serve: Annotated[bool, Option("--serve", help="Serve it on loopback.")] = False,
    port: Annotated[int, Option(min=0, max=65535, help="For --serve; 0 takes any that is free.")] = 0,
    history: arguments.HistoryAt = None,
) -> None:
    """Write a run's report.html anew and print its path, or serve it."""
    from farm.api.run_lookup import FoundRun
    from farm.cli.server import serve_folder
    from farm.history import open_history
    from farm.reports.html import write_report
    from farm.reports.status_history import StatusHistory, read_status_history

    found = FoundRun(run)
    if not found.refresh() and not found.folder.remote.exists():
        result, earlier = found.result(running=False), StatusHistory()
        try:
            with suppress(InputError), open_history(history) as store:
                earlier = read_status_history(store, result.suite, before=result.started)
        except FarmError as error:
            earlier.notices.append(f"earlier runs are not shown: {error}")
        print_notes(earlier.notices)
        result.notices += [notice for notice in earlier.notices if notice not in result.notices]
        write_report(found.folder, result, earlier)
    if serve:
        serve_folder(found.folder, port)
    else:
        print(found.folder.report)
