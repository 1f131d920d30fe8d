"""Finds, for each cause, the change of code since the last good run that goes with it."""

import os
import re
from pathlib import Path

from farm.driver.code_state import MAX_FILES, CodeState, root_of, uncommitted_edits
from farm.driver.diffs import UNCOMMITTED, Diff, Edit, show_edits
from farm.model.causes import Cause
from farm.util.errors import InputError
from farm.util.git import git

_MAX_CAUSES, _MAX_EDITS, _SMALL_EDIT = 10, 3, 12
_NEARBY_LINES = 3
_PROSE = re.compile(r".*\.(md|rst|adoc|png|jpe?g|svg|gif|pdf)|(.*/)?(LICENSE|NOTICE|CODEOWNERS|\.gitignore)")
_NEXT_ARGUMENT = re.compile(r"(?:[,(]\s*(?=\w+=[^=])|\s(?=--\w))")
_OTHER_NAMES = {"lr": "learning_rate", "weight_decay": "wd", "p": "dropout"}


def add_changes(causes: list[Cause], likeliest: list[Cause], folder: Path, ran: CodeState, good: CodeState) -> str:
    """Fills in `commit`, `hunk` and `change`. `folder` is any folder of the repository.

    Only those of `likeliest` may get an edit that nothing ties to them. Returns a note if the good commit is missing.
    """
    if not (ran.commit and good.commit) or ran.uncommitted is None or good.uncommitted is None or ran == good:
        return ""
    try:
        root = root_of(folder)
        if not _has(root, ran.commit):
            return ""
        if not _has(root, good.commit):
            advice = "in CI, check out with fetch-depth: 0"
            return f"this clone lacks the good run's commit, {good.commit[:10]}, so no change is shown ({advice})"
        changes = _Changes(root, ran, good)
        for cause in list({id(each): each for each in causes}.values())[:_MAX_CAUSES]:
            changes.describe(cause, any(cause is each for each in likeliest))
    except (InputError, OSError, ValueError):
        # The verdict and its causes stand without git.
        pass
    return ""


def _has(root: Path, commit: str) -> bool:
    try:
        return bool(git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{commit}^{{commit}}"))
    except InputError:
        return False


class _Changes:
    def __init__(self, root: Path, ran: CodeState, good: CodeState) -> None:
        assert ran.commit and good.commit
        self._head, self._folder, self._known = ran.commit, ran.folder, good.uncommitted or {}
        then = ran.uncommitted or {}
        self._diff = Diff(root, good.commit, None if then else ran.commit)
        now = uncommitted_edits(root, ran.commit) if then else {}
        # A file that has been edited since the run began is no longer what ran.
        self._stale = {path for path in {*then, *self._diff.files} if now is None or now.get(path) != then.get(path)}
        # What the good run had and this one lacks is in no diff.
        self._is_whole = not self._stale and all(
            set(digests) <= {edit.digest for edit in self._diff.edits(path)} for path, digests in self._known.items()
        )
        self._paths = [path for path in self._diff.files if not _PROSE.fullmatch(path)]

    def _edits(self, path: str) -> list[Edit]:
        edits = [] if path in self._stale else self._diff.edits(path)
        return [edit for edit in edits if edit.digest not in self._known.get(path, ()) and not edit.is_only_comments]

    def _all_edits(self) -> list[Edit]:
        return [edit for path in self._paths for edit in self._edits(path)] if len(self._paths) <= MAX_FILES else []

    def describe(self, cause: Cause, is_likeliest: bool) -> None:
        file, _, line = cause.source.rpartition(":")
        first = int(line) if line.isdecimal() else 0
        own = self._edits(os.path.normpath(os.path.join(self._folder, file))) if first else []
        last = max(cause.last_line or first, first)
        nearby = [edit for edit in own if edit.touches(first - _NEARBY_LINES, first + _NEARBY_LINES) and first == last]
        if touching := [edit for edit in own if edit.touches(first, last)]:
            self._fill(cause, touching, f"Its source, {cause.source}, changed", first)
        elif (name := _name_in(cause.where)) and (named := self._naming(name, own)):
            self._fill(cause, named, f"A line that mentions {name}, {self._place(named[0])}, changed")
        elif nearby:
            self._fill(cause, nearby, f"The code beside its source, {cause.source}, changed", first)
        elif is_likeliest and (edits := self._few_small_edits()):
            places = ", ".join(map(self._place, edits))
            self._fill(cause, edits, f"The only code that differs from the good run's is at {places}, which changed")

    def _naming(self, name: str, own: list[Edit]) -> list[Edit]:
        spellings = "|".join(each.replace("_", "[_-]?") for each in (name, _OTHER_NAMES.get(name, "")) if each[1:])
        pattern = re.compile(rf"(?<![a-z0-9])(?:{spellings})(?![a-z0-9])", re.IGNORECASE)
        for edits in (own, self._all_edits()) if spellings else ():
            found = [edit for edit in edits if any(map(pattern.search, _changed_arguments(edit)))]
            # A name that is all over the diff points nowhere.
            if 0 < len(found) <= _MAX_EDITS and all(len(edit.changed) <= _SMALL_EDIT for edit in found):
                return found
        return []

    def _few_small_edits(self) -> list[Edit]:
        edits = self._all_edits()
        if not self._is_whole or not 0 < len(edits) <= _MAX_EDITS or not all(map(self._diff.edits, self._paths)):
            return []
        return edits if all(len(edit.changed) <= _SMALL_EDIT for edit in edits) else []

    def _place(self, edit: Edit) -> str:
        return f"{os.path.relpath(edit.path, self._folder or '.')}:{edit.line}"

    def _fill(self, cause: Cause, edits: list[Edit], subject: str, line: int = 0) -> None:
        edits = edits[:_MAX_EDITS]
        commits = list(dict.fromkeys(self._diff.commit_of(edit, line, self._head) for edit in edits))
        names = ["the working tree" if commit == UNCOMMITTED else commit[:7] for commit in commits]
        cause.commit, cause.hunk = commits[0], show_edits(edits, line)
        cause.change = f"{subject} in {' and '.join(names)}." if all(names) else f"{subject} since the good run."


def _changed_arguments(edit: Edit) -> list[str]:
    """The edit's lines, without the named arguments and flags that it leaves as they were."""
    lines = [(row.text[0], _NEXT_ARGUMENT.split(row.text[1:])) for row in edit.changed]
    old, new = ({each for sign, (_, *named) in lines if sign == side for each in named} for side in "-+")
    return [each for _, parts in lines for each in parts if each not in old & new]


def _name_in(where: str) -> str:
    """`group 0: weight_decay` gives `weight_decay`, and `blocks.1.attention` gives `attention`."""
    thing = where.rpartition(":")[2].strip(" `")
    names = re.findall(r"[A-Za-z_]\w*", thing) if " " not in thing else []
    return next((name for name in reversed(names) if name not in ("weight", "bias")), "")
