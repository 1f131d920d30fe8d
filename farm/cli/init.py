"""`farm init` and `farm schema`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from farm.cli import arguments
from farm.cli.guard import print_json
from farm.cli.run import run_in_terminal
from farm.util.errors import InputError

_SHORTEST_TRIAL = 50


def init(
    command: arguments.Command,
    suite: Annotated[Path, Option("--suite", metavar="FILE", help="The suite to write.")] = Path("farm.yaml"),
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="The longest trial, in steps. By default, as many as it takes.")
    ] = None,
    timeout: Annotated[str, Option(metavar="TIME", help="The longest trial, in time.")] = "5m",
    profile: arguments.Profile = "auto",
    seed: arguments.Seed = None,
    verbose: arguments.Verbose = False,
) -> None:
    """Run a training command briefly, show what can be read from it, and write a suite."""
    from farm.api.arguments import stage_info
    from farm.api.one_stage import one_stage_plan, shell_python
    from farm.driver.options import Options
    from farm.events.codec import read_events
    from farm.model.paths import RunFolder
    from farm.suite.starter import starter_suite

    if suite.exists() or not suite.absolute().parent.is_dir():
        raise InputError(f"{suite} exists already, or its folder does not; name another file with --suite")
    info = stage_info(None, profile, exit_after=steps or _SHORTEST_TRIAL, open_ended=steps is None)
    seconds = arguments.seconds("--timeout", timeout)
    plan = one_stage_plan("init", command, {}, shell_python(command), info=info, timeout=seconds, seed=seed)
    stage = plan.jobs[0].stages[0]
    result = run_in_terminal(plan, Options(use_history=False, num_cpus=int(stage.resources.cpus)), reviewed=True)
    if result.interrupted:
        raise KeyboardInterrupt
    trial = result.jobs[0].stages[0]
    timed_out = bool(trial.findings) and trial.findings[0].check == "timeout"
    if trial.status == "error" or (trial.status == "crashed" and not (timed_out and trial.series)):
        raise InputError("the command failed, so no suite was written; its last lines are above")
    folder = RunFolder.for_run(result.run).stage("init", "train")
    rl_has_steps = profile == "rl" and trial.last_step is not None
    if not (trial.series.keys() & {"loss", "eval_loss", "reward"} or trial.sketch or rl_has_steps):
        raise InputError(
            "no loss could be read, so no suite was written. Print `step=N loss=X`, call "
            f"farm.report(step, loss=X), or find a regular expression with `farm check {folder.log()} --pattern ...` "
            "and put it under `patterns`"
        )
    text = starter_suite(suite, plan.jobs[0], trial, timed_out, read_events(folder.events()))
    suite.write_text(text, encoding="utf-8", errors="surrogateescape")
    print(f"\nwrote {suite}. Next, `farm run {suite} --repeat 3` learns its baseline, and `farm run {suite}` judges.")


def schema() -> None:
    """Print the suite's JSON Schema, for editors."""
    from farm.suite.schema import suite_schema

    print_json(json.dumps(suite_schema(), indent=1))
