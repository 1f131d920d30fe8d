"""False alarms and catches on real curves: python -m tests.benchmarks.curves FOLDER

FOLDER holds nanogpt/GROUP/NN.log, megatron/runs/*.json and megatron/resume-{agrees,differs}/CASE/.
"""

import argparse
import random
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from farm.events import Metrics
from farm.judging.replay import judge_file, trace_of
from farm.model.context import Baseline, Context, StageInfo
from farm.readers.files import read_file
from tests.helpers.judging import findings, judge, steps

SHIFTS = (0.01, 0.005, 0.0025)


def shifted(events, shift):
    onset = events[-1].step / 4
    return [
        replace(
            event,
            values={k: v * (1 + shift) if "loss" in k and event.step >= onset else v for k, v in event.values.items()},
        )
        for event in events
    ]


def peers(trace, past):
    """Whether each simpler rule fails the run."""
    name = trace.leads["eval_loss"]
    curve, newest = trace.curves[name], past[-1].curves[name]
    pairs = [(value, newest.at(step)) for step, value in zip(curve.steps, curve.values, strict=True) if newest.at(step)]
    return {
        "5% over the worst final value": curve.values[-1] > 1.05 * max(each.curves[name].values[-1] for each in past),
        "5% from a golden run": any(abs(value - golden) > 0.05 * golden for value, golden in pairs),
        "exact comparison": any(value != golden for value, golden in pairs),
    }


def nanogpt(folder, size):
    failed = {shift: {} for shift in (0, *SHIFTS)}
    caught_at = {shift: [] for shift in (0, *SHIFTS)}
    for group in sorted(path for path in folder.iterdir() if path.is_dir()):
        runs = [[each for each in read_file(log) if isinstance(each, Metrics)] for log in sorted(group.glob("*.log"))]
        traces = [judge(run).trace for run in runs]
        for index, run in enumerate(runs):
            past = [traces[(index + offset) % len(runs)] for offset in range(1, size + 1)]
            for shift, rules in failed.items():
                verdict = judge(shifted(run, shift), baseline=Baseline.of(past))
                for rule, fails in {"farm": verdict.status != "passed", **peers(verdict.trace, past)}.items():
                    rules.setdefault(rule, []).append(fails)
                if verdict.findings:
                    caught_at[shift].append(verdict.findings[0].step / run[-1].step)
                    if not shift:
                        print(f"false alarm, {group.name} run {index}: {verdict.findings[0].message}")
    print(f"\nAgainst {size} runs:", end="")
    print(f"\n{len(failed[0]['farm'])} nanogpt runs failed{'':9}  healthy" + "".join(f"{s:>9.2%}" for s in SHIFTS))
    for rule in failed[0]:
        print(f"{rule:<32}" + "".join(f"{fmean(rules[rule]):>9.1%}" for rules in failed.values()))
    print(f"{'median share run when caught':<41}" + "".join(f"{median(caught_at[s] or [1]):>9.0%}" for s in SHIFTS))


def megatron(folder, twins):
    chance = random.Random(0)
    passed, caught = [], []
    for path in sorted((folder / "runs").glob("*.json")):
        verdict = judge_file(path, Context())
        passed.append(verdict.status == "passed")
        if not passed[-1]:
            print(f"failed, {path.stem}: {verdict.findings[0].message}")
        values = verdict.trace.curves["lm loss"].values
        noise = [later - earlier for earlier, later in pairwise(values)]
        for _ in range(twins):
            twin = [values[0] + chance.choice(noise) - fmean(noise) for _ in values]
            caught.append(bool(findings(judge(steps(loss=twin)), "loss_drop")))
    print(f"\nMegatron runs passed: {fmean(passed):.1%} of {len(passed)}")
    print(f"learns-nothing twins failed by loss_drop: {fmean(caught):.1%} of {len(caught)}")
    for kind, expected in (("resume-agrees", "passed"), ("resume-differs", "regressed")):
        cases = sorted((folder / kind).iterdir())
        contexts = [Context(stage=StageInfo(kind="resume"), original=trace_of(case / "whole.json")) for case in cases]
        right = [judge_file(c / "resumed.json", x).status == expected for c, x in zip(cases, contexts, strict=True)]
        print(f"{kind} sorted rightly: {sum(right)} of {len(right)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--twins", type=int, default=10, help="for each Megatron run")
    parser.add_argument("--runs", type=int, nargs="+", choices=range(3, 10), default=[9], help="baseline sizes")
    arguments = parser.parse_args()
    for size in arguments.runs:
        nanogpt(arguments.folder / "nanogpt", size)
    megatron(arguments.folder / "megatron", arguments.twins)
