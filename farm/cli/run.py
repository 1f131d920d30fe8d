"""`farm run`, `farm watch` and `farm demo`."""

import os
import shlex
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from farm.cli import arguments
from farm.cli.terminal import print_summary, reported_to_github, say, stopping_on_signals
from farm.util.errors import InputError

if TYPE_CHECKING:
    from farm.cli.live import Display
    from farm.driver.options import Options
    from farm.model.plan import Plan
    from farm.model.result import RunResult
    from farm.remote.client import RemoteRun
    from farm.remote.slurm import SlurmRun

print_now = partial(print, end="", flush=True)


def run_in_terminal(
    plan: "Plan",
    options: "Options",
    work: "Callable[[Plan, Options], RunResult] | None" = None,
    display: "type[Display] | None" = None,
    reviewed: bool = False,
) -> "RunResult":
    """With `reviewed`, the summary is followed by a list of what was examined."""
    from farm.api.sweeps import run_plan
    from farm.cli.live import live_display

    shown = replace(options, display=partial(display or live_display, reviewed=reviewed), say=say)
    with stopping_on_signals(options.interruption):
        return reported_to_github(lambda: (work or run_plan)(plan, shown))


def _wait_for(remote: "RemoteRun | SlurmRun") -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        remote.follow(print_now)
    except KeyboardInterrupt:
        print("stopping the remote run; interrupt again to leave it", file=sys.stderr)
        remote.stop()
        remote.follow(print_now)


def _run_in_slurm(plan: "Plan", options: "Options", wanted: list[str], detach: bool) -> int:
    from farm.remote.slurm import SlurmRun

    submitted = SlurmRun.submit(plan, options, wanted)
    print(f"submitted as Slurm job {submitted.job}, with {shlex.join(wanted)}", flush=True)
    if detach:
        print(f"follow it with `farm status`, `farm logs` and `farm stop`\n{submitted.run}")
        return 0

    def follow() -> "RunResult":
        _wait_for(submitted)
        result = submitted.result()
        if not submitted.is_reported():
            print_summary(result, submitted.folder.path)
        return result

    return reported_to_github(follow).exit_status


def _follow(remote: "RemoteRun") -> "RunResult":
    _wait_for(remote)
    remote.fetch()
    print(f"the run folder was brought to {remote.folder.path}")
    return remote.result()


def run(
    suite: arguments.Suite,
    sbatch_options: Annotated[
        list[str] | None, Argument(metavar="[-- SBATCH OPTIONS]", help="For --slurm.", show_default=False)
    ] = None,
    out: arguments.Out = None,
    select: arguments.Select = None,
    address: arguments.Address = None,
    slurm: Annotated[bool, Option("--slurm", help="Run in a new Slurm allocation.")] = False,
    nodes: Annotated[int | None, Option(min=1, metavar="N", help="For --slurm. Default: the most a stage has.")] = None,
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
    detach: Annotated[bool, Option("--detach", help="With --slurm or an http address: submit, and return.")] = False,
    bisect: Annotated[bool, Option("--bisect", help="Find the commit behind each new failure.")] = False,
    bisect_budget: Annotated[str, Option(metavar="TIME", help="How long --bisect may take in all.")] = "30m",
    strict: arguments.Strict = False,
    verbose: arguments.Verbose = False,
) -> None:
    """Run a suite."""
    from farm.api.sweeps import plan_for
    from farm.cli.dry_run import print_plan
    from farm.driver.options import Options
    from farm.driver.pruning import prune_after_run
    from farm.remote.client import RemoteRun
    from farm.remote.sbatch import request

    options = Options(
        out=out,
        address=address,
        num_cpus=num_cpus,
        num_gpus=num_gpus,
        cpu=cpu,
        wait_for_nodes=arguments.seconds("--wait-for-nodes", wait_for_nodes),
        fail_fast=fail_fast,
        strict=strict,
        history=history,
        record=not no_record,
        require_baseline=require_baseline,
        repeat=repeat,
        bisect_budget=arguments.seconds("--bisect-budget", bisect_budget) if bisect else None,
    )
    if slurm and address:
        raise InputError("--slurm starts a Ray of its own, so it does not go with --address")
    if not slurm and (nodes or sbatch_options):
        extra = (
            "--nodes needs" if nodes else f"a run takes one suite, and {shlex.join(sbatch_options or ())} would need"
        )
        raise InputError(f"{extra} --slurm")
    if detach and not (slurm or options.is_remote):
        raise InputError("--detach needs --address http://... or --slurm")
    plan = plan_for(suite, select or (), options, rerun_failed)
    wanted = request(plan, options, nodes, sbatch_options or ()) if slurm else []
    if dry_run:
        print_plan(plan)
        if slurm:
            print(f"\nsbatch would be asked for {shlex.join(wanted)}")
    elif slurm:
        raise Exit(_run_in_slurm(plan, options, wanted, detach))
    elif not options.is_remote:
        raise Exit(run_in_terminal(plan, options).exit_status)
    elif detach:
        run_id = RemoteRun.submit(plan, options).run
        prune_after_run(plan, replace(options, say=say))
        print(f"submitted; follow it with `farm status`, `farm logs` and `farm stop`\n{run_id}")
    else:
        result = reported_to_github(lambda: _follow(RemoteRun.submit(plan, options)))
        prune_after_run(plan, replace(options, say=say))
        raise Exit(result.exit_status)


def watch(
    command: arguments.Command,
    out: arguments.Out = None,
    steps: arguments.Steps = None,
    exit_after: Annotated[int | None, Option(min=1, metavar="N", help="End it after N steps.")] = None,
    timeout: Annotated[str | None, Option(metavar="TIME", help="Such as 30m.")] = None,
    stall: Annotated[str | None, Option(metavar="TIME", help="The longest wait for the next step.")] = None,
    asserts: arguments.Asserts = None,
    checks: arguments.Checks = None,
    profile: arguments.Profile = "auto",
    series: arguments.SeriesNames = None,
    patterns: arguments.Patterns = None,
    seed: arguments.Seed = None,
    strict: arguments.Strict = False,
    verbose: arguments.Verbose = False,
) -> None:
    """Run one command as a train stage, and stop it if it goes wrong."""
    from farm.api.arguments import chosen_checks, stage_info, valid_patterns
    from farm.api.one_stage import one_stage_plan
    from farm.cli.live import Echo
    from farm.driver.options import Options

    chosen, sources = chosen_checks(checks, asserts)
    limits = {"steps": steps, "exit_after": exit_after, "stall": arguments.seconds("--stall", stall)}
    plan = one_stage_plan(
        "watch",
        command,
        sources,
        info=stage_info(arguments.series_names(series), profile, caller="watch", **limits),
        timeout=arguments.seconds("--timeout", timeout),
        checks=chosen,
        patterns=valid_patterns(patterns),
        seed=seed,
    )
    # People run the same command line with other code and settings all day, so it gets no baseline.
    options = Options(out=out, use_history=False, strict=strict, num_cpus=len(os.sched_getaffinity(0)))
    raise Exit(run_in_terminal(plan, options, display=Echo, reviewed=True).exit_status)


def demo(out: arguments.Out = None, verbose: arguments.Verbose = False) -> None:
    """Run the bundled suite: healthy jobs, and one with a planted fault."""
    import farm.jobs
    from farm.api.one_stage import visible_gpus
    from farm.api.sweeps import plan_for
    from farm.driver.options import Options

    options = Options(out=out, use_history=False, num_cpus=max(len(os.sched_getaffinity(0)), 3))
    options = replace(options, cpu=not (options.allocation.gpus if options.allocation else visible_gpus()))
    result = run_in_terminal(plan_for(Path(farm.jobs.__file__).with_name("demo.yaml"), (), options), options)
    *healthy, planted = sorted(result.jobs, key=lambda job: job.name == "planted-fault")
    stage = planted.stages[0]
    caught = stage.stopped_early and any(finding.check == "finite" for finding in stage.findings)
    if caught and all(job.status == "passed" for job in healthy):
        print("The demo went as it should: the healthy jobs passed, and the planted fault was caught and stopped.")
    else:
        print("The demo did not go as it should: only planted-fault may fail, and it must.")
        raise Exit(result.exit_status if result.interrupted else 1)
