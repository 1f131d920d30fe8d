"""`farm head`, a hidden command that a remote run's client starts on the cluster's head, or in a Slurm job."""

import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

from typer import Exit

from farm.cli.guard import print_own
from farm.cli.run import run_in_terminal
from farm.cli.terminal import exit_status_of


def _batch_job(path: Path) -> int:
    from farm.model.paths import RunFolder, SlurmJobFiles, write_atomically
    from farm.remote.slurm_job import receive

    folder, job = RunFolder(path), os.environ["SLURM_JOB_ID"]
    # sbatch's --signal=B:USR1 warns of the time limit.
    for warning in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, lambda *_: signal.raise_signal(signal.SIGTERM))
    status = exit_status_of(lambda: run_in_terminal(*receive(folder, job)).exit_status)
    write_atomically(SlurmJobFiles(folder, job).exit_status, str(status).encode())
    return status


def head(action: str, run: str) -> None:
    """Run a submitted sweep, stop it, or print its folder."""
    from farm.model.paths import RunFolder, node_scratch
    from farm.remote.head import EXIT_STATUS, folder_as_text, receive
    from farm.util.cleanup import temporary_folder

    if action == "slurm":
        raise Exit(_batch_job(Path(run)))
    home = Path(os.environ.get("FARM_HOME") or node_scratch()).absolute()
    os.environ["FARM_HOME"] = str(home)
    folder, received = RunFolder.for_run(run), home / "jobs" / f"{run}.shipped"
    stop_request = received / ".stop-requested"

    def sweep() -> int:
        with temporary_folder() as repository:
            plan, options = receive(run, received / "suite", repository)
            os.chdir(plan.folder)
            return run_in_terminal(plan, replace(options, stop_request=stop_request)).exit_status

    if action == "stop":
        received.mkdir(parents=True, exist_ok=True)
        stop_request.touch()
    elif action == "fetch":
        has_ended = (folder.path / EXIT_STATUS).exists()
        print_own(folder_as_text(folder.path))
        if has_ended:
            folder.awaits_fetch.unlink(missing_ok=True)
    else:
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.awaits_fetch.touch()
        # Ray's jobs API turns every failure into exit status 1, so the real one travels in a file.
        status = exit_status_of(sweep)
        (folder.path / EXIT_STATUS).write_text(str(status))
        if status == 0:
            shutil.rmtree(received, ignore_errors=True)
        raise Exit(status)
