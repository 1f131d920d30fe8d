"""`farm init` and `farm schema`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from farm.api.one_stage import one_stage_plan
from farm.cli import arguments
from farm.cli.run import run_in_terminal
from farm.driver.options import Options
from farm.model.context import StageInfo
from farm.model.paths import RunFolder
from farm.suite.schema import suite_schema
from farm.suite.starter import starter_suite
from farm.util.errors import InputError


def init(
    command: arguments.Command,
    suite: Annotated[Path, Option("--suite", metavar="FILE", help="The suite to write.")] = Path("farm.yaml"),
    steps: Annotated[int, Option(min=1, metavar="N", help="The longest trial, in steps.")] = 50,
    timeout: Annotated[str, Option(metavar="TIME", help="The longest trial, in time.")] = "5m",
    verbose: arguments.Verbose = False,
) -> None:
    """Run a training command briefly, show what can be read from it, and write a suite."""

    if suite.exists() or not suite.absolute().parent.is_dir():
        raise InputError(f"{suite} exists already, or its folder does not; name another file with --suite")
    plan = one_stage_plan(
        "init", command, {}, info=StageInfo(exit_after=steps), timeout=arguments.seconds("--timeout", timeout)
    )
    stage = plan.jobs[0].stages[0]
    result = run_in_terminal(plan, Options(use_history=False, num_cpus=int(stage.resources.cpus)))
    if result.interrupted:
        raise KeyboardInterrupt
    trial = result.jobs[0].stages[0]
    timed_out = bool(trial.findings) and trial.findings[0].check == "timeout"
    if trial.status == "error" or (trial.status == "crashed" and not (timed_out and trial.series)):
        raise InputError("the command did not run, so no suite was written; its last lines are above")
    if not trial.series.keys() & {"loss", "eval_loss"} and not trial.sketch:
        log = RunFolder.for_run(result.run).stage("init", "train").log()
        raise InputError(
            f"no loss could be read, so no suite was written. Print `step=N loss=X`, call farm.report(step, loss=X), "
            f"or find a regular expression with `farm check {log} --pattern ...` and put it under `patterns`"
        )
    suite.write_text(starter_suite(suite, stage, trial, timed_out), encoding="utf-8", errors="surrogateescape")
    print(f"\nwrote {suite}. Next, `farm run {suite} --repeat 3` learns its baseline, and `farm run {suite}` judges.")


def schema() -> None:
    """Print the suite's JSON Schema, for editors."""
    print(json.dumps(suite_schema(), indent=1))
