"""Runs the fault zoo through `farm run`, beside a plain reading of whole logs: python -m tests.benchmarks.zoo"""

import argparse
import re
import tempfile
from pathlib import Path
from statistics import fmean, median

from tests.helpers.commands import farm, result_in
from tests.zoo.cases import CAUSES, FAULTS, HEALTHY, first_finding, is_caught, is_explained, suite


def run(folder, name, text, *flags):
    (folder / "zoo.yaml").write_text(text)
    done = farm(
        "run", "zoo.yaml", "--out", name, "--num-gpus", 2, *flags, cwd=folder, env={"FARM_HOME": f"{folder}/home"}
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return {job["name"]: job for job in result_in(folder / name)["jobs"]}


def plain_rule_fails(folder, job):
    """Every command exits 0, the smoothed loss falls, and the norm is above zero."""
    for stage in job["stages"]:
        if stage["status"] != "passed":
            return True
        log = (folder / stage["folder"] / "log.txt").read_text()
        losses, norms = ([float(x) for x in re.findall(rf"{name}[=:](\S+)", log)] for name in ("loss", "grad_norm"))
        if losses and not (fmean(losses[-5:]) <= fmean(losses[:5]) and all(norm > 0 for norm in norms)):
            return True
    return False


def gpu_seconds(jobs):
    stages = [stage for job in jobs for stage in job["stages"]]
    return sum(stage["gpus"] * (each["ended"] - each["started"]) for stage in stages for each in stage["attempt_log"])


def main(cases, folder):
    if seeded := [case for case in cases if case.baseline]:
        nights = run(folder, "nights", suite(seeded, planted=False), "--repeat", 3)
        assert all(job["status"] == "passed" for job in nights.values()), nights
    jobs = run(folder, "watched", suite(cases), "--no-record")
    whole = run(folder, "whole", suite(cases, watched=False), "--no-record")
    plain = {case.name: plain_rule_fails(folder / "whole", whole[case.name]) for case in cases}
    print(f"{'case':<28}{'verdict':<11}{'check':<12}{'onset':>6}{'stop':>6}  plain rule")
    delays = []
    for case in cases:
        stage, finding = first_finding(jobs[case.name])
        stop = stage["last_step"] if stage and case.onset else None
        if stop is not None and is_caught(case, jobs[case.name]):
            delays.append(max(stop - case.onset, 0))
        row = f"{case.name:<28}{jobs[case.name]['status']:<11}{finding['check'] if finding else '':<12}"
        print(f"{row}{case.onset or '':>6}{stop or '':>6}  {'fails' if plain[case.name] else 'passes'}")
        if finding and not is_caught(case, jobs[case.name]):
            print(f"    unexpected: {finding['message']}")
        if stage and case.name in CAUSES and not is_explained(case, jobs[case.name]):
            print(f"    cause: {[(each['part'], each['message']) for each in stage['causes'][:1]]}")
        for warning in [] if case.checks else [each for one in jobs[case.name]["stages"] for each in one["warnings"]]:
            print(f"    warning: {warning['message']}")
    faults, healthy = ([case for case in cases if case in group] for group in (FAULTS, HEALTHY))
    caught = sum(is_caught(case, jobs[case.name]) for case in faults)
    alarms = sum(jobs[case.name]["status"] != "passed" for case in healthy)
    print(f"\nfaults caught: {caught} of {len(faults)} (plain rule: {sum(plain[case.name] for case in faults)})")
    explained = [is_explained(case, jobs[case.name]) for case in faults if case.name in CAUSES]
    print(f"first cause right: {sum(explained)} of the {len(explained)} faults in train and resume stages")
    print(f"healthy cases failed: {alarms} of {len(healthy)} (plain rule: {sum(plain[case.name] for case in healthy)})")
    print(f"median steps from onset to stop: {median(delays or [0])}, over {len(delays)} faults that show in training")
    ours, theirs = (gpu_seconds(each[case.name] for case in faults) for each in (jobs, whole))
    print(
        f"GPU-seconds for the faults: {ours:.0f} watched, {theirs:.0f} run to their end ({ours / (theirs or 1):.2f}x)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these cases")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        chosen = [case for case in FAULTS + HEALTHY if case.name in arguments.names or not arguments.names]
        main(chosen, (arguments.keep or Path(scratch)).absolute())
