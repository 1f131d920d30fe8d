"""Small metric files, and what `check` makes of them."""

import json
import math
from pathlib import Path

from farm.api import check
from farm.judging.replay import judge_runs
from farm.model.context import Context

STEPS = list(range(1, 21))
GOOD = [round(1 + 2 * math.exp(-step / 6) + 0.003 * (step % 3), 4) for step in STEPS]
FLAT = [round(2.8 + 0.003 * (step % 3), 4) for step in STEPS]


def table(header, row, losses=GOOD, steps=STEPS):
    """`row` is a format with {s} for the step and {v} for the loss."""
    rows = [row.format(s=step, v=loss, c=str(loss).replace(".", ",")) for step, loss in zip(steps, losses, strict=True)]
    return "".join(f"{line}\n" for line in [*([header] if header else []), *rows])


def records(losses=GOOD, **more):
    return [{"step": step, "loss": loss, **more} for step, loss in zip(STEPS, losses, strict=True)]


def json_lines(values):
    return "".join(json.dumps(each) + "\n" for each in values)


def save(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def verdicts(name, text):
    return judge_runs(save(name, text), Context())


def statuses(name, text, **arguments):
    return {job.name.removeprefix(name): job.status for job in check(save(name, text), **arguments).jobs}
