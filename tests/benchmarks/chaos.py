"""Strikes sweeps with seeded faults, several at a time: python -m tests.benchmarks.chaos"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from tests.backends import faults
from tests.backends.chaos import Scene, disturb, write_project
from tests.backends.local_cluster import LocalCluster
from tests.helpers.commands import farm, wait_for
from tests.helpers.machine import OWN_MOUNTS

# Each kind's fault, and how many of each hundred it has. The embedded kinds start a Ray for every sweep.
ON_A_CLUSTER = {
    "kill-node": (faults.kill_node, 7),
    "kill-runner": (faults.kill_runner, 7),
    "kill-monitor": (faults.kill_monitor, 7),
    "kill-driver": (faults.kill_driver, 7),
    "pause-node": (faults.pause_node, 11),
    "pause-head": (faults.pause_head, 4),
    "pause-cluster": (faults.pause_machine, 6),
    "fill-job-dir": (faults.fill_job_dir, 8),
    "fill-run-folder": (faults.fill_run_folder, 6),
    "fill-history": (faults.fill_history, 6),
    "damage-history": (faults.damage_history, 9),
}
EMBEDDED = {
    "side-by-side": (faults.side_by_side, 4),
    "kill-embedded-driver": (faults.kill_driver, 4),
    "kill-raylet": (faults.kill_raylet, 2),
    "kill-gcs": (faults.kill_gcs, 2),
    "pause-embedded": (faults.pause_machine, 4),
    "fill-home": (faults.fill_job_dir, 3),
    "fill-tmp": (faults.fill_temporary_folder, 3),
}
KINDS = ON_A_CLUSTER | EMBEDDED
LONG_PAUSE_EVERY = 7


def chosen_faults(arguments):
    """A fault's number and the seed decide all of its choices, so that it can be run again alone."""
    deck = [kind for kind, (_, count) in KINDS.items() for _ in range(count)]
    random.Random(arguments.seed).shuffle(deck)
    seen, chosen = Counter(), []
    for number in range(1, arguments.times + 1):
        kind = deck[(number - 1) % len(deck)]
        seen[kind] += 1
        is_long = kind.startswith("pause") and seen[kind] % LONG_PAUSE_EVERY == 2
        in_range = not arguments.only or any(number in each for each in arguments.only)
        if in_range and kind in (arguments.kind or KINDS) and seen[kind] <= (arguments.each or arguments.times):
            chosen.append((number, kind, is_long))
    return chosen


def numbers(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def seed_history(folder):
    write_project(folder, 1)
    flags = ["--repeat", 4, "--num-cpus", 2, "--num-gpus", 2, "-k", "pipeline", "-k", "shifted"]
    done = farm("run", "suite.yaml", *flags, cwd=folder, env={"FARM_HOME": str(folder)})
    assert done.returncode == 0, done.stdout


def take_own_tmp(folder):
    """Gives this lane an empty /tmp, which it may fill, and in which whatever is left can only be its own."""
    kept = {Path(*path.parts[:3]) for path in (folder, Path.cwd(), Path(sys.prefix)) if path.is_relative_to("/tmp")}
    staging = tempfile.mkdtemp(dir=folder)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m,nr_inodes=20000", "none", staging], check=True)
    for path in kept:
        Path(staging, path.name).mkdir()
        subprocess.run(["mount", "--bind", path, Path(staging, path.name)], check=True)
    subprocess.run(["mount", "--rbind", staging, "/tmp"], check=True)


def run_fault(arguments, number, kind, is_long, cluster):
    chance, began, before = random.Random(f"{arguments.seed}/{number}"), time.monotonic(), set(os.listdir("/tmp"))
    pause = chance.choice([60, 75, 90]) if is_long else None
    scene = Scene(arguments.folder / str(number), chance, cluster, arguments.folder / "seed/history.db", pause)
    try:
        problems = disturb(KINDS[kind][0], scene)
    except Exception:
        problems = [f"benchmark: {traceback.format_exc()}"]

    def left():
        return sorted(set(os.listdir("/tmp")) - before)

    try:
        wait_for(lambda: not left(), 15)
    except AssertionError:
        problems.append(f"left: in /tmp: {[(name, os.listdir(f'/tmp/{name}')[:5]) for name in left()]}")
    statuses = Counter(stage["status"] for stage in scene.stages)
    retries = sum(max(stage["attempts"] - 1, 0) for stage in scene.stages)
    record = {"kind": kind, "problems": problems, "errors": statuses["error"], "retries": retries}
    (scene.folder / "record.json").write_text(json.dumps(record | {"load": os.getloadavg()[0]}))
    facts = f"{scene.note or '-'}; {statuses['error']} errors, {retries} retries, {time.monotonic() - began:.0f} s"
    print(f"{number} {kind} ({facts}):", "\n    ".join(problems) or "clean", flush=True)
    return problems


def run_lane(arguments):
    """Takes the faults that no other lane has taken. The first lane begins with the embedded ones."""
    take_own_tmp(arguments.folder)
    cluster = None
    order = sorted(
        chosen_faults(arguments), key=lambda each: ((each[1] in EMBEDDED) != (arguments.lane == 0), not each[2])
    )
    with ExitStack() as stack:
        for number, kind, is_long in order:
            with suppress(FileExistsError):
                (arguments.folder / str(number)).mkdir()
                if kind in EMBEDDED:
                    cluster = stack.close()
                elif cluster is None:
                    cluster = stack.enter_context(closing(LocalCluster(workers=2)))
                # A long pause may cost the cluster its nodes.
                if run_fault(arguments, number, kind, is_long, cluster) or is_long:
                    cluster = stack.close()


def summarise(arguments, seconds):
    records = [json.loads(file.read_text()) for file in arguments.folder.glob("*/record.json")]
    print(f"\n{'':<22}{'faults':>7}{'clean':>7}{'errors':>8}{'retries':>9}")
    for kind in (*KINDS, "all"):
        if some := [each for each in records if kind in (each["kind"], "all")]:
            clean = sum(not each["problems"] for each in some)
            errors, retries = (sum(each[key] for each in some) for key in ("errors", "retries"))
            print(f"{kind:<22}{len(some):>7}{clean:>7}{errors:>8}{retries:>9}")
    loads = [each["load"] for each in records]
    print(
        f"{seconds / 60:.0f} min on {os.cpu_count()} cores, at a load of {statistics.median(loads):.1f} (at most {max(loads):.1f})"
    )
    return sum(not each["problems"] for each in records) == len(chosen_faults(arguments))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lanes", type=int, default=4, help="how many faults run side by side")
    parser.add_argument("--only", type=numbers, nargs="+", metavar="N[-M]", help="run only the faults of these numbers")
    parser.add_argument("--kind", choices=KINDS, nargs="+", help="run only the faults of these kinds")
    parser.add_argument("--each", type=int, metavar="N", help="run only the first N faults of each kind")
    parser.add_argument("--folder", type=lambda text: Path(text).resolve(), help="a new folder to keep the runs in")
    parser.add_argument("--lane", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.lane is not None:
        return run_lane(arguments)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with ExitStack() as stack:
        if arguments.folder:
            arguments.folder.mkdir(parents=True)
        else:
            arguments.folder = Path(tempfile.mkdtemp(prefix="chaos"))
            stack.callback(shutil.rmtree, arguments.folder)
        began = time.monotonic()
        seed_history(arguments.folder / "seed")
        words = [*OWN_MOUNTS, sys.executable, "-m", __spec__.name, *sys.argv[1:], "--folder", arguments.folder]
        for lane in [subprocess.Popen([*words, f"--lane={lane}"]) for lane in range(arguments.lanes)]:
            lane.wait()
        raise SystemExit(not summarise(arguments, time.monotonic() - began))


if __name__ == "__main__":
    main()
