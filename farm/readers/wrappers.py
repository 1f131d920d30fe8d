"""Takes a job's own lines out of what Docker, Kubernetes, journald, CI services and JSON loggers wrap them in."""

import json
import re
from collections.abc import Mapping
from typing import Any

from farm.channel import numbers
from farm.readers.records import MESSAGE_NAMES
from farm.series.names import Kind, classify, step_place
from farm.util.text import decode_text

# Docker cuts a longer line into several records.
_DOCKER_RECORD = 16_000

_MESSAGE_KEY = re.compile(rf'(?i)"(?:{"|".join(MESSAGE_NAMES)})" *:')
_LOGGERS_OWN = re.compile(r"(?i)time|date|created|level|line|thread|process|offset|id$|^(?:ts|v)$")
_METRIC = re.compile(r"(?i)(?:loss|reward)\w{0,30}\W{1,5}(?:\d|nan|inf)")
_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[-+]\d\d:?\d\d)"
_CRI = re.compile(rf"{_TIME} (?P<stream>stdout|stderr) (?P<tag>[FP])(?: |$)")
_PREFIX = re.compile(
    rf"""
    (?= [^ -]*- | \[pod/ | [A-Z][a-z][a-z][ ] )  # Most lines are ruled out by their first word.
    (?: \[pod/[^\]]{{1,400}}\][ ]  # kubectl logs --prefix
      | [\w.-]{{1,80}}-\d+[ ]+\|[ ]  # docker compose logs
    )?
    (?: (?:{_TIME}|[A-Z][a-z][a-z][ ][ \d]\d[ ][\d:.]{{8,15}})[ ]\S+[ ][^\s\[]+\[\d+\]:[ ]  # journalctl and syslog
      | {_TIME}[ ](?:\d\d[OE][ +])?  # GitHub Actions, GitLab, and the --timestamps of docker and kubectl
      | \[{_TIME}\][ ]  # Jenkins
    )?
    """,
    re.VERBOSE,
)
# `gh run view --log` begins each line with the names of the job and the step.
_JOB_AND_STEP = re.compile(rf"[^\t]+\t[^\t]+\t{_TIME} ")


def without_prefix(line: str) -> str:
    """Removes what a service puts before each line, which would hide a rank, a table or a bar."""
    prefix = ("\t" in line and _JOB_AND_STEP.match(line)) or _PREFIX.match(line)
    return line[prefix.end() :] if prefix else line


def wrapped_message(record: Mapping[str, Any]) -> str | None:
    """Returns the line of a log that a record carries, or None if the record is itself one of metrics."""
    key = next((key for key in record if key.lower() in MESSAGE_NAMES and isinstance(record[key], str | list)), None)
    if key is None:
        return None
    message, rest = record[key], {name: value for name, value in record.items() if name != key}
    if isinstance(message, list):
        # journald gives a line that has colours as a list of its bytes.
        is_bytes = key == "MESSAGE" and all(type(each) in (int, float) and 0 <= each < 256 for each in message)
        return decode_text(bytes(map(int, message))) if is_bytes else None
    if any(step_place(name) is not None or classify(name)[0] is not Kind.OTHER for name in numbers(rest)):
        return None
    may_be_metrics = any(
        isinstance(value, int | float | dict) and not _LOGGERS_OWN.search(name) and not isinstance(value, bool)
        for name, value in rest.items()
        if not isinstance(value, dict) or numbers(value)
    )
    return str(message) if not may_be_metrics or _METRIC.search(message) else None


def wrapped_line(line: str) -> tuple[str, dict[str, Any]] | None:
    """Returns the message and the record, if the line is a JSON object that carries a line of a log."""
    if not line.startswith('{"') or not _MESSAGE_KEY.search(line):
        return None
    try:
        record = json.loads(line)
        message = wrapped_message(record)
    except (ValueError, RecursionError):
        return None
    return None if message is None else (message, record)


class Unwrapper:
    """Unwraps lines, and joins the parts into which a container runtime cut a long one."""

    def __init__(self, max_line: int) -> None:
        self._max_line = max_line
        self._parts: dict[str, str] = {}
        """The start of the unfinished line on each stream."""
        self._open_stream: str | None = None
        """The stream of the latest CRI record, if that was only a part of a line."""

    def read(self, line: str) -> list[str]:
        if line[0] == "{" and (wrapped := wrapped_line(line)):
            message, record = wrapped
            is_part = "log" in record and len(message.encode(errors="replace")) >= _DOCKER_RECORD
            stream = "stderr" if record.get("stream") == "stderr" else "stdout"
            return self._join(stream, message, is_part and not message.endswith("\n"))
        if line[4:5] == "-" and (cri := _CRI.match(line)):
            self._open_stream = cri["stream"] if cri["tag"] == "P" else None
            return self._join(cri["stream"], line[cri.end() :], cri["tag"] == "P")
        if self._open_stream:
            # A carriage return within the record has ended what came before it.
            return self._join(self._open_stream, "\r" + line, is_part=True)
        return [line]

    def _join(self, stream: str, text: str, is_part: bool) -> list[str]:
        lines = re.split("[\r\n]", self._parts.pop(stream, "") + text)
        if is_part:
            self._parts[stream] = lines.pop()[: self._max_line + 1]
        return lines

    def close(self) -> list[str]:
        parts, self._parts = self._parts, {}
        return list(parts.values())
