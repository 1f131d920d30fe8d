"""Kills a node, a runner, the monitor or the driver at seeded moments: python -m tests.benchmarks.chaos"""

import argparse
import random
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from tests.backends.chaos import VICTIMS, disturb
from tests.backends.local_cluster import LocalCluster

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, clean, retried = random.Random(arguments.seed), Counter(), Counter()
    victims = [None, *(VICTIMS * arguments.times)[: arguments.times]]
    with tempfile.TemporaryDirectory() as scratch, closing(LocalCluster(workers=2)) as cluster:
        for number, victim in enumerate(victims):
            faults, retries = disturb(cluster, Path(scratch, str(number)), victim, chance)
            clean[victim] += not faults
            retried[victim] += retries
            print(number, victim or "undisturbed", *faults or ["clean"], flush=True)
    for victim, count in Counter(victims).items():
        print(
            f"{victim or 'undisturbed':<12}{clean[victim]} of {count} clean, with {retried[victim]} stages tried again"
        )
    raise SystemExit(clean.total() < len(victims))
