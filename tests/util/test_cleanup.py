import os
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from farm.util.cleanup import marked_processes, temporary_folder
from tests.helpers.commands import marked, wait_for

OWNER = """
import os, subprocess, sys, time
from farm.util.cleanup import marked_processes, run_if_killed, temporary_folder

with run_if_killed(["/bin/sh", "-c", "echo > $F"], {"F": os.path.abspath("called-off")}):
    pass
with (
    temporary_folder() as folder,
    marked_processes("OWNED") as mark,
    run_if_killed(["/bin/sh", "-c", "echo > $F"], {"F": os.path.abspath("ran")}),
):
    (folder / "locked").mkdir()
    (folder / "locked" / "link").symlink_to(os.getcwd())
    (folder / "locked").chmod(0o500)
    writer = f"while :; do mkdir -p {folder}/again; sleep 0.01; done"
    subprocess.Popen(["sh", "-c", writer], env=os.environ | {"OWNED": mark, "MARK": sys.argv[1]}, start_new_session=True)
    # A fork that outlives its parent, as a data loader's worker may.
    if os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    print(folder, flush=True)
    time.sleep(600)
"""


def test_a_folder_is_private_whatever_the_umask_and_goes_after_an_error():
    umask = os.umask(0)
    try:
        with pytest.raises(KeyError), temporary_folder() as folder:
            assert folder.stat().st_mode & 0o777 == 0o700
            raise KeyError
    finally:
        os.umask(umask)
    assert not folder.exists()


def test_only_processes_with_the_very_mark_are_killed():
    with marked_processes("OWNED") as mark:
        ours, other = (subprocess.Popen(["sleep", "600"], env=os.environ | {"OWNED": v}) for v in (mark, mark + "0"))
        wait_for(lambda: "OWNED" in psutil.Process(ours.pid).environ())
    assert (ours.wait(30), other.poll()) == (-9, None)
    other.kill()
    other.wait()


def test_a_killed_owner_leaves_nothing_and_nothing_else_is_touched(tmp_path):
    mark, kept = uuid.uuid4().hex, tmp_path / "kept"
    kept.touch()
    with subprocess.Popen([sys.executable, "-c", OWNER, mark], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        folder = Path(owner.stdout.readline().decode().strip())
        wait_for((folder / "again").exists)
        owner.kill()
        wait_for(lambda: (tmp_path / "ran").exists() and not folder.exists(), 30)
        assert not marked(mark) and kept.exists() and not (tmp_path / "called-off").exists()
