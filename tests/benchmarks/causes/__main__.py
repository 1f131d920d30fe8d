"""Scores the first cause for one-line changes to two real models: python -m tests.benchmarks.causes"""

import argparse
import tempfile
from functools import cache
from pathlib import Path

from farm.model.context import MIN_RUNS
from tests.benchmarks.causes.cases import SETS, read_changes
from tests.benchmarks.causes.runs import Runs

JUDGED = ("passed", "regressed")


def train(runs, changes):
    projects = sorted({change.project for change in changes})
    if new := [project for project in projects if len(runs.healthy(project)) < MIN_RUNS]:
        runs.learn(new)
    if kept := [project for project in projects if project not in new]:
        print(f"The healthy runs of {' and '.join(kept)} are reused. Use a new folder after a change to the probe.\n")
    runs.train(changes)


def outcomes(runs, changes, replay):
    """Each change with its stage's result, or with the new verdict under `--replay`."""
    latest, baseline = runs.latest(), cache(runs.baseline)
    if missing := [change.name for change in changes if change.name not in latest]:
        raise SystemExit(f"{runs.folder} has no run of {len(missing)} of the changes, such as {missing[0]}")
    for change in changes:
        run, stage = latest[change.name]
        again = replay and stage.status in JUDGED
        yield change, runs.judge(run, change.name, stage, baseline(change.project)) if again else stage


def first_finding(outcome):
    return "".join(f"{each.check} at step {each.step}: {each.message}" for each in outcome.findings[:1])


def score_harmful(judged):
    caught = right = 0
    for change, outcome in judged:
        if outcome.status == "passed":
            print(f"{change.name:<36}not caught")
            continue
        cause = outcome.causes[0] if outcome.causes else None
        is_right = cause is not None and change.is_explained_by(cause)
        caught, right = caught + 1, right + is_right
        print(f"{change.name:<36}caught, {'right cause' if is_right else 'WRONG CAUSE' if cause else 'NO CAUSE'}")
        if not is_right:
            print(f"    finding: {first_finding(outcome)}")
            if cause:
                print(f"    cause:   [{cause.part}] {cause.where}: {cause.message}")
            print(f"    wanted:  [{' or '.join(change.parts)}] {change.names}")
    print(f"\nharmful changes caught: {caught} of {len(judged)}")
    print(f"first cause right: {right} of {caught} ({right / (caught or 1):.0%})\n")


def score_harmless(judged):
    for change, outcome in judged:
        print(f"{change.name:<36}{'passed' if outcome.status == 'passed' else 'FALSE ALARM'}")
        if outcome.findings:
            print(f"    finding: {first_finding(outcome)}")
        for warning in outcome.warnings:
            print(f"    warning: {warning.message}")
    print(f"\nharmless changes failed: {sum(outcome.status != 'passed' for _, outcome in judged)} of {len(judged)}\n")


def report(results):
    judged = [(change, outcome) for change, outcome in results if outcome.status in JUDGED]
    if harmful := [each for each in judged if each[0].parts]:
        score_harmful(harmful)
    if harmless := [each for each in judged if not each[0].parts]:
        score_harmless(harmless)
    print(f"crashed or not judged, and so left out above: {len(results) - len(judged)}")
    for change, outcome in results:
        if outcome.status not in JUDGED:
            print(f"{change.name:<36}{outcome.status}: {first_finding(outcome) or outcome.reason}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", nargs="+", choices=SETS, help="the default is development and harmless")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only these changes")
    parser.add_argument("--folder", type=Path, help="keep the runs here, and reuse the healthy ones that it has")
    parser.add_argument("--replay", action="store_true", help="judge the folder's events again, without training")
    arguments = parser.parse_args()
    if arguments.replay and not arguments.folder:
        parser.error("--replay needs --folder")
    changes = [
        change for name in dict.fromkeys(arguments.set or ("development", "harmless")) for change in read_changes(name)
    ]
    if arguments.only:
        if unknown := set(arguments.only) - {change.name for change in changes}:
            parser.error(f"the chosen sets have no change named {', '.join(sorted(unknown))}")
        changes = [change for change in changes if change.name in arguments.only]
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs((arguments.folder or Path(scratch)).absolute())
        if not arguments.replay:
            train(runs, changes)
        report(list(outcomes(runs, changes, arguments.replay)))


if __name__ == "__main__":
    main()
