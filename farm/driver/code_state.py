"""Which code a stage ran: its commit, and what was uncommitted then."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from farm.driver.diffs import Diff
from farm.history.records import Provenance
from farm.model.context import Trace
from farm.util.errors import InputError
from farm.util.git import git

FACT = "source_code"
MAX_FILES = 50
"""Each file costs a call of git, so a larger change is not read whole."""


@dataclass(frozen=True)
class CodeState:
    commit: str | None = None
    folder: str = ""
    """Where commands run, from the repository's root."""
    uncommitted: dict[str, list[str]] | None = None
    """The digests of each file's uncommitted edits, so that no code is stored. None if they are not known."""

    @classmethod
    def of(cls, trace: Trace | None, provenance: Provenance | None = None) -> "CodeState":
        """Runs that were stored before traces held this have only their provenance."""
        if trace and FACT in trace.facts:
            with suppress(TypeError):
                return cls(**trace.facts[FACT])
        return cls(provenance.commit, uncommitted=None if provenance.dirty else {}) if provenance else cls()

    def add_to(self, trace: Trace) -> None:
        if self.commit:
            trace.facts[FACT] = asdict(self)


def root_of(folder: Path) -> Path:
    return Path(git(folder, "rev-parse", "--show-toplevel"))


def uncommitted_edits(root: Path, commit: str) -> dict[str, list[str]] | None:
    diff = Diff(root, commit, None)
    if len(diff.files) > MAX_FILES:
        return None
    return {path: [edit.digest for edit in diff.edits(path)] for path in diff.files}


@lru_cache(maxsize=64)
def read_code_state(run: str, folder: Path, commit: str | None, dirty: bool) -> CodeState:
    """The run's id only serves to have git asked once for all of its stages."""
    if commit:
        with suppress(InputError, OSError):
            prefix = git(folder, "rev-parse", "--show-prefix")
            return CodeState(commit, prefix, uncommitted_edits(root_of(folder), commit) if dirty else {})
    return CodeState()
