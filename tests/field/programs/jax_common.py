"""The command line and the data of the JAX and Keras programs."""

import argparse
import os
from pathlib import Path

import numpy as np

CASE = os.environ.get("CASE", "")


def parse_args():
    parser = argparse.ArgumentParser()
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--resume", type=Path, help="the checkpoints to continue from")
    parser.add_argument("--from-step", type=int)
    return parser.parse_args()


def examples(seed, count=32):
    patterns, rng = np.random.default_rng(0).normal(size=(4, 8)), np.random.default_rng([1, seed])
    labels = rng.integers(4, size=count)
    return (patterns[labels] + rng.normal(size=(count, 8))).astype("float32"), labels
