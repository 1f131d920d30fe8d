"""The faults that strike a sweep. Each takes a `Scene`, starts its sweeps, and does its harm."""

import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from tests.backends.local_cluster import title
from tests.helpers.commands import result_in, wait_for
from tests.helpers.machine import filled, paused, small_disk

# Ray gives up a node that has been silent for about a minute, and a node that has lost its head ends itself.
LONG_PAUSE = 50
_NODE_LOST = r"paused|was lost|stopped answering"


def nothing(scene):
    scene.start()


def _kill_one(scene, processes):
    with suppress(psutil.NoSuchProcess):
        if processes:
            scene.chance.choice(processes).kill()
        else:
            scene.note = "missed"


def _a_worker(scene):
    return scene.chance.choice(list(scene.cluster.nodes)[1:])


def kill_node(scene):
    scene.start_and_wait()
    scene.cluster.kill_node(_a_worker(scene))
    scene.cluster.add_worker()


def kill_runner(scene):
    driver = scene.start_and_wait()
    wait_for(lambda: scene.cluster.processes("ray::Runner") or driver.poll() is not None)
    _kill_one(scene, scene.cluster.processes("ray::Runner"))


def kill_monitor(scene):
    scene.start_and_wait()
    _kill_one(scene, scene.cluster.processes("ray::Monitor"))


def kill_driver(scene):
    scene.kills_driver, scene.cause = True, "driver died"
    scene.start_and_wait().kill()
    scene.finish()
    wait_for(lambda: result_in(scene.folder / "out")["status"] != "running")


def _kill_part_of_ray(scene, program, cause):
    scene.cause = cause
    scene.start_and_wait()
    _kill_one(scene, [each for each in scene.own_processes() if title(each).partition(" ")[0].endswith(program)])


def kill_raylet(scene):
    _kill_part_of_ray(scene, "/raylet", "raylet")


def kill_gcs(scene):
    _kill_part_of_ray(scene, "/gcs_server", "GCS")


def _pause(scene, find):
    scene.note = f"{scene.pause:.0f} s"
    scene.cause = _NODE_LOST if scene.pause > LONG_PAUSE else None
    scene.start_and_wait()
    with paused(find):
        time.sleep(scene.pause)


def pause_node(scene):
    node = _a_worker(scene)
    _pause(scene, lambda: scene.cluster.processes("", [node]))


def pause_head(scene):
    _pause(scene, lambda: [*scene.own_processes(), *scene.cluster.processes("", list(scene.cluster.nodes)[:1])])


def pause_machine(scene):
    _pause(scene, lambda: [*scene.own_processes(), *(scene.cluster.processes("") if scene.cluster else ())])


def _fill(scene, folder, mount=True):
    """The disk runs out of space or of inodes, before the sweep or during it, and for some seconds or to its end."""
    inodes, early, brief = (scene.chance.random() < share for share in (0.3, 0.15, 0.3))
    scene.note = ", ".join(["inodes" if inodes else "space", *["early"] * early, *["brief"] * brief])
    scene.cause = f"disk is full.*{folder}" if not brief else "disk is full"
    if mount:
        scene.cleanup.enter_context(small_disk(folder))
    scene.copy_history()
    with ExitStack() as full:
        if early:
            full.enter_context(filled(folder, inodes))
            scene.start()
        else:
            scene.start_and_wait()
            full.enter_context(filled(folder, inodes))
        time.sleep(scene.chance.uniform(0.5, 3)) if brief else scene.finish()


def fill_job_dir(scene):
    _fill(scene, scene.cluster.nodes[_a_worker(scene)] if scene.cluster else scene.home)


def fill_run_folder(scene):
    _fill(scene, scene.folder / "out")


def fill_history(scene):
    _fill(scene, scene.history.parent)


def fill_temporary_folder(scene):
    """This is only for a process that has a small /tmp of its own."""
    _fill(scene, Path("/tmp"), mount=False)


def damage_history(scene):
    """Flips a bit in one stored value or cuts it short. The three other runs still make a baseline."""
    chance = scene.chance
    scene.copy_history()
    with closing(sqlite3.connect(scene.history)) as store, store:
        column = chance.choice(["trace", "trace", "packages"])
        row, value = chance.choice(store.execute(f"SELECT id, {column} FROM farm_stages ORDER BY id").fetchall())
        value, at = bytearray(value), chance.randrange(len(value))
        if is_cut := chance.random() < 0.3:
            del value[at:]
        else:
            value[at] ^= 1 << chance.randrange(8)
        store.execute(f"UPDATE farm_stages SET {column} = ? WHERE id = ?", (bytes(value), row))
    scene.note = f"{column} {'cut' if is_cut else 'flipped'}"
    scene.start()


def side_by_side(scene):
    for number in range(scene.chance.choice([2, 2, 3])):
        scene.start(f"out{number}")
    scene.note = f"{len(scene.drivers)} sweeps"
