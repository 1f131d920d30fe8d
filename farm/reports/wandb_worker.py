"""Reads stages from standard input, uploads each as one W&B run, and answers with that run's URL."""

import json
import os
import sys
import textwrap
from pathlib import Path
from typing import Any

from farm.events.codec import read_events
from farm.judging.judge import Judge
from farm.model.context import Context, Ending, StageInfo
from farm.model.paths import slug

_QUIET = {"WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_MACHINE_INFO": "true"}


def _rows(events: Path) -> dict[int, dict[str, float]]:
    """The stage's metrics in order of step, because W&B drops a value that is logged to an earlier step."""
    judge = Judge(Context(stage=StageInfo(kind="command")))
    if events.exists():
        judge.feed(read_events(events))
    rows: dict[int, dict[str, float]] = {}
    for name, curve in judge.finish(Ending("cancelled")).trace.curves.items():
        for step, value in zip(curve.steps, curve.values, strict=True):
            rows.setdefault(max(step, 0), {})[name] = value
    return dict(sorted(rows.items()))


def upload(request: dict[str, Any]) -> str:
    import wandb

    plan, sweep, stage = request["plan"], request["run"], request["stage"]
    name, logs_itself = f"{request['job']}/{stage['name']}", "wandb" in stage["links"]
    with wandb.init(
        project=plan["project"],
        entity=plan["entity"],
        mode=plan["mode"],
        group=sweep["id"],
        name=name + "/checkpoint" * logs_itself,
        job_type="checkpoint" if logs_itself else stage["kind"],
        tags=[stage["status"]],
        config={
            "suite": sweep["suite"],
            "commit": sweep["commit"],
            "job": request["job"],
            "hardware": stage["hardware"],
        },
        reinit="create_new",
        settings=wandb.Settings(console="off", silent=True, disable_git=True, x_disable_meta=True),
    ) as run:
        for step, values in ({} if logs_itself else _rows(Path(request["events"]))).items():
            run.log(values, step=step)
        said = {
            key: [f"{each[label]}: {each['message']}" for each in stage[key]]
            for key, label in (("warnings", "check"), ("waived", "check"), ("causes", "part"))
        }
        said["findings"] = request["findings"]
        run.summary.update({"verdict": stage["status"], "last_step": stage["last_step"], **said})
        if said["findings"]:
            text = "\n".join(said["findings"] + request["remarks"])
            run.alert(title=f"{stage['status']}: {name}"[:64], text=text[:4000], level="ERROR")
        if request["checkpoint"]:
            artifact = wandb.Artifact(slug(f"{request['job']}-{stage['name']}"), type="model")
            add = artifact.add_dir if os.path.isdir(request["checkpoint"]) else artifact.add_file
            # By default W&B copies the files to a staging folder and again to its cache, both under HOME.
            add(request["checkpoint"], policy="immutable", skip_cache=True)
            run.log_artifact(artifact, aliases=["final"])
        return f"offline run {run.id}" if run.offline else str(run.url)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.pop("WANDB_RUN_ID", None)
    os.environ.update(_QUIET)
    for line in sys.stdin:
        try:
            answer = {"url": upload(json.loads(line))}
        except Exception as error:
            answer = {"error": textwrap.shorten(str(error), 300, placeholder=" ...") or type(error).__name__}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
