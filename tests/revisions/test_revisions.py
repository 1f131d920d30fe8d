import json
import random

import pytest
from typer.testing import CliRunner

from farm.api.sweeps import run_plan
from farm.cli.app import app
from farm.driver.options import Options
from farm.history.store import History
from farm.revisions.candidates import Candidates
from farm.revisions.compare import compare
from farm.revisions.repository import Repository as Opened
from farm.suite.loader import load_plan
from farm.util.errors import InputError
from tests.helpers.commands import farm
from tests.revisions.repository import Repository, sixty_four_commits, toy

WORSE = {"src/toy/settings.py": "FACTOR = 1.01\n"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    repository = toy(tmp_path_factory.mktemp("toy"))
    return repository, repository.git("rev-parse", "HEAD")


@pytest.fixture
def repository(installed):
    """At its first commit."""
    repository, first = installed
    repository.git("reset", "--quiet", "--hard", first)
    return repository


def bisect(repository, *flags, exit_status):
    """In this process, and so on the shared Ray."""
    done = CliRunner().invoke(app, ["bisect", str(repository.path / "suite.yaml"), "--json", *flags])
    assert done.exit_code == exit_status, done.output
    return json.loads(done.stdout)


def test_the_commit_is_named_among_sixty_four_within_three_rounds(repository):
    culprit, before = sixty_four_commits(repository), repository.state()
    first = repository.git("rev-list", "--max-parents=0", "HEAD")
    words = f"bisect suite.yaml -k toy --good {first} --bad HEAD --json --num-cpus 7 --num-gpus 4"
    done = farm(*words.split(), cwd=repository.path)
    found = json.loads(done.stdout)
    assert (done.returncode, found["first_bad"]) == (0, culprit), done.stderr
    assert found["rounds"] <= 3 and found["steps"] < 45 * found["trials"]
    assert repository.state() == before


def test_compare_judges_the_working_tree_or_a_head_and_touches_nothing(cluster, repository, tmp_path):
    plan = load_plan(repository.path / "suite.yaml")
    (repository.path / "src/toy/settings.py").write_text("FACTOR = 1.01\n")
    before = repository.state()
    worse = compare(plan, Options(out=tmp_path / "out"), "HEAD", None, None)
    assert (
        worse.exit_status == 1 and "1.00% above its baseline of 3 runs" in worse.jobs[0].stages[0].findings[0].message
    )
    stage = worse.jobs[0].stages[0]
    assert stage.comparison.summary.startswith("loss first differs at step 10, by 1%")
    assert stage.causes[0].commit == "uncommitted" and "+FACTOR = 1.01" in stage.causes[0].hunk
    assert 'polyline class="earlier"' in (tmp_path / "out/report.html").read_text()
    assert compare(plan, Options(), "HEAD", "HEAD", None).exit_status == 0
    assert repository.state() == before and not (tmp_path / "home/history.db").exists()


def test_code_from_outside_the_copy_is_an_error_and_never_a_pass(cluster, repository):
    suite = repository.path / "suite.yaml"
    suite.write_text(suite.read_text().replace("toy-train", f"python {repository.path}/src/toy/train.py; toy-train"))
    stage = compare(load_plan(suite), Options(), "HEAD", "HEAD", None).jobs[0].stages[0]
    assert stage.status == "error" and "from the working tree" in stage.findings[0].message


def test_a_nightly_run_names_the_commit_behind_a_new_failure(cluster, repository, tmp_path):
    plan = load_plan(repository.path / "suite.yaml")
    run_plan(plan, Options(repeat=3))
    commits = [repository.commit(files) for files in ({"a": ""}, WORSE, {"b": ""})]
    result = run_plan(plan, Options(out=tmp_path / "out", bisect_budget=300))
    assert result.jobs[0].stages[0].first_bad == commits[1] and commits[1] in (tmp_path / "out/report.html").read_text()
    assert len({stage.run for stage in History().recent(99)}) == 4
    found = bisect(repository, "--run", result.run, exit_status=0)
    assert found["first_bad"] == found["causes"][0]["commit"] == commits[1]
    assert "+FACTOR = 1.01" in found["causes"][0]["hunk"]


def test_several_candidates_and_a_fault_that_does_not_reproduce(cluster, repository):
    commits = [
        repository.commit({"src/toy/__init__.py": "1 / 0"}),
        repository.commit({"src/toy/__init__.py": ""} | WORSE),
    ]
    found = bisect(repository, "--good", "HEAD~2", exit_status=3)
    assert (found["first_bad"], found["candidates"], list(found["skipped"])) == (None, commits, commits[:1])
    repository.commit({"a": ""})
    assert "does not reproduce" in bisect(repository, "--good", "HEAD~1", exit_status=3)["message"]


def test_a_copy_has_its_submodules(tmp_path):
    inner, outer = Repository(tmp_path / "inner"), Repository(tmp_path / "outer")
    inner.commit({"value": "old"})
    outer.git("submodule", "add", str(inner.path), "lib")
    old = outer.commit({})
    Repository(outer.path / "lib").commit({"value": "new"})
    outer.commit({})
    Opened(outer.path).copy(old, tmp_path / "copy")
    assert (tmp_path / "copy/lib/value").read_text() == "old"


def test_a_wrong_revision_and_a_shallow_clone(tmp_path):
    whole = Repository(tmp_path / "whole")
    first, second = whole.commit({}), whole.commit({})
    with pytest.raises(InputError, match="no commit '--all'"):
        Opened(whole.path).resolve("--all")
    with pytest.raises(InputError, match="not an ancestor"):
        Opened(whole.path).between(second, first)
    whole.git("clone", "--depth=1", f"file://{whole.path}", str(tmp_path / "shallow"))
    with pytest.raises(InputError, match="shallow clone"):
        Opened(tmp_path / "shallow").resolve(first)


@pytest.mark.parametrize("seed", range(30))
def test_any_graph_of_sixty_four_needs_at_most_three_rounds_of_seven(seed):
    chance, parents = random.Random(seed), {"0": []}
    for n in range(1, 64):
        parents[str(n)] = [str(n - 1)] if n % 16 else [str(n - 6)]
    for n in (20, 36, 52):
        parents[str(n)].append(str(n - 5))
    culprit, broken = map(str, chance.sample(range(64), 2))
    bad = {culprit}
    for commit, own in parents.items():
        bad |= {commit} if bad & set(own) else set()
    candidates, rounds = Candidates(parents), 0
    while chosen := candidates.choose(7):
        rounds += 1
        for commit in chosen:
            candidates.record(commit, "skip" if commit == broken else "bad" if commit in bad else "good")
    assert (
        rounds <= 3
        and culprit in candidates.remaining()
        and len(set(candidates.remaining()) - {broken, culprit}) <= (culprit == broken)
    )


def test_a_fluke_is_outvoted():
    candidates = Candidates({"a": [], "b": ["a"], "c": ["b"]})
    candidates.record("a", "bad")
    assert candidates.remaining() == ["a"]
    candidates.record("a", "good"), candidates.record("a", "good")
    assert candidates.remaining() == ["b", "c"]
