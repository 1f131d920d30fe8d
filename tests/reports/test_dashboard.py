"""What the dashboard says, and what it does to its folder."""

import html
import re
import sqlite3
import subprocess
from pathlib import Path

import pytest

from farm.history import open_history
from farm.model.paths import RunFolder
from farm.model.result import JobResult, RunResult, StageResult
from farm.model.verdict import Cause
from farm.reports.dashboard.site import write_site
from farm.reports.html import write_report
from farm.reports.status_history import StatusHistory
from farm.util.errors import InputError
from tests.helpers.histories import Night, commit_of, generate, run_of

NIGHTS = {
    ".": Night(),
    "x": Night(status="regressed", loss=1.05),
    "c": Night(status="crashed"),
    "e": Night(status="error"),
    "a": Night(status="regressed", loss=1.05, accepted=True),
    "r": Night(flaky=True),
    "p": Night(status="regressed", packages={"torch": "9.9"}),
    " ": None,
}


def tell(**jobs):
    """Stores a history in which each job has a letter for each night."""
    stories = list(jobs.values())
    generate(None, list(jobs), len(stories[0]), lambda job, night: NIGHTS[stories[job][night]])


def sql(statement, *values):
    with sqlite3.connect("home/history.db") as connection:
        connection.execute(statement, values)
    connection.close()


def build(out="site"):
    with open_history(None) as history:
        return write_site(history, Path(out).absolute()).read_text()


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def part(page, start, end="</section>"):
    return words(page.partition(start)[2].partition(end)[0])


def cards(page):
    found = map(words, re.findall(r"<article.*?</article>", page, re.DOTALL))
    return {card.split()[2]: card for card in found}


def short(night):
    return commit_of(night)[:10]


def keep_folder(night, stage=None, out=None):
    result = RunResult(run=run_of(night), status="passed", ended=1.0, started=0.0)
    result.jobs = [
        JobResult(name="gpt", stages=[stage or StageResult(name="train", status="passed", folder="stages/gpt/train")])
    ]
    (folder := RunFolder.for_run(result.run, out)).path.mkdir(parents=True, exist_ok=True)
    folder.write_result(result)
    write_report(folder, result, StatusHistory())
    return folder


def test_the_first_page_says_what_broke_since_which_commit_and_why():
    tell(old="..xexx", new=".....c", mended="..xx..", meant="....xa", never="xxxxxx", other="...xcc", torch=".....p")
    found = cards(page := build())
    assert "<h1>5 jobs are failing" in page and list(found) == ["new", "torch", "other", "old", "never"]
    assert f"since commit {short(2)}, on 2026-01-03. Last good: {short(1)}" in found["old"]
    assert "loss is 5.00% above" in found["old"] and "Cause (optimizer): weight_decay is 0.1" in found["old"]
    assert "failing for 3 runs" in found["old"] and "Packages" not in found["old"]
    assert f"since commit {short(5)}" in found["new"] and "rank 0 exited with status 1" in found["new"]
    assert (
        f"in this way since commit {short(4)}" in found["other"] and f"failed since commit {short(3)}" in found["other"]
    )
    assert "never passed" in found["never"] and "torch 2.10.0 -> 9.9" in found["torch"]


def test_a_commit_is_blamed_only_if_it_changed_and_bisecting_overrules_the_night():
    tell(gpt="..x")
    sql("UPDATE farm_runs SET git_commit = ?", commit_of(0))
    assert "The last good run had the same commit" in cards(build())["gpt"]
    sql("UPDATE farm_runs SET git_commit = ? WHERE id = ?", commit_of(2), run_of(2))
    sql("UPDATE farm_summaries SET first_bad = 'abcdef0123456789' WHERE finding IS NOT NULL")
    assert "first bad commit, abcdef0123. It first failed at commit" in cards(build())["gpt"]


def test_a_failure_shows_its_commits_subjects_and_the_changed_code():
    def git(*arguments):
        return subprocess.check_output(
            ["git", "-c", "user.name=t", "-c", "user.email=t@t", *arguments], text=True
        ).strip()

    tell(gpt=".x")
    git("init", "-q")
    for night, subject in ((0, "Add the model"), (1, "Tidy up"), (1, "Drop the <scale>")):
        git("commit", "-q", "--allow-empty", "-m", subject)
        sql("UPDATE farm_runs SET git_commit = ? WHERE id = ?", git("rev-parse", "HEAD"), run_of(night))
    keep_folder(1, StageResult(name="train", status="regressed", causes=[Cause(part="forward", hunk="-q / 8\n+q")]))
    card = cards(build())["gpt"]
    assert "Drop the <scale>" in card and "Tidy up" in card and "Add the model" not in card and "-q / 8" in card
    assert "Any of these 2 commits may be at fault" in card and "since commit" not in card


def test_a_failure_is_explained_by_the_run_in_which_it_began():
    tell(gpt=".xx")
    for night, hunk in ((1, "+the fault"), (2, "+the fault\n+later work")):
        keep_folder(night, StageResult(name="train", status="regressed", causes=[Cause(part="unknown", hunk=hunk)]))
    sql("UPDATE farm_summaries SET cause_part = 'unknown' WHERE finding IS NOT NULL")
    card = cards(build())["gpt"]
    assert "the fault" in card and "later work" not in card and "getting worse" not in card
    sql("UPDATE farm_summaries SET warning_code = 'drift', warning = 'it began in commits a..b' WHERE stage_id = 2")
    assert "getting worse before it failed: it began in commits a..b" in cards(build())["gpt"]


def test_flaky_jobs_and_their_look_alikes():
    tell(retried="...r.....", flapping=".c.c.c...", mended=".xx...c..", rerun=".......c.", lost=".e.e.e.e.")
    flaky = part(build(), 'id="flaky">')
    assert re.findall(r"(\w+) / train", flaky) == ["flapping", "retried"]
    sql("UPDATE farm_runs SET git_commit = ? WHERE id = ?", commit_of(7), run_of(8))
    assert "rerun / train failed and then passed with the same commit" in part(build(), 'id="flaky">')


@pytest.mark.parametrize(
    ("story", "status", "headline"),
    [
        ("...", "passed", "Nothing is failing"),
        ("..a", "regressed", "Nothing is failing"),
        ("..e", "error", "1 job could not be judged"),
        (".xe", "error", "1 job is failing"),
        (".x ", "passed", "1 job is failing"),
        (".. ", "cancelled", "The latest run of nightly did not pass"),
        (".. ", "running", "A run is in progress"),
    ],
)
def test_the_headline_is_never_a_silent_pass(story, status, headline):
    tell(gpt=story, other="...")
    sql("UPDATE farm_runs SET status = ? WHERE id = ?", status, run_of(2))
    assert part(page := build(), "<h1>", "</h1>") == headline
    assert ("No verdict last night: gpt" in page) == story.endswith(" ")


def test_a_job_that_was_removed_weeks_ago_is_set_aside():
    tell(removed=".x" + " " * 20, other="." * 22)
    assert not cards(page := build()) and "1 stage failed when last run" in page


def test_a_stage_is_set_aside_once_its_job_has_passed_a_whole_run_without_it():
    tell(gpt=".x.")
    sql("UPDATE farm_stages SET stage = 'renamed' WHERE run = ?", run_of(2))
    assert not cards(build())
    sql("UPDATE farm_runs SET status = 'cancelled' WHERE id = ?", run_of(2))
    assert "gpt" in cards(build())


def test_gpu_hours():
    tell(gpt="." * 33 + "xx")
    table = re.sub("</t[dh]>", " ", build().partition('class="list figures">')[2])
    # A whole run has two GPUs for 520 s. A stopped one has them for 270 s, and saves 500 GPU-seconds.
    assert "Last night 0.15 0.139 Last 30 days 8.39 0.278 All runs 9.83 0.278" in words(table)


def test_only_reports_that_still_exist_are_linked(tmp_path):
    tell(gpt="...")
    pruned, _ = keep_folder(0), keep_folder(2, out=tmp_path / "out")
    for night in (1, 2):
        RunFolder.for_run(run_of(night)).path.symlink_to(tmp_path / "out")
    assert set(re.findall(r'href="reports/(.*?)/', build())) == {run_of(0), run_of(2)}
    copy = Path(f"site/reports/{run_of(0)}/report.html")
    assert "log.txt" in pruned.report.read_text() and "log.txt" not in copy.read_text()
    pruned.report.unlink()
    assert f'href="jobs/nightly--gpt.html#{run_of(0)}"' in build() and not copy.parent.exists()


def test_damage_costs_one_run_and_is_said():
    tell(gpt="..x")
    sql("UPDATE farm_stages SET trace = x'00' WHERE run = ?", run_of(1))
    assert f"run {run_of(1)} of gpt / train has damaged curves" in (page := build()) and "gpt" in cards(page)


def test_the_first_page_stays_small_when_everything_fails():
    generate(None, 250, 2, lambda job, night: Night(status="regressed", finding="<" * 5000, cause="é" * 5000), points=2)
    assert len((page := build()).encode()) < 1_000_000 and "<h1>250 jobs are failing" in page


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_users_files_outlive_every_build(write):
    tell(gpt="..", dropped="..")
    for name in ("CNAME", ".nojekyll", "jobs/mine.html", "reports/mine/report.html", "nights/deep/x"):
        write(f"site/{name}", "mine")
    own = files_in("site")
    build()
    own[Path("site/jobs/copy.html")] = Path("site/jobs/nightly--gpt.html").read_bytes()
    Path("site/jobs/copy.html").write_bytes(own[Path("site/jobs/copy.html")])
    Path("home/history.db").unlink()
    tell(gpt="..")
    build()
    assert own.items() <= files_in("site").items() and not list(Path("site").rglob("*dropped*"))


@pytest.mark.parametrize("name", ["index.html", "dashboard.js", "jobs", "jobs/nightly--gpt.js", "index.html/x"])
def test_a_file_in_the_way_is_refused_before_anything_is_written(write, name):
    tell(gpt="..")
    write(f"site/{name}", "mine")
    with pytest.raises(InputError, match="was not written by `farm dashboard`"):
        build()
    assert files_in("site") == {Path("site", name): b"mine"}


@pytest.mark.parametrize("name", ["jobs", "index.html"])
def test_no_link_is_followed(tmp_path, name):
    tell(gpt="..")
    build("elsewhere")
    before = files_in("elsewhere")
    Path("site").mkdir()
    Path("site", name).symlink_to(tmp_path / "elsewhere" / name)
    with pytest.raises(InputError, match="was not written by"):
        build()
    assert files_in("elsewhere") == before
