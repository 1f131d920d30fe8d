"""BROKEN ON PURPOSE, for `farm demo`: the training program, with a loss that turns NaN at step 20."""

import itertools
import math
from dataclasses import replace

from torch import Tensor

from farm.jobs.ranks import process_group
from farm.jobs.settings import parse_settings
from farm.jobs.tasks import TASKS
from farm.jobs.train import train

FAULTY_STEP = 20


def main() -> None:
    settings = parse_settings()
    task = TASKS[settings.model]
    micro_batches = itertools.count()

    def faulty_loss(predictions: Tensor, targets: Tensor) -> Tensor:
        step = next(micro_batches) // settings.accumulate + 1
        return task.loss(predictions * math.nan if step == FAULTY_STEP else predictions, targets)

    with process_group() as ranks:
        ranks.print_once("this job has a planted fault, and the farm should stop it")
        train(settings, replace(task, loss=faulty_loss), ranks)


if __name__ == "__main__":
    main()
