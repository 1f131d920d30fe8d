"""`farm compare` and `farm bisect`."""

import json
import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from typing import Annotated

from typer import Argument, Exit, Option

from farm.cli import arguments
from farm.cli.guard import print_json
from farm.cli.run import run_in_terminal
from farm.cli.terminal import print_lines, print_notes, stopping_on_signals
from farm.util.errors import InputError
from farm.util.masking import KNOWN
from farm.util.text import show_names

_QUICK_STEPS = 8


def compare(
    suite: arguments.Suite,
    base: Annotated[str, Argument(metavar="BASE", help="The revision to learn from.", show_default=False)],
    head: Annotated[
        str | None, Argument(metavar="[HEAD]", help="Default: the working tree.", show_default=False)
    ] = None,
    runs: Annotated[
        int | None, Option(min=3, metavar="N", help="Of the base. Default: 3, or 8 if they differ.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help=f"Compare only the first {_QUICK_STEPS} steps of training.")] = False,
    exit_after: Annotated[int | None, Option(min=1, metavar="N", help="As --quick, with N steps.")] = None,
    out: arguments.Out = None,
    select: arguments.Select = None,
    address: arguments.Address = None,
    num_cpus: arguments.NumCpus = None,
    num_gpus: arguments.NumGpus = None,
    cpu: arguments.Cpu = False,
    strict: arguments.Strict = False,
    verbose: arguments.Verbose = False,
) -> None:
    """Judge a change against its base, with no history."""
    from farm.driver.options import Options
    from farm.model.context import MIN_RUNS
    from farm.revisions.compare import compare as compare_revisions
    from farm.revisions.short_plan import first_steps
    from farm.suite.loader import load_plan

    options = Options(out=out, address=address, num_cpus=num_cpus, num_gpus=num_gpus, strict=strict)
    plan = load_plan(suite, select=select or (), cpu=cpu)
    if quick or exit_after:
        plan, runs = first_steps(plan, exit_after or _QUICK_STEPS), runs or MIN_RUNS
    work = partial(compare_revisions, base=base, head=head, runs=runs)
    raise Exit(run_in_terminal(plan, options, work).exit_status)


def bisect(
    suite: arguments.Suite,
    select: Annotated[str | None, Option("-k", metavar="JOB", help="The job that fails.")] = None,
    good: Annotated[str | None, Option(metavar="REV", help="A revision at which it passes.")] = None,
    bad: Annotated[str | None, Option(metavar="REV", help="A later one at which it fails. Default: HEAD.")] = None,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Take both from this failed run's history.")] = None,
    as_json: arguments.AsJson = False,
    out: arguments.Out = None,
    history: arguments.HistoryAt = None,
    address: arguments.Address = None,
    num_cpus: arguments.NumCpus = None,
    num_gpus: arguments.NumGpus = None,
    cpu: arguments.Cpu = False,
    strict: arguments.Strict = False,
    verbose: arguments.Verbose = False,
) -> None:
    """Name the commit that broke a job. Exit 0 if one is named, else 3."""
    from farm.api.run_lookup import run_id
    from farm.driver.options import Options
    from farm.history import open_history
    from farm.reports.causes import describe_cause, hunk_lines, hunks
    from farm.revisions.blame import bisect_job, bisect_past_run
    from farm.suite.loader import load_plan

    plan = load_plan(suite, select=[select] if select else (), cpu=cpu)
    jobs = [job for job in plan.jobs if job.name == select] or plan.jobs
    if len(jobs) > 1:
        raise InputError(f"name one job with -k; these match: {show_names(job.name for job in jobs)}")
    if (good is None) == (run is None):
        raise InputError("give either --good REV, or --run RUN to take the ends from history")
    options = Options(
        out=out, address=address, num_cpus=num_cpus, num_gpus=num_gpus, strict=strict, say=_say, history=history
    )
    with stopping_on_signals(options.interruption), ExitStack() as stack:
        store = None
        # A history only saves learning the good end, so it may be absent unless a flag names it.
        with ExitStack() if run or history else suppress(InputError):
            store = stack.enter_context(open_history(history))
            stack.callback(print_notes, store.notices)
        if run and store:
            found = bisect_past_run(plan, jobs[0], options, store, run_id(run, [jobs[0].name]))
        else:
            found = bisect_job(plan, jobs[0], options, store, good or "", bad or "HEAD")
    if as_json:
        print_json(json.dumps(KNOWN.value(asdict(found)), indent=1))
    else:
        causes = [(describe_cause(cause), "finding") for cause in found.causes]
        print_lines(
            [(found.message, ""), *causes, *(line for hunk in hunks(found.causes) for line in hunk_lines(hunk))]
        )
    raise Exit(130 if options.interruption.reason else 0 if found.first_bad else 3)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
