"""Sends finished stages to W&B from a separate process, so that an outage cannot delay the sweep."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from farm.model.paths import RunFolder
from farm.model.plan import WandbPlan
from farm.model.result import RunResult, StageResult
from farm.reports.causes import with_cause
from farm.reports.observer import Observer
from farm.reports.summary import remarks
from farm.util.masking import KNOWN

_STAGE_SECONDS = 60
# W&B waits this long for its server to start a run, unless WANDB_INIT_TIMEOUT says otherwise.
_INIT_SECONDS = 90
_SLOWEST_BYTES_A_SECOND = 1e6


class WandbUploads(Observer):
    def __init__(self, plan: WandbPlan, result: RunResult, folder: RunFolder) -> None:
        self._plan, self._result, self._folder = plan, result, folder
        self._checkpoints: dict[int, Path] = {}
        self._sent: set[int] = set()
        self._queue: queue.Queue[tuple[str, StageResult] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def has_checkpoint(self, stage: StageResult, path: Path) -> None:
        self._checkpoints[id(stage)] = path

    def changed(self, job: str, stage: StageResult) -> None:
        if stage.attempts and stage.status not in ("pending", "running") and id(stage) not in self._sent:
            self._sent.add(id(stage))
            self._queue.put((job, stage))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        with subprocess.Popen(
            [sys.executable, "-m", "farm.reports.wandb_worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=self._folder.path,
            start_new_session=True,
            text=True,
        ) as worker:
            while item := self._queue.get():
                if problem := self._send(worker, *item):
                    self._result.notices.append(f"nothing more is sent to W&B: {KNOWN.text(problem)}")
                    _end(worker)
                    break
            timer = threading.Timer(_STAGE_SECONDS, _end, [worker])
            timer.start()
            with suppress(OSError):
                worker.communicate()
            timer.cancel()

    def _send(self, worker: subprocess.Popen[str], job: str, stage: StageResult) -> str | None:
        assert worker.stdin and worker.stdout
        checkpoint = self._checkpoints.get(id(stage)) if stage.status == "passed" else None
        if "wandb" in stage.links and not checkpoint:
            return None
        files = _sizes_and_times(checkpoint)
        limit = _init_seconds() + _STAGE_SECONDS + sum(size for size, _ in files.values()) / _SLOWEST_BYTES_A_SECOND
        request: dict[str, Any] = {
            "plan": asdict(self._plan),
            "run": {"id": self._result.run, "suite": self._result.suite, "commit": self._result.commit},
            "job": job,
            "stage": asdict(stage),
            "findings": [f"{each.check}: {with_cause(stage, each)}" for each in stage.findings],
            "remarks": remarks(stage),
            "events": str(self._folder.stage(job, stage.name).events()),
            "checkpoint": checkpoint and str(checkpoint),
        }
        timer = threading.Timer(limit, _end, [worker])
        timer.start()
        answer = {"error": f"it did not answer within {limit:.0f} s"}
        with suppress(OSError, ValueError):
            print(json.dumps(request), file=worker.stdin, flush=True)
            answer = json.loads(worker.stdout.readline())
        timer.cancel()
        if files != _sizes_and_times(checkpoint):
            self._result.notices.append(f"{checkpoint} changed while it was sent to W&B, so do not trust that artifact")
        if "url" in answer:
            stage.links = {"wandb": answer["url"]} | stage.links
        return answer.get("error")


def _init_seconds() -> float:
    with suppress(KeyError, ValueError):
        return float(os.environ["WANDB_INIT_TIMEOUT"])
    return _INIT_SECONDS


def _sizes_and_times(checkpoint: Path | None) -> dict[Path, tuple[int, int]]:
    found = {}
    for path in [checkpoint, *checkpoint.rglob("*")] if checkpoint else []:
        # A later stage may be replacing the files.
        with suppress(OSError):
            if path.is_file():
                found[path] = (status := path.stat()).st_size, status.st_mtime_ns
    return found


def _end(worker: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
