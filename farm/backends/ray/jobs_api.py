"""A client of Ray's jobs API, which starts a command on a cluster's head."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from farm.util.environment import changed_environment
from farm.util.errors import FarmError
from farm.util.masking import shorten


class JobsClient:
    def __init__(self, address: str) -> None:
        self.address = address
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
        except Exception as error:
            text = " ".join(str(error).split())
            if re.search("401|403|[Aa]uthenticat|[Uu]nauthorized", f"{type(error).__name__} {text}"):
                text = "it wants the cluster's token; set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN"
            raise FarmError(f"Ray's jobs API at {self.address} failed: {shorten(text, 300)}") from None

    def submit(self, job: str, command: str, folder: str, env: dict[str, str]) -> None:
        """Starts the command in a copy of `folder`."""
        with self._explained():
            runtime_env = {"working_dir": folder, "env_vars": env}
            self._client.submit_job(submission_id=job, entrypoint=command, runtime_env=runtime_env)

    def has_ended(self, job: str) -> bool:
        with self._explained():
            return bool(self._client.get_job_status(job).is_terminal())

    def output(self, job: str) -> str:
        with self._explained():
            return str(self._client.get_job_logs(job))

    def execute(self, command: str) -> tuple[bool, str]:
        """Runs a short command to its end, and returns whether it succeeded and what it printed."""
        with self._explained():
            job = self._client.submit_job(entrypoint=command)
            while not (status := self._client.get_job_status(job)).is_terminal():
                time.sleep(0.1)
            text = str(self._client.get_job_logs(job))
            self._client.delete_job(job)
        return status == "SUCCEEDED", text
