"""Slow drift on real curves: python -m tests.benchmarks.drift FOLDER

FOLDER holds nanogpt/GROUP/NN.log. A history draws each night's run from one group, and the `baseline` check looks
for drift after every night, as it does in a sweep.
"""

import argparse
import random
import re
from pathlib import Path
from statistics import fmean, median, stdev
from types import SimpleNamespace

from farm.checks.drift import LEAST_SHARE, warn_of_series_drift
from farm.judging.replay import trace_of
from farm.model.context import DRIFT_RUNS, Baseline, Measurement
from farm.model.curve import Curve

RATE, NIGHTS = 0.0005, 200


def drawn(curves, chance, spread):
    while True:
        yield chance.choice(curves), 1.0


def fresh(curves, chance, spread):
    while True:
        yield chance.choice(curves), chance.gauss(1, spread)


def wandering(curves, chance, spread):
    level = chance.gauss(0, 5 * spread)
    while True:
        level = 0.7 * level + chance.gauss(0, 5 * spread * (1 - 0.7**2) ** 0.5)
        yield chance.choice(curves), 1 + level


def held(curves, chance, spread):
    while True:
        yield from [(chance.choice(curves), chance.gauss(1, 5 * spread))] * chance.randint(1, 7)


def spiky(curves, chance, spread):
    while True:
        yield chance.choice(curves), 1.01 if chance.random() < 0.02 else 1.0


NOISES = {
    "as recorded": drawn,
    "twice the variance": fresh,
    "1% high on one night in 50": spiky,
    "five times the noise, correlated": wandering,
    "five times the noise, held for days": held,
}


def first_warning(nights, onset, rate):
    """Returns the night of the first warning and its message, or None. `onset` is the first night that is worse."""
    past, said = {}, []
    context = SimpleNamespace(baseline=Baseline(trends=past))
    check = SimpleNamespace(context=context, warn=lambda message, **_: said.append(message))
    for night in range(onset + 60 if rate else NIGHTS):
        curves, factor = next(nights)
        factor *= 1 + rate * max(night - onset + 1, 0)
        for name, curve in curves.items():
            scaled = Curve(curve.steps, [value * factor for value in curve.values])
            warn_of_series_drift(check, SimpleNamespace(name=name, curve=scaled), 1, LEAST_SHARE)
            now = scaled.summary()
            own = Measurement(str(night), f"{night:010}", now.tail, (now.points, now.last_step))
            past[name] = [*past.get(name, []), own][-DRIFT_RUNS:]
        if said:
            return night, said[0]
    return None


def losses_of(log):
    trace = trace_of(log)
    return {name: trace.curves[name] for kind, name in trace.leads.items() if kind in ("loss", "eval_loss")}


def measure(groups, noise, count, seed):
    alarms, totals, covered, widths = 0, [], [], []
    for number in range(count):
        curves, chance = groups[number % len(groups)], random.Random(f"{seed}-{number}")
        tails = [list(each.values())[-1].summary().tail for each in curves]
        spread = stdev(tails) / fmean(tails)
        alarms += first_warning(noise(curves, chance, spread), 0, 0) is not None
        onset = chance.choice((3, 10, 30, 100))
        night, message = first_warning(noise(curves, chance, spread), onset, RATE) or (10**4, "")
        totals.append(RATE * (night - onset + 1))
        if commits := re.search(r"(\d+)\.\.(\d+)", message):
            covered.append(int(commits[1]) < onset <= int(commits[2]))
            widths.append(int(commits[2]) - int(commits[1]))
    caught = fmean(0 < total < 0.01 for total in totals)
    worst = f"{max(totals):.2%}" if max(totals) < 1 else "missed"
    return f"{alarms} of {count} | {caught:.1%} | {median(totals):.2%} | {worst} | {fmean(covered):.1%} | {median(widths):g}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--histories", type=int, default=300, help="healthy ones, and as many that drift")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--noise", nargs="+", choices=NOISES, default=["as recorded"], metavar="NAME", help=" | ".join(NOISES))  # fmt: skip
    parser.add_argument("--half", choices=("even", "odd"), help="only every second group")
    arguments = parser.parse_args()
    folders = sorted(path for path in (arguments.folder / "nanogpt").iterdir() if path.is_dir())
    folders = folders[arguments.half == "odd" :: 2] if arguments.half else folders
    groups = [list(map(losses_of, sorted(folder.glob("*.log")))) for folder in folders]
    print("noise | healthy warned | reported before 1% | median total | worst | start in range | commits in range")
    for name in arguments.noise:
        print(name, "|", measure(groups, NOISES[name], arguments.histories, arguments.seed), flush=True)
