"""The changes of the causes benchmark still fit its projects, and the installed transformers."""

from difflib import ndiff
from typing import get_args

from farm.model.causes import Cause, Part
from tests.benchmarks.causes.cases import PROJECTS, SETS, read_changes, sources


def test_every_change_applies_exactly_once():
    projects = {project: sources(project) for project in PROJECTS}
    changes = [change for name in SETS for change in read_changes(name)]
    assert len({change.name for change in changes}) == len(changes) >= 84
    for change in changes:
        before = projects[change.project][change.file]
        after = change.apply(before)
        assert after != before, change.name
        compile(after, change.name, "exec")
        if change.parts:
            marks = [line[0] for line in ndiff(change.old.splitlines(), change.new.splitlines())]
            assert marks.count("-") <= 1 and marks.count("+") <= 1 and not change.also, change.name
            assert set(change.parts) <= set(get_args(Part)), change.name
            vague = Cause(part=change.parts[0], message="gives another output from the same input and weights")
            assert not change.is_explained_by(vague), change.name
