"""What the jobs API runs on the head: `python -m farm.remote.head ACTION RUN`."""

from __future__ import annotations

import base64
import gzip
import io
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from farm.model.paths import RunFolder, node_scratch
from farm.runner.archives import list_folder, pack, unpack

ORDER_VARIABLE = "FARM_REMOTE_ORDER"
SHIPMENT, EXIT_STATUS = "shipment.bin", "exit-status"
ARCHIVE_MARK = "farm-archive:"


def _run(run: str, home: Path, folder: RunFolder) -> None:
    from farm.cli import main

    order = json.loads(os.environ.pop(ORDER_VARIABLE))
    suite_folder = home / "jobs" / f"{run}.shipped" / "suite"
    with open(SHIPMENT, "rb") as file:
        unpack(file, suite_folder)
    os.environ.update(order["env"], FARM_HOME=str(home), FARM_SUBMITTED=json.dumps({"run": run, **order["source"]}))
    os.chdir(suite_folder)
    sys.argv = ["farm", "run", *order["arguments"], "--address", os.environ.get("RAY_ADDRESS") or "auto"]
    try:
        main()
    except SystemExit as ending:
        folder.path.mkdir(parents=True, exist_ok=True)
        (folder.path / EXIT_STATUS).write_text(str(ending.code or 0))
        if not ending.code:
            shutil.rmtree(suite_folder.parent, ignore_errors=True)
        raise


def _print_archive(folder: RunFolder) -> None:
    """The jobs API brings back nothing but a job's output, so the folder travels in it."""
    names = [name for name in list_folder(folder.path) if not Path(name).name.startswith(".")]
    archive = io.BytesIO()
    pack(folder.path, names, archive)
    text = base64.b64encode(gzip.compress(archive.getvalue(), 3)).decode()
    for start in range(0, len(text), 1 << 16):
        print(ARCHIVE_MARK + text[start : start + (1 << 16)])


def main() -> None:
    action, run = sys.argv[1:]
    home = Path(os.environ.get("FARM_HOME") or node_scratch())
    folder = RunFolder(home / "runs" / run)
    if action == "run":
        _run(run, home, folder)
    elif action == "stop":
        with suppress(FileNotFoundError):
            folder.stop_request.touch()
    else:
        _print_archive(folder)


if __name__ == "__main__":
    main()
