"""Today's commands open the history and the run folders that release 8a870a5 wrote."""

import json
import shutil
from dataclasses import asdict

from farm.events.codec import encode, read_events
from farm.history.baseline_file import read_baselines, write_baselines
from farm.history.store import History
from tests.helpers.commands import farm, result_in


def assert_kept(stored, today, where="$"):
    """Every stored field is still there with its value. Fields may have been added."""
    if isinstance(stored, dict):
        for name, value in stored.items():
            assert name in today, f"{where}.{name} is gone"
            assert_kept(value, today[name], f"{where}.{name}")
    elif isinstance(stored, list):
        assert len(today) == len(stored), where
        for index, value in enumerate(stored):
            assert_kept(value, today[index], f"{where}[{index}]")
    else:
        assert today == stored or str(today) == str(stored) == "nan", where


def findings_in(folder):
    return [finding for job in result_in(folder)["jobs"] for stage in job["stages"] for finding in stage["findings"]]


def history_of(folder):
    return {row["job"]: row for row in json.loads(farm("history", "--json").stdout) if row["run"] == folder.name}


def test_status_gives_back_every_stored_field(runs):
    for name, folder in runs.items():
        done = farm("status", folder.name, "--json")
        assert done.returncode == (0 if name in ("first", "second", "third") else 1), done.stderr
        assert_kept(result_in(folder), json.loads(done.stdout))


def test_status_shows_every_finding(runs):
    shown = " ".join(farm("status", runs["regressed"]).stdout.split())
    findings = findings_in(runs["regressed"])
    assert len(findings) >= 6
    for finding in findings:
        assert finding["message"] in shown


def test_status_finds_the_last_run(runs):
    done = farm("status")
    assert done.returncode == 1
    assert runs["crashed"].name in done.stdout and "crashed" in done.stdout


def test_explain_gives_the_findings_of_a_run_that_has_no_record(runs):
    done = farm("explain", runs["regressed"].name)
    assert done.returncode == 0 and "has no record of its first updates" in done.stdout
    assert all(finding["message"] in done.stdout for finding in findings_in(runs["regressed"]))


def test_logs(runs):
    assert "the data set is missing" in farm("logs").stdout
    assert "checked 30 and scored 0.63" in farm("logs", runs["first"].name, "script[rate=0.1]", "train").stdout


def test_report_draws_the_stored_charts_and_history(runs):
    page = runs["regressed"] / "report.html"
    charts = page.read_text().count("<svg")
    page.unlink()
    assert farm("report", runs["regressed"].name).stdout.strip() == str(page)
    assert page.read_text().count("<svg") >= charts > 5
    assert "entropy is 0.01 at step 12" in page.read_text()
    assert runs["first"].name in page.read_text()


def test_history(runs, stored_history):
    assert_kept(stored_history, json.loads(farm("history", "--json").stdout))
    lines = farm("history").stdout.splitlines()
    for name, word in {
        "first": "trusted",
        "accepted": "accepted",
        "regressed": "regressed",
        "crashed": "crashed",
    }.items():
        assert any(runs[name].name in line and word in line for line in lines)


def test_dashboard(runs, tmp_path):
    shutil.rmtree(runs["first"])
    index = tmp_path / "site" / "index.html"
    assert farm("dashboard", "--out", "site").stdout.strip() == str(index)
    page = index.read_text()
    assert "entropy is 0.01 at step 12" in page and "the data set is missing" in page
    assert f"since commit <b><code>{result_in(runs['regressed'])['commit'][:10]}" in page
    job = (index.parent / "jobs" / "released--entropy.html").read_text()
    assert runs["first"].name in job and "actor/entropy" in job and "step time" in job
    assert {path.name for path in index.parent.glob("reports/*")} == {
        path.name for path in runs.values() if path.exists()
    }


def test_accept(runs):
    assert farm("accept", runs["regressed"].name, "script").returncode == 0
    rows = history_of(runs["regressed"])
    assert [job for job, row in rows.items() if row["accepted"] and row["trusted"]] == ["script[rate=0.1]"]


def test_distrust(runs):
    done = farm("history", "--distrust", runs["first"].name)
    assert done.returncode == 0
    assert runs["second"].name in done.stdout, "the runs that were judged against it are named"
    assert {row["trusted"] for row in history_of(runs["first"]).values()} == {False}
    assert {row["trusted"] for row in history_of(runs["second"]).values()} == {True}


def test_rerun_failed_runs_only_the_job_that_crashed(runs, tmp_path):
    done = farm("run", "suite.yaml", "--rerun-failed", "--require-baseline", "--num-gpus", 1, "--out", "again")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [job["name"] for job in result_in(tmp_path / "again")["jobs"]] == ["script[rate=0.1]"]


def test_events_decode_with_every_field(runs):
    """No command prints a stage's events, so this one test has to import the codec."""
    types = set()
    for path in (path for folder in runs.values() for path in folder.rglob("events.jsonl")):
        stored = [json.loads(line) for line in path.read_text().splitlines()]
        for record, event in zip(stored, read_events(path), strict=True):
            assert_kept(record, asdict(event) | {"type": json.loads(encode([event]))["type"]}, str(path))
            types.add(record["type"])
    assert len(types) == 13, "the archive holds every type of event except Notice and Link"


def test_the_releases_baselines_can_be_moved(runs, tmp_path):
    source, target = History(), History("other.db")
    write_baselines(tmp_path / "baselines.json", source.export_baselines())
    target.import_baselines(read_baselines(tmp_path / "baselines.json"))
    trusted = {(each.run, each.job, each.stage) for each in source.recent(9) if each.trusted}
    assert {(each.run, each.job, each.stage) for each in target.recent(9)} == trusted != set()
    assert "/srv/project" not in (tmp_path / "baselines.json").read_text()
