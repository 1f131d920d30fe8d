import pytest

from farm.driver.code_state import CodeState, read_code_state
from farm.driver.source_changes import add_changes
from farm.model.causes import Cause
from farm.util.git import commit_of
from farm.util.masking import Masker
from tests.revisions.repository import Repository

MODEL = """\
class Attention:
    def forward(self, x):
        scores = x @ x.T
        scores = scores / 8
        return scores.softmax(-1)


class Head:
    width = 4
    depth = 2
    bias = True

    def forward(self, x):
        x = self.norm(x)
        return x.sum()
"""
UNSCALED = MODEL.replace("scores / 8", "scores / 1")
ATTENTION = {"where": "blocks.1.attention", "source": "model.py:2", "last_line": 5}
HEAD = {"where": "head", "source": "model.py:13", "last_line": 15}


class Project(Repository):
    """Its commands run in `app`, and its last good run is at its first commit."""

    def __init__(self, path):
        super().__init__(path)
        self.commit({"app/model.py": MODEL, "app/config.yaml": "weight-decay: 0.01\n", "README.md": "a\n"})
        self.good = self.state_now()

    def state_now(self):
        return read_code_state(object(), self.path / "app", *commit_of(self.path))

    def edit(self, name, text):
        (self.path / name).write_text(text)

    def explain(self, likeliest=False, ran=None, **fields):
        cause = Cause(part="forward", **fields)
        self.note = add_changes([cause], [cause] * likeliest, self.path, ran or self.state_now(), self.good)
        return cause


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


def changed_lines(cause):
    return [" ".join(line.split()) for line in cause.hunk.splitlines()[2:] if line[0] in "+-"]


def test_a_cause_gets_only_the_hunk_and_the_commit_that_touch_its_source(project):
    culprit = project.commit({"app/model.py": UNSCALED})
    project.commit({"app/model.py": UNSCALED.replace("x.sum()", "x.mean()")})
    cause = project.explain(**ATTENTION)
    assert (cause.commit, cause.change) == (culprit, f"Its source, model.py:2, changed in {culprit[:7]}.")
    assert changed_lines(cause) == ["- scores = scores / 8", "+ scores = scores / 1"]
    assert cause.hunk.startswith("--- a/app/model.py\n+++ b/app/model.py\n@@ -2,4 +2,4 @@\n")
    assert not project.explain(source="model.py:9", last_line=11).hunk


def test_uncommitted_changes_are_shown_and_the_repository_is_left_alone(project):
    project.edit("app/model.py", UNSCALED)
    (project.path / "README.md").touch()
    before = project.state()
    cause = project.explain(**ATTENTION)
    assert (cause.commit, cause.change) == ("uncommitted", "Its source, model.py:2, changed in the working tree.")
    assert project.state() == before


def test_a_removed_line_is_traced_to_its_commit_or_to_the_working_tree(project):
    project.edit("app/model.py", without := MODEL.replace("        x = self.norm(x)\n", ""))
    assert project.explain(**HEAD | {"last_line": 14}).commit == "uncommitted"
    culprit = project.commit({})
    project.commit({"app/model.py": without.replace("width = 4", "width = 5")})
    assert project.explain(**HEAD | {"last_line": 14}).commit == culprit


def test_what_the_good_run_had_uncommitted_is_no_change(project):
    project.edit("app/model.py", UNSCALED)
    project.good = project.state_now()
    project.commit({"app/model.py": UNSCALED.replace("x.sum()", "x.mean()")})
    assert not project.explain(**ATTENTION).hunk and project.explain(**HEAD).hunk


def test_a_file_that_was_edited_after_the_run_began_is_not_shown(project):
    project.edit("app/model.py", MODEL.replace("x.sum()", "x.mean()"))
    ran = project.state_now()
    project.edit("app/model.py", UNSCALED)
    assert not project.explain(likeliest=True, ran=ran, **ATTENTION).hunk


def test_older_code_than_the_good_runs_blames_no_commit(project):
    project.commit({"app/model.py": UNSCALED})
    project.good = project.state_now()
    project.git("checkout", "--quiet", "HEAD~1")
    cause = project.explain(**ATTENTION)
    assert (cause.commit, cause.change) == ("", "Its source, model.py:2, changed since the good run.")


def test_a_moved_file_and_a_new_comment_are_no_change(project):
    project.git("mv", "app/model.py", "app/net work.py")
    project.commit({"app/net work.py": MODEL.replace("/ 8", "/ 8  # the root of 64").replace("sum", "mean")})
    assert not project.explain(source="net work.py:2", last_line=5).hunk
    assert changed_lines(project.explain(source="net work.py:15")) == ["- return x.sum()", "+ return x.mean()"]


def test_a_setting_is_found_by_its_name_in_another_file(project):
    commit = project.commit({"app/config.yaml": "weight-decay: 0.1\n", "README.md": "weight_decay is larger\n"})
    cause = project.explain(where="group 0: weight_decay", source="model.py:9")
    assert cause.change == f"A line that mentions weight_decay, config.yaml:1, changed in {commit[:7]}."
    assert changed_lines(cause) == ["-weight-decay: 0.01", "+weight-decay: 0.1"]
    assert not project.explain(where="group 0: eps").hunk


def test_a_line_is_not_shown_for_an_argument_that_it_kept(project):
    lines = "Adam(weights, lr=0.1, betas=(0.9, {}))\n\n\n\nrun --eps 1 --momentum {}\n"
    project.commit({"app/other.py": lines.format(0.99, 0)})
    project.good = project.state_now()
    project.commit({"app/other.py": lines.format(0.5, 1)})
    assert not any("mentions" in project.explain(where=name).change for name in ("lr", "eps"))
    assert all(f"mentions {name}" in project.explain(where=name).change for name in ("betas", "momentum"))


def test_a_small_diff_is_shown_for_the_likeliest_cause_alone_and_a_large_one_for_none(project):
    project.commit({"app/model.py": UNSCALED, "README.md": "b\n"})
    assert "The only code that differs from the good run's is at model.py:4" in project.explain(likeliest=True).change
    assert not project.explain().hunk
    project.commit({"app/data.bin": "\0"})
    assert not project.explain(likeliest=True).hunk


def test_a_long_hunk_is_cut_around_the_source_and_secrets_are_masked(project, monkeypatch):
    monkeypatch.setattr("farm.driver.diffs.KNOWN", Masker(["declared-secret"]))
    lines = [f"x{number} = {number}" for number in range(1, 400)]
    lines[200:205] = [
        "login('declared-secret')",
        'API_KEY = "written-in-code"',
        "url = 'postgresql://me:hunter2@db'",
        "eos_token = tokenizer.eos_token",
        "y = " + "1" * 5000,
    ]
    project.commit({"app/new.py": "\n".join(lines)})
    hunk = project.explain(source="new.py:201", last_line=210).hunk
    assert len(hunk.splitlines()) < 30 and len(hunk) < 1000 and "more lines are not shown" in hunk
    assert (
        "+login('***')\n+API_KEY = \"***\"\n+url = 'postgresql://me:***@db'\n+eos_token = tokenizer.eos_token" in hunk
    )


def test_a_shallow_clone_says_what_it_lacks_and_a_folder_without_git_says_nothing(project, tmp_path):
    project.commit({"app/model.py": UNSCALED})
    ran, cause = project.state_now(), Cause(part="forward", **ATTENTION)
    project.git("clone", "--depth=1", f"file://{project.path}", str(tmp_path / "shallow"))
    assert "fetch-depth: 0" in add_changes([cause], [], tmp_path / "shallow", ran, project.good)
    assert not add_changes([cause], [], tmp_path, ran, project.good) and not cause.hunk
    assert read_code_state("run", tmp_path, ran.commit, True) == CodeState()
