"""Short ways to put events through the real judge."""

import math
import random

from farm.events import Metrics
from farm.judging.judge import Judge
from farm.model.context import Baseline, Context, Ending, StageInfo


def steps(start=1, every=1, source="log", **series):
    """One event a step, from lists of equal length: steps(loss=[3, 2], lr=[0.1, 0.1])."""
    return [
        Metrics(step=start + index * every, source=source, values=dict(zip(series, map(float, row), strict=True)))
        for index, row in enumerate(zip(*series.values(), strict=True))
    ]


def judge(events, checks=None, *, ending="finished", baseline=None, original=None, **stage):
    context = Context(stage=StageInfo(**stage), checks=checks or {}, baseline=baseline or Baseline(), original=original)
    judging = Judge(context)
    judging.feed(events)
    return judging.finish(Ending(ending))


def findings(verdict, check):
    return [finding for finding in verdict.findings if finding.check == check]


def report(verdict, check):
    return next(each for each in verdict.checks if each.name == check)


def falling(count=40, noise=0.0, seed=0):
    chance = random.Random(seed)
    return [1 + 3 * math.exp(-4 * step / count) + chance.gauss(0, noise) for step in range(count)]


def said(verdict, check):
    return "\n".join(finding.message for finding in findings(verdict, check))
