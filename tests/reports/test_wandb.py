import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from farm.reports.wandb_worker import upload
from tests.helpers.commands import farm
from tests.helpers.judging import falling

SUITE = """
    wandb: {project: nightly, checkpoint: true}
    jobs:
      - {name: bad, stages: [{kind: train, run: python fake.py nan=20 steps=600 pace=0.05}]}
      - name: good
        stages:
          - kind: train
            run: python fake.py; mkdir ${{ job.dir }}/step-30; echo weights > ${{ job.dir }}/step-30/a; ln -s step-30 ${{ job.dir }}/final
            checkpoint: ${{ job.dir }}/fin*
            checks: {checkpoint: false}
"""


def offline_records(folder):
    """A .wandb file is a LevelDB log: after a header, pieces with a length and a kind, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, payload, records = next(folder.glob("*.wandb")).read_bytes(), 7, b"", {}
    while position + 7 <= len(data):
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        payload, position = payload + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):
            record, payload = Record.FromString(payload), b""
            records.setdefault(name := record.WhichOneof("record_type"), []).append(getattr(record, name))
        position += (left := -position % 32768) * (left < 7)
    return records


def values_of(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_offline_runs_hold_metrics_verdict_alert_and_one_final_artifact(run_suite):
    ran = run_suite(SUITE)
    runs = {
        each["run"][0].display_name: each for each in map(offline_records, (ran.folder / "wandb").glob("offline-run-*"))
    }
    bad, good = runs.pop("bad/train"), runs.pop("good/train")
    assert not runs and bad["run"][0].run_group == good["run"][0].run_group == ran.result.run
    assert [values_of(row.item)["_step"] for row in good["history"]] == list(range(1, 31))
    summary = values_of(item for record in bad["summary"] for item in record.update)
    assert summary["verdict"] == "regressed" and "loss is NaN at step 20" in summary["findings"][0]
    assert (len(bad["alert"]), "alert" in good, "artifact" in bad) == (1, False, False)
    assert [list(artifact.aliases).count("final") for artifact in good["artifact"]] == [1]
    (entry,) = good["artifact"][0].manifest.contents
    assert Path(entry.local_path).parent.name == "final" and entry.skip_cache


class Api(BaseHTTPRequestHandler):
    """Enough of W&B's GraphQL for its real client to find a run and scan its history."""

    RUNS = {"new111": ("twin", 2500), "old222": ("twin", 30)}
    down = False

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps({"data": self.answer(request["query"], request.get("variables") or {})}).encode()
        self.send_response(503 if self.down else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def node(self, run):
        keys = {"lastStep": self.RUNS[run][1] - 1, "keys": {}}
        return {
            "id": run,
            "name": run,
            "displayName": self.RUNS[run][0],
            "state": "finished",
            "historyKeys": keys,
            "config": "{}",
            "summaryMetrics": "{}",
            "systemMetrics": "{}",
            "tags": [],
        }

    def answer(self, query, variables):
        if re.search(r"\bruns\(", query):
            ((field, wanted),) = json.loads(variables["filters"]).items()
            assert variables["order"] == "-created_at"
            edges = [{"node": node, "cursor": ""} for node in map(self.node, self.RUNS) if node[field] == wanted]
            return {
                "project": {
                    "runCount": len(edges),
                    "readOnly": False,
                    "runs": {"edges": edges, "pageInfo": {"endCursor": None, "hasNextPage": False}},
                }
            }
        run = next((each for each in variables.values() if isinstance(each, str) and each in self.RUNS), None)
        if run is None:
            return {
                "viewer": {"id": "me", "entity": "team", "username": "me", "flags": "{}", "teams": {"edges": []}},
                "serverInfo": {"features": []},
            }
        rows = [json.dumps({"_step": step, "train/loss": loss}) for step, loss in enumerate(falling(self.RUNS[run][1]))]
        page = rows[variables.get("minStep", 0) : variables.get("maxStep")]
        return {
            "project": {
                "run": self.node(run)
                | {"history": page, "parquetHistory": {"parquetUrls": [], "liveData": [{"_step": 0}]}}
            }
        }


@pytest.fixture
def api(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"BASE_URL": f"http://127.0.0.1:{server.server_port}", "API_KEY": "k" * 40, "MODE": "online"}
        for name, value in (settings | dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield
        server.shutdown()


def test_an_existing_run_by_name_or_id_with_its_whole_history(api):
    done = farm(
        "check", "wandb://team/p/twin", "--json", "--assert", "train/loss < 2", "--checks", "{progress: {values: 2500}}"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (
        "2 W&B runs are called 'twin'; the newest, new111"
        in json.loads(done.stdout)["jobs"][0]["stages"][0]["notices"][0]
    )
    old = "wandb://team/p/old222"
    assert farm("check", "wandb://team/p/new111", *["--baseline", old] * 3).returncode == 1
    absent = farm("check", "wandb://team/p/none")
    assert absent.returncode == 2 and "no W&B run" in absent.stderr


@pytest.mark.parametrize("trouble", ["outage", "no key"])
def test_trouble_costs_one_warning_and_no_verdict(run_suite, api, monkeypatch, tmp_path, trouble):
    monkeypatch.setattr(Api, "down", True)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")
    if trouble == "no key":
        monkeypatch.delenv("WANDB_API_KEY")
        monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    ran = run_suite(SUITE)
    assert ran.statuses == {"bad": "regressed", "good": "passed"} and ran["bad"].last_step < 30
    assert len(ran.result.notices) == 1 and "W&B" in ran.result.notices[0]


def test_a_slow_server_gets_as_long_as_wandb_itself_gives_it(monkeypatch):
    import wandb

    def init(settings, **_):
        raise TimeoutError(settings.init_timeout)

    monkeypatch.setattr(wandb, "init", init)
    names = ("project", "entity", "mode", "id", "suite", "commit", "name", "links", "kind", "status", "hardware")
    with pytest.raises(TimeoutError, match="90"):
        upload(dict.fromkeys(("plan", "run", "stage"), dict.fromkeys(names, "x")) | {"job": "j"})
