"""Tells a Slack-compatible webhook of new failures and of recoveries."""

import html
import http.client
import json
import os
import urllib.error
import urllib.request

from farm.model.result import RunResult
from farm.reports.causes import failure_line
from farm.reports.status_history import FAILED, StatusHistory
from farm.reports.summary import remarks
from farm.util.excerpts import printable

_MAX_JOBS = 20
_TIMEOUT = 10


def message(result: RunResult, status_history: StatusHistory) -> str | None:
    lines = []
    for job in result.own_jobs().values():
        failed_before = status_history.failing_since(job.name) is not None
        if job.status in FAILED and not failed_before:
            stage = next(stage for stage in job.stages if stage.status == job.status)
            said = failure_line(stage).rstrip(".")
            commit = f" First bad commit: {stage.first_bad}" if stage.first_bad else ""
            lines.append(f"{job.name} / {stage.name} {stage.status}: {said}.{commit}")
        elif job.status == "passed" and failed_before:
            lines.append(f"{job.name} has recovered")
    if not lines:
        return None
    # Warnings alone cause no post, since they may be the same every night.
    lines += [
        f"{job.name} / {stage.name}: {line[:600]}" for job, stage in result.all_stages() for line in remarks(stage)[:3]
    ]
    more = [f"and {len(lines) - _MAX_JOBS} more"] if lines[_MAX_JOBS:] else []
    text = "\n".join([f"{result.suite}, run {result.run}: {result.status}", *lines[:_MAX_JOBS], *more])
    # Slack reads <...> as a link or a mention.
    return html.escape(printable(text), quote=False)


def notify(variable: str, result: RunResult, status_history: StatusHistory) -> str | None:
    """Posts the message, and returns what went wrong, if anything. That never includes the URL, which is a secret."""
    url = os.environ.get(variable, "")
    if not url.startswith(("http://", "https://")):
        return f"no webhook was called: {variable} does not hold an http(s) URL"
    if (text := message(result, status_history)) is None:
        return None
    body = json.dumps({"text": text, "mrkdwn": False}).encode()
    try:
        urllib.request.urlopen(
            urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=_TIMEOUT
        ).close()
    except urllib.error.HTTPError as error:
        return f"the webhook answered {error.code}"
    except (OSError, ValueError, http.client.HTTPException) as error:
        return f"the webhook could not be reached ({type(getattr(error, 'reason', error)).__name__})"
    return None
