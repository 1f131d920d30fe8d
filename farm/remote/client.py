"""The user's side of a remote run."""

from __future__ import annotations

import base64
import gzip
import io
import json
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from farm.backends.ray.connection import changed_environment
from farm.driver.shipping import pack_folder
from farm.model.paths import RunFolder
from farm.model.plan import Plan
from farm.remote.head import ARCHIVE_MARK, EXIT_STATUS, ORDER_VARIABLE, SHIPMENT
from farm.runner.archives import unpack
from farm.util.errors import FarmError, InputError
from farm.util.git import commit_of

_POLL_SECONDS = 0.5
_OUTAGE_SECONDS = 120
_WANDB_VARIABLES = ("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_MODE", "WANDB_ENTITY")


class RemoteRun:
    def __init__(self, address: str, run: str, folder: RunFolder) -> None:
        if not re.fullmatch(r"[\w-]+", run):
            raise InputError(f"{run!r} is not a run's id")
        self.address, self.run, self.folder = address, run, folder
        self._printed = 0
        # Either variable would win over the address that was asked for.
        with self._explained(), changed_environment({"RAY_ADDRESS": address, "RAY_API_SERVER_ADDRESS": address}):
            from ray.job_submission import JobSubmissionClient

            logging.getLogger("ray").setLevel(logging.ERROR)
            logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
            self._client: Any = JobSubmissionClient(address)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FarmError:
            raise
        except Exception as error:
            text = " ".join(str(error).split())
            if re.search("401|403|[Aa]uthenticat|[Uu]nauthorized", f"{type(error).__name__} {text}"):
                text = "it wants the cluster's token; set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN"
            raise FarmError(f"Ray's jobs API at {self.address} failed: {text[:300]}") from None

    def _start(self, action: str, **settings: Any) -> str:
        return str(self._client.submit_job(entrypoint=f"python -m farm.remote.head {action} {self.run}", **settings))

    def submit(self, plan: Plan, arguments: list[str], history: str | None) -> None:
        names = [name for job in plan.jobs for name in job.secrets]
        names += [*filter(None, [plan.webhook]), *(_WANDB_VARIABLES if plan.wandb else ())]
        env = {name: os.environ[name] for name in names if name in os.environ}
        if history := history or os.environ.get("FARM_HISTORY"):
            env["FARM_HISTORY"] = history
        commit, dirty = commit_of(plan.folder)
        source = {
            "commit": commit,
            "dirty": dirty,
            "suite_path": os.path.relpath(plan.path or "."),
            "jobs": [job.name for job in plan.jobs],
        }
        order = json.dumps({"arguments": arguments, "env": env, "source": source})
        with tempfile.TemporaryDirectory() as staging:
            # Packed, since Ray puts its working_dir on every worker's import path.
            Path(staging, SHIPMENT).write_bytes(pack_folder(plan.folder))
            with self._explained():
                environment = {"working_dir": staging, "env_vars": {ORDER_VARIABLE: order}}
                self._start("run", submission_id=f"farm-{self.run}", runtime_env=environment)
        self.folder.remote.write_text(json.dumps({"address": self.address, "run": self.run}))

    def has_ended(self) -> bool:
        with self._explained():
            return bool(self._client.get_job_status(f"farm-{self.run}").is_terminal())

    def follow(self) -> None:
        """Prints the driver's output until it ends."""
        answered = time.monotonic()
        while True:
            try:
                ended = self.has_ended()
                with self._explained():
                    text = self._client.get_job_logs(f"farm-{self.run}")
            except FarmError:
                if time.monotonic() - answered > _OUTAGE_SECONDS:
                    raise
            else:
                answered = time.monotonic()
                print(text[self._printed :], end="", flush=True)
                self._printed = max(len(text), self._printed)
                if ended:
                    return
            time.sleep(_POLL_SECONDS)

    def _ask(self, action: str) -> str:
        with self._explained():
            job = self._start(action)
            while not (status := self._client.get_job_status(job)).is_terminal():
                time.sleep(_POLL_SECONDS / 5)
            text = str(self._client.get_job_logs(job))
            self._client.delete_job(job)
        if status != "SUCCEEDED":
            raise FarmError(
                f"the head could not {action} the run (is the farm installed there?): {text[-300:].strip()}"
            )
        return text

    def stop(self) -> None:
        self._ask("stop")

    def fetch(self) -> None:
        """Brings the run folder here."""
        ended = self.has_ended()
        (self.folder.path / EXIT_STATUS).unlink(missing_ok=True)
        lines = self._ask("fetch").splitlines()
        text = "".join(line.removeprefix(ARCHIVE_MARK) for line in lines if line.startswith(ARCHIVE_MARK))
        unpack(io.BytesIO(gzip.decompress(base64.b64decode(text))), self.folder.path)
        if ended:
            self.folder.fetched.touch()

    def exit_status(self) -> int:
        if not (self.folder.path / EXIT_STATUS).exists():
            raise FarmError(f"the driver of run {self.run} died on the head before it had a verdict")
        return int((self.folder.path / EXIT_STATUS).read_text())
