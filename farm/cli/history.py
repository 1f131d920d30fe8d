"""`farm accept` and `farm history`."""

import json
import time
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from farm.cli import arguments
from farm.cli.guard import print_json
from farm.cli.terminal import print_notes, say
from farm.util.csv_text import as_csv
from farm.util.errors import InputError
from farm.util.text import show_names

if TYPE_CHECKING:
    from farm.history.records import StoredStage

Jobs = Annotated[list[str] | None, Argument(metavar="JOB", help="Only these jobs.", show_default=False)]


def accept(
    run: Annotated[str, Argument(metavar="RUN", help="A run's id or folder, or `last`.", show_default=False)],
    jobs: Jobs = None,
    history: arguments.HistoryAt = None,
) -> None:
    """Make a run the new normal: the jobs named, else those that regressed, else all."""
    from farm.api.run_lookup import run_id
    from farm.history import open_history
    from farm.judging.waivers import needs_waiver

    with open_history(history) as store:
        done = store.accept(run_id(run, jobs or ()), jobs or ())
    print_notes(store.notices)
    for stage in done.stages:
        reach = "" if stage.last_step is None else f", up to step {stage.last_step}"
        say(f"accepted {stage.job} / {stage.stage} of run {stage.run}{reach}")
        for finding in done.findings[stage.job, stage.stage]:
            if needs_waiver(finding):
                say(f"    waived for as long as runs repeat it: {finding.check}: {finding.message}")
            elif not finding.code:
                say(f"    an older farm stored its {finding.check} finding; if that comes again, accept the new run")
        if stage.status == "regressed" and reach:
            say("    it may not show what follows its first finding: run `farm run SUITE --repeat 3` before the code")
            say("    changes, to waive that too and learn a baseline for it; with other code, it can still fail")
    for refusal in done.refused:
        say(f"not accepted: {refusal}")


def history(
    jobs: Jobs = None,
    last: Annotated[int, Option(min=1, metavar="N", help="How many runs of each suite.")] = 10,
    distrust: Annotated[str | None, Option(metavar="RUN", help="Take this run out of the baselines.")] = None,
    series: Annotated[
        str | None, Option(metavar="NAME", help="A metric, or step_seconds, host_memory or gpu_memory.")
    ] = None,
    as_json: arguments.AsJson = False,
    csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    history: arguments.HistoryAt = None,
) -> None:
    """Show each stage's recent runs and their trend, or distrust one."""
    from farm.api.run_lookup import run_id
    from farm.driver.dead_runs import end_dead_runs
    from farm.history import open_history
    from farm.history.records import StoredStage

    if as_json and csv:
        raise InputError("give either --json or --csv")
    if distrust and series is not None:
        raise InputError("--distrust takes a whole stage out of the baselines, so it has no use for --series")
    with open_history(history) as store:
        end_dead_runs(store)
        if series is not None:
            from farm.cli.series_history import print_series

            print_series(store, series, jobs or (), last, "json" if as_json else "csv" if csv else "text")
            return
        if distrust:
            stages = store.distrust(run_id(distrust, jobs or ()), jobs or ())
        else:
            stages = [stage for suite in store.suites() for stage in store.recent(last, suite, jobs or (), verify=True)]
        later_runs = store.judged_against(stages) if distrust else []
    print_notes(store.notices)
    if as_json:
        print_json(json.dumps([asdict(stage) for stage in stages], indent=1))
    elif csv:
        print(as_csv([each.name for each in fields(StoredStage)], map(asdict, stages)), end="")
    elif distrust:
        print("\n".join(f"distrusted {stage.job} / {stage.stage} of run {stage.run}" for stage in stages))
        if later_runs:
            print(f"these later runs were judged against it, and are still trusted: {show_names(later_runs, 10)}")
    else:
        print("\n".join(_trends(stages)) or "no runs match")


def _trends(stages: "list[StoredStage]") -> list[str]:
    from farm.reports.summary import sparkline

    groups: dict[str, list[StoredStage]] = {}
    for stage in stages:
        groups.setdefault(f"{stage.suite}: {stage.job} / {stage.stage}", []).append(stage)
    lines = []
    for name, runs in groups.items():
        losses = [each.final_loss for each in runs if each.final_loss is not None and each.status == "passed"]
        seconds = [each.seconds for each in runs if each.status != "error"]
        lines.append(f"{name}   final loss {sparkline(losses)}   time {sparkline(seconds)}")
        for each in runs:
            loss = "" if each.final_loss is None else f"loss {each.final_loss:.6g}"
            trust = "accepted" if each.accepted else "trusted" if each.trusted else ""
            day = time.strftime("%F", time.gmtime(each.started))
            step = "" if each.last_step is None else f"step {each.last_step}"
            facts = f"{each.status:<9} {step:<11} {loss:<15} {each.seconds:7.1f} s  {(each.commit or '')[:10]:<10}"
            lines.append(f"  {each.run}  {day}  {facts}  {trust or ' '.join(each.reason.split())}".rstrip())
    return lines
