"""The training program's command line."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.jobs.tasks import TASKS

ENGINES = ("ddp", "zero1", "zero2", "zero3")
MAX_GRAD_NORM = 1.0
WARM_UP_STEPS = 5


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    engine: str
    out: Path
    resume: Path | None
    steps: int
    save_every: int | None
    batch_size: int
    accumulate: int
    lr: float
    seed: int

    def lr_factor(self, steps_done: int) -> float:
        """Returns the learning rate's multiplier: a linear warm-up, then a cosine decay to a tenth."""
        if steps_done < WARM_UP_STEPS:
            return (steps_done + 1) / WARM_UP_STEPS
        decayed = (steps_done - WARM_UP_STEPS) / max(self.steps - WARM_UP_STEPS, 1)
        return 0.55 + 0.45 * math.cos(math.pi * decayed)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_settings(arguments: Sequence[str] | None = None) -> Settings:
    parser = argparse.ArgumentParser(
        description="Trains a small model on generated data.", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder for checkpoints")
    parser.add_argument("--model", choices=TASKS, default="lm", help="a language model, or an action policy")
    parser.add_argument("--engine", choices=ENGINES, default="ddp", help="plain torch, or a DeepSpeed ZeRO stage")
    parser.add_argument("--resume", type=Path, help="a checkpoint to continue from")
    parser.add_argument("--steps", type=positive, default=40, help="the last optimizer step")
    parser.add_argument("--save-every", type=positive, help="steps between checkpoints, besides the final one")
    parser.add_argument("--batch-size", type=positive, default=16, help="examples in one rank's micro-batch")
    parser.add_argument("--accumulate", type=positive, default=2, help="micro-batches in a step")
    parser.add_argument("--lr", type=float, default=1e-2, help="the peak learning rate")
    parser.add_argument("--seed", type=int, default=0, help="for weights, dropout and data order")
    return Settings(**vars(parser.parse_args(arguments)))
