"""Reads from git what changed between a commit and the code that ran, and cuts hunks from it that are safe to show."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from farm.util.errors import InputError
from farm.util.excerpts import printable
from farm.util.git import git
from farm.util.masking import KNOWN, MASK, shorten

UNCOMMITTED = "uncommitted"
_CONTEXT, _HUNK_LINES, _WIDTH = 2, 24, 200
_MAX_CHANGED_LINES = 5000
# Git takes a larger file for binary, and so does not read it.
_OPTIONS = ("--literal-pathspecs", "-c", "core.bigFileThreshold=2m", "-c", "diff.suppressBlankEmpty=false")
_HEADER = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)(?:,\d+)? @@")
_SECRET_FILE = re.compile(
    r"(.*/)?(\.env[^/]*|\.netrc|[^/]*(secret|credential)[^/]*|[^/]*\.(env|pem|key))", re.IGNORECASE
)
# A key that was written into the code is not among the secrets that the suite names.
_SECRET_NAME = r"(?i:token|secret|passw(?:or)?d|(?:api|access|secret|private)[_-]?key)[\"'\]]*\s*[:=]\s*"
_WRITTEN_SECRETS = (
    re.compile(rf"({_SECRET_NAME}[\"'])[\w/+=.@!#$%-]{{8,}}"),
    re.compile(rf"({_SECRET_NAME})(?=\S*\d)[\w/+=-]{{12,}}(?![\w.(\[])"),
    re.compile(r"(://[^:/\s]*:)[^@\s/]+(?=@)"),
    re.compile(r"\b(hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|AKIA)(?=[a-z_-]*[A-Z\d])[\w-]*?[A-Za-z\d]{16}[\w-]*"),
)


class Row(NamedTuple):
    text: str
    """It begins with `+`, `-` or a space."""
    old: int
    new: int
    """The line's number in the new file. A removed line has the number of the one that follows it."""


@dataclass(frozen=True)
class Edit:
    """Changed lines that follow one another. They are `rows[start:stop]` of the hunk that git gave."""

    path: str
    rows: tuple[Row, ...]
    start: int
    stop: int

    @property
    def changed(self) -> tuple[Row, ...]:
        return self.rows[self.start : self.stop]

    @property
    def added(self) -> list[int]:
        return [row.new for row in self.changed if row.text[0] == "+"]

    @property
    def line(self) -> int:
        return self.changed[0].new

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii([row.text for row in self.changed]).encode()).hexdigest()[:12]

    @property
    def is_only_comments(self) -> bool:
        sides = ([_without_comment(row.text[1:]) for row in self.changed if row.text[0] == sign] for sign in "-+")
        before, after = ([line for line in side if line] for side in sides)
        return before == after

    def touches(self, first: int, last: int) -> bool:
        if self.added:
            return self.added[0] <= last and first <= self.added[-1]
        # Lines that were removed just after a function's last line were a part of it.
        return first < last and first < self.line <= last + 1


def _without_comment(line: str) -> str:
    return re.sub(r"""^([^'"#]*?)(?:^|\s)#(?:\s.*|)$""", r"\1", line).rstrip()


class Diff:
    """From the commit `good` to `commit`, or with None to the working tree. Raises InputError if git cannot say."""

    def __init__(self, root: Path, good: str, commit: str | None) -> None:
        self._root, self._good, self._commit = root, good, commit
        self._edits: dict[str, list[Edit]] = {}

    def _compare(self, option: str, *paths: str) -> str:
        # Unlike `git diff`, these commands ignore the user's settings and never write the index.
        command = ("diff-tree", "-r") if self._commit else ("diff-index",)
        ends = filter(None, (self._good, self._commit))
        return git(self._root, *_OPTIONS, *command, "-M", "-z", option, "--end-of-options", *ends, "--", *paths)

    @cached_property
    def files(self) -> dict[str, tuple[str, int | None]]:
        """For each changed file, its earlier path and how many lines changed. A binary file has no such number."""
        found, fields = {}, iter(self._compare("--numstat").split("\0")[:-1])
        for entry in fields:
            added, removed, path = entry.split("\t", 2)
            old, path = (path, path) if path else (next(fields), next(fields))
            if (count := int(added) + int(removed) if added.isdecimal() else None) != 0:
                found[path] = old, count
        return found

    def edits(self, path: str) -> list[Edit]:
        old, count = self.files.get(path, (path, None))
        if count is None or count > _MAX_CHANGED_LINES or _SECRET_FILE.fullmatch(path):
            return []
        if path not in self._edits:
            self._edits[path] = list(_parse(path, self._compare(f"--unified={_CONTEXT}", old, path)))
        return self._edits[path]

    def commit_of(self, edit: Edit, line: int, head: str) -> str:
        """The commit up to `head` that made the edit at this line, or `uncommitted`. Empty if that is not known."""
        with suppress(InputError):
            if edit.added:
                line = min(max(line, edit.added[0]), edit.added[-1])
                options = ("--porcelain", "--ignore-revs-file=", f"-L{line},{line}", *filter(None, [self._commit]))
                commit = git(self._root, "blame", *options, "--", edit.path).split()[0]
                if not commit.strip("0"):
                    return UNCOMMITTED
                # After a checkout of older code, the line's commit is one that the good run had too.
                return commit if git(self._root, "rev-list", "-1", commit, f"^{self._good}") else ""
            if not self._commit and any(
                edit.digest == each.digest for each in Diff(self._root, head, None).edits(edit.path)
            ):
                return UNCOMMITTED
            removed = max((row.text[1:].strip() for row in edit.changed), key=len)[:_WIDTH]
            search = ("-1", "--no-patch", "--no-show-signature", "--format=%H", f"-S{removed}", head, f"^{self._good}")
            return git(self._root, "--literal-pathspecs", "log", *search, "--", edit.path)
        return ""


def _parse(path: str, patch: str) -> Iterator[Edit]:
    for hunk in re.split(r"\n(?=@@ )", patch)[1:]:
        header, *lines = hunk.partition("\ndiff --git ")[0].split("\n")
        if not (numbers := _HEADER.match(header)):
            continue
        old, new, rows = int(numbers[1]), max(int(numbers[2]), 1), []
        for line in lines:
            if line[:1] in ("+", "-", " "):
                rows.append(Row(line.rstrip("\r"), old, new))
                old, new = old + (line[0] != "+"), new + (line[0] != "-")
        start, shared = 0, tuple(rows)
        for is_changed, group in groupby(rows, key=lambda row: row.text[0] != " "):
            stop = start + len(list(group))
            if is_changed:
                yield Edit(path, shared, start, stop)
            start = stop


def show_edits(edits: Sequence[Edit], near: int = 0) -> str:
    """Writes the edits as a unified diff. A long one is cut to the lines from `near` on."""
    lines = []
    for path, own in groupby(edits, key=lambda edit: edit.path):
        lines += [f"--- a/{path}", f"+++ b/{path}"]
        for rows, group in groupby(own, key=lambda edit: edit.rows):
            together = list(group)
            lines += _hunk(rows[max(together[0].start - _CONTEXT, 0) : together[-1].stop + _CONTEXT], near)
    return "\n".join(map(_safe, lines))


def _hunk(rows: Sequence[Row], near: int) -> list[str]:
    while rows[-1].text == " ":
        rows = rows[:-1]
    wanted = next((index for index, row in enumerate(rows) if row.new >= near and row.text[0] == "+"), 0)
    start = 0 if wanted < _HUNK_LINES - _CONTEXT else wanted - _CONTEXT
    shown = rows[start : start + _HUNK_LINES]
    old, new = (sum(row.text[0] != sign for row in shown) for sign in "+-")
    cut = [f"\\ {len(rows) - len(shown)} more lines are not shown"] if len(shown) < len(rows) else []
    return [f"@@ -{shown[0].old},{old} +{shown[0].new},{new} @@", *(row.text for row in shown), *cut]


def _safe(line: str) -> str:
    line = shorten(KNOWN.text(line), 10 * _WIDTH)
    for pattern in _WRITTEN_SECRETS:
        line = pattern.sub(rf"\g<1>{MASK}", line)
    return shorten(printable(line), _WIDTH)
