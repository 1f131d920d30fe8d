"""Scores what `farm run` says of faults and of healthy scripts with no history: python -m tests.benchmarks.first_night"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests.benchmarks.first_night.scoring import alarms_of, label, score
from tests.helpers.commands import farm, result_in


def sweep(folder, out, names, *flags, faulty=False):
    print(f"running {len(names)} jobs into {folder / out}", file=sys.stderr)
    chosen = [word for name in names for word in ("-k", name)]
    places = ["--out", folder / out, "--history", folder / "history.db"]
    env = {"FAULT": str(int(faulty)), "FARM_HOME": str(folder / "home")}
    done = farm("run", "suite.yaml", *places, *chosen, *flags, cwd=folder / "cases", env=env)
    if not (folder / out / "result.json").exists():
        sys.exit(done.stdout + done.stderr)
    jobs = {job["name"]: job for job in result_in(folder / out)["jobs"]}
    if missing := [name for name in names if name not in jobs]:
        sys.exit(f"suite.yaml has no job named {', '.join(missing)}")
    return {name: jobs[name] for name in names}


def print_faults(jobs, faults):
    """Prints a row for each fault, and returns the totals."""
    scores = {name: score(job, faults[name]) for name, job in jobs.items()}
    print(f"\n{'fault':<30}{'outcome':<13}{'onset':>5}{'delay':>7}  alarm")
    for name, each in scores.items():
        delay = "" if each.delay is None else each.delay
        note = "(it needs history)" if faults[name].get("needs_history") else ""
        print(f"{name:<30}{each.outcome:<13}{faults[name]['onset']:>5}{delay:>7}  {each.alarm} {note}".rstrip())
        if each.cause:
            print(f"    {each.cause}")
    right = {name for name, each in scores.items() if each.outcome == "right"}
    alarmed = sum(bool(each.alarm) for each in scores.values())
    totals = [f"faults with a finding or a warning: {alarmed} of {len(jobs)}"]
    totals.append(f"faults with the right first cause: {len(right)} of {len(jobs)}")
    for family in dict.fromkeys(faults[name]["family"] for name in jobs if "family" in faults[name]):
        members = {name for name in jobs if faults[name].get("family") == family}
        totals.append(f"    {family}: {len(members & right)} of {len(members)}")
    delays = [each.delay for each in scores.values() if each.delay is not None]
    totals.append(f"median updates from onset to a right cause: {f'{median(delays):g}' if delays else 'none'}")
    return totals


def print_healthy(jobs):
    """Prints a row for each healthy run, and returns the totals."""
    print(f"\n{'healthy run':<30}status")
    for name, job in jobs.items():
        print(f"{name:<30}{job['status']}")
        for stage in job["stages"]:
            for kind, alarm in alarms_of(stage):
                print(f"    {label(kind, alarm)}: {alarm['message']}")
    passed = sum(job["status"] == "passed" for job in jobs.values())
    warnings = [sum(len(stage["warnings"]) for stage in job["stages"]) for job in jobs.values()]
    return [
        f"healthy runs that passed: {passed} of {len(jobs)}",
        f"warnings in healthy runs: {sum(warnings)}, in {sum(map(bool, warnings))} of them",
    ]


def main(source, folder, faults, healthy, repeat):
    # The jobs run in a copy, so that nothing is written beside the cases.
    shutil.copytree(source, folder / "cases", copy_function=shutil.copyfile)
    # `farm run --repeat` stops at the first job that fails, which would leave all the others with no baseline.
    for night in range(1, repeat + 1):
        for name, job in sweep(folder, f"night-{night}", list(dict.fromkeys([*faults, *healthy]))).items():
            if job["status"] != "passed":
                print(f"{name} was {job['status']} on night {night}, so its baseline lacks that run")
    totals = [f"healthy nights in the history: {repeat}"]
    if faults:
        totals += print_faults(sweep(folder, "faults", list(faults), "--no-record", faulty=True), faults)
    if healthy:
        totals += print_healthy(sweep(folder, "healthy", healthy, "--no-record"))
    print("", *totals, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.first_night", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="only these cases, or these families")
    parser.add_argument("--folder", type=Path, metavar="DIR", help="a new or empty folder in which to keep the runs")
    half = parser.add_mutually_exclusive_group()
    half.add_argument("--faults", action="store_true", help="only the sweep with FAULT=1")
    half.add_argument("--healthy", action="store_true", help="only the healthy sweep, which has the faults' jobs too")
    parser.add_argument("--cases", type=Path, metavar="FOLDER", help="another folder with suite.yaml and cases.json")
    parser.add_argument("--repeat", type=int, default=0, metavar="N", help="first make a baseline of N healthy runs")
    arguments = parser.parse_args()
    source = (arguments.cases or Path(__file__).with_name("cases")).resolve()
    try:
        cases = json.loads((source / "cases.json").read_text())
        faults, names = cases["faults"], [*cases["faults"], *cases["healthy"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read `faults` and `healthy` from {source / 'cases.json'}: {error}")
    keys = {name: {name, faults.get(name, {}).get("family")} for name in names}
    if unknown := set(arguments.only).difference(*keys.values()):
        parser.error(f"no case or family is named {', '.join(sorted(unknown))}")
    names = [name for name in names if not arguments.only or keys[name].intersection(arguments.only)]
    faults = {name: faults[name] for name in names if name in faults and not arguments.healthy}
    if arguments.faults and not faults:
        parser.error("none of these cases has a fault")
    if arguments.repeat < 0:
        parser.error("--repeat cannot be negative")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).resolve()
        if folder.is_relative_to(source) or folder.is_file() or any(folder.glob("*")):
            parser.error("--folder must be a new or empty folder outside the cases, so that the history starts empty")
        main(source, folder, faults, [] if arguments.faults else names, arguments.repeat)
