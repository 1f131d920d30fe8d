"""`farm run`, `farm watch` and `farm demo`."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from farm.cli import arguments
from farm.driver.options import Options
from farm.util.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Callable

    from farm.model.plan import Plan
    from farm.model.result import RunResult


def published(work: Callable[[], RunResult]) -> RunResult:
    from farm.reports import github

    with github.commands_off():
        result = work()
    github.publish(result)
    return result


def sweep(plan: Plan, options: Options) -> RunResult:
    from farm.driver.runs import run_plan

    return published(lambda: run_plan(plan, options))


def run(
    suite: arguments.Suite,
    out: arguments.Out = None,
    select: arguments.Select = None,
    address: arguments.Address = None,
    num_cpus: arguments.NumCpus = None,
    num_gpus: arguments.NumGpus = None,
    cpu: arguments.Cpu = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and what it needs.")] = False,
    fail_fast: Annotated[bool, Option("--fail-fast", help="Cancel all at the first failure.")] = False,
    history: arguments.HistoryAt = None,
    no_record: Annotated[bool, Option("--no-record", help="Judge against history, and add nothing to it.")] = False,
    require_baseline: Annotated[bool, Option("--require-baseline", help="Exit 3 if a stage has none.")] = False,
    repeat: Annotated[int, Option(min=1, metavar="N", help="Run N times, to seed a baseline.")] = 1,
    rerun_failed: Annotated[bool, Option("--rerun-failed", help="Only jobs that did not pass last time.")] = False,
    wait_for_nodes: Annotated[str | None, Option(metavar="TIME", help="How long to wait for nodes that fit.")] = None,
    detach: Annotated[bool, Option("--detach", help="With an http address: submit, and return.")] = False,
    bisect: Annotated[bool, Option("--bisect", help="Find the commit behind each new failure.")] = False,
    bisect_budget: Annotated[str, Option(metavar="TIME", help="How long --bisect may take in all.")] = "30m",
) -> None:
    """Run a suite."""
    from farm.driver.run_lookup import jobs_to_rerun
    from farm.suite.loader import load_plan

    remote = bool(address and address.startswith(("http://", "https://")))
    if address and (num_cpus, num_gpus) != (None, None):
        raise InputError("--num-cpus and --num-gpus size the embedded Ray, so they do not go with --address")
    if (detach and not remote) or (remote and (bisect or repeat > 1)):
        raise InputError("--detach needs --address http://..., and --bisect and --repeat do not work with one")
    submitted = json.loads(os.environ.pop("FARM_SUBMITTED", "{}"))
    plan = load_plan(suite, select=select or (), cpu=cpu)
    names = jobs_to_rerun(plan, out) if rerun_failed else submitted.get("jobs")
    if names is not None:
        plan = replace(plan, jobs=tuple(job for job in plan.jobs if job.name in names))
    if not plan.jobs:
        raise InputError("no job was selected: every one passed in the last run")
    options = Options(
        out=out,
        address=address,
        num_cpus=num_cpus,
        num_gpus=num_gpus,
        wait_for_nodes=arguments.seconds("--wait-for-nodes", wait_for_nodes),
        fail_fast=fail_fast,
        history=history,
        record=not no_record,
        require_baseline=require_baseline,
        repeat=repeat,
        bisect_budget=arguments.seconds("--bisect-budget", bisect_budget) if bisect else None,
        run_id=submitted.get("run"),
        commit=submitted.get("commit"),
        dirty=submitted.get("dirty", False),
    )
    if dry_run:
        from farm.cli.dry_run import print_plan

        print_plan(plan)
    elif remote:
        from farm.cli.remote import run_remotely

        raise Exit(run_remotely(plan, options, cpu, detach))
    else:
        raise Exit(sweep(replace(plan, path=Path(submitted["suite_path"])) if submitted else plan, options).exit_status)


def watch(
    command: arguments.Command,
    out: arguments.Out = None,
    steps: arguments.Steps = None,
    exit_after: Annotated[int | None, Option(min=1, metavar="N", help="End it after N steps.")] = None,
    timeout: Annotated[str | None, Option(metavar="TIME", help="Such as 30m.")] = None,
    stall: Annotated[str | None, Option(metavar="TIME", help="The longest wait for the next step.")] = None,
    asserts: arguments.Asserts = None,
    checks: arguments.Checks = None,
    profile: arguments.Profile = "supervised",
    series: arguments.SeriesNames = None,
    patterns: arguments.Patterns = None,
) -> None:
    """Run one command as a train stage, and stop it if it goes wrong."""
    from farm.cli import one_stage
    from farm.model.plan import StagePlan

    chosen, sources = one_stage.chosen_checks(checks, asserts)
    limits = {"steps": steps, "exit_after": exit_after, "stall": arguments.seconds("--stall", stall)}
    stage = StagePlan(
        name="train",
        run=one_stage.command_line(command),
        info=one_stage.stage_info(series, profile, **limits),
        resources=one_stage.whole_machine(),
        timeout=arguments.seconds("--timeout", timeout),
        checks=chosen,
        patterns=one_stage.valid_patterns(patterns),
    )
    # The same command line is run with other code and settings all day, so it gets no baseline.
    options = Options(out=out, use_history=False, echo=True, num_cpus=int(stage.resources.cpus))
    raise Exit(sweep(one_stage.one_stage_plan("watch", stage, sources), options).exit_status)


def demo(out: arguments.Out = None) -> None:
    """Run the bundled suite: healthy jobs, and one with a planted fault."""
    import farm.jobs
    from farm.cli.one_stage import visible_gpus
    from farm.suite.loader import load_plan

    plan = load_plan(Path(farm.jobs.__file__).with_name("demo.yaml"), cpu=not visible_gpus())
    result = sweep(plan, Options(out=out, use_history=False, num_cpus=max(len(os.sched_getaffinity(0)), 3)))
    *healthy, planted = sorted(result.jobs, key=lambda job: job.name == "planted-fault")
    stage = planted.stages[0]
    caught = stage.stopped_early and any(finding.check == "finite" for finding in stage.findings)
    if caught and all(job.status == "passed" for job in healthy):
        print("The demo went as it should: the healthy jobs passed, and the planted fault was caught and stopped.")
    else:
        print("The demo did not go as it should: only planted-fault may fail, and it must.")
        raise Exit(result.exit_status if result.interrupted else 1)
