"""Trains the projects under the real `farm` command, and judges the kept events again."""

import json
import shutil
from dataclasses import replace

from sqlalchemy import create_engine, insert, select

from farm.events.codec import read_events
from farm.history.records import StageKey, pack_trace, unpack_trace
from farm.history.tables import stages
from farm.judging.judge import Judge
from farm.model.context import MIN_RUNS, Baseline, Context, Ending
from farm.model.paths import RunFolder
from farm.suite.loader import load_plan
from tests.benchmarks.causes.cases import write_project
from tests.helpers.commands import farm

# A baseline belongs to the command as it is written, so every job has the same one, in a folder of its own.
STAGE = {
    "kind": "train",
    "run": "cd ${{ job.name }} && python train.py",
    "steps": 30,
    "checks": {"speed": False, "memory": False},
}


class Runs:
    """A folder with the changed projects, a farm home for the healthy runs, and another for the changed ones."""

    def __init__(self, folder):
        self.folder = folder
        self.projects = folder / "projects"

    def home(self, name):
        return self.folder / "homes" / name

    def results(self, home):
        """The folder, job name and result of each stage that has run with this home, oldest first."""
        runs = [RunFolder(path.parent) for path in sorted(self.home(home).glob("runs/*/result.json"))]
        return [(run, job.name, stage) for run in runs for job, stage in run.read_result().all_stages()]

    def healthy(self, project):
        return [each for each in self.results("healthy") if each[1] == project and each[2].status == "passed"]

    def latest(self):
        """The folder and result of each change's latest run, by the change's name."""
        return {job: (run, stage) for run, job, stage in self.results("changed")}

    def suite(self, jobs):
        path = self.projects / "causes.yaml"
        path.write_text(json.dumps({"jobs": [{"name": job, "stages": [STAGE]} for job in jobs]}, indent=1))
        return path

    def sweep(self, home, jobs, *flags):
        env = {"FARM_HOME": str(self.home(home)), "FARM_HISTORY": str(self.home(home) / "history.db")}
        return farm("run", self.suite(jobs), *flags, cwd=self.projects, env=env)

    def learn(self, projects):
        for project in projects:
            write_project(self.projects / project, project)
        done = self.sweep("healthy", projects, "--repeat", MIN_RUNS)
        if done.returncode:
            raise SystemExit(f"a healthy project did not pass:\n{done.stdout}{done.stderr}")

    def train(self, changes):
        for change in changes:
            write_project(self.projects / change.name, change.project, change)
        self.share_baselines(changes)
        done = self.sweep("changed", [change.name for change in changes], "--no-record", "--require-baseline")
        if done.returncode not in (0, 1, 3):
            raise SystemExit(f"the sweep did not finish:\n{done.stdout}{done.stderr}")

    def share_baselines(self, changes):
        """Copies the healthy history, and stores each project's runs under the names of its changes too."""
        self.home("changed").mkdir(parents=True, exist_ok=True)
        copy = shutil.copy(self.home("healthy") / "history.db", self.home("changed"))
        engine = create_engine(f"sqlite:///{copy}")
        with engine.begin() as connection:
            for change in changes:
                query = select(stages).where(stages.c.job == change.project).order_by(stages.c.id)
                for row in connection.execute(query).mappings().all():
                    key = replace(StageKey(**json.loads(row["identity"])), job=change.name)
                    own = {"job": key.job, "baseline": key.digest, "identity": key.identity}
                    connection.execute(insert(stages), {name: row[name] for name in row if name != "id"} | own)
        engine.dispose()

    def baseline(self, project):
        """Judges the healthy runs' events again. Their traces are packed and unpacked, as the history would."""
        traces = []
        for run, job, stage in self.healthy(project):
            verdict = self.judge(run, job, stage, Baseline.of(traces))
            if verdict.status != "passed":
                raise SystemExit(f"a healthy run of {project} now fails: {verdict.findings[0].message}")
            traces.append(unpack_trace(pack_trace(verdict.trace, "[]"), run.path.name)[0])
        return Baseline.of(traces)

    def judge(self, run, job, stage, baseline):
        (plan,) = load_plan(self.suite([job])).jobs[0].stages
        judge = Judge(Context(stage=plan.info, checks=plan.checks, baseline=baseline, code=job))
        judge.feed(read_events(run.stage(job, stage.name).events()))
        return judge.finish(Ending("stopped" if stage.stopped_early else "finished"))
