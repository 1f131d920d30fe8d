"""`farm`, with a small /tmp of its own that fills up once Ray has started: full_tmp.py space|inodes ARGUMENTS...

Run it in a new mount namespace.
"""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

from farm.backends.ray import connection
from farm.cli import main
from tests.benchmarks.chaos import take_own_tmp
from tests.helpers.machine import filled

assert os.readlink("/proc/self/ns/mnt") != os.environ["SHARED_MOUNTS"], "this would fill the machine's own /tmp"
take_own_tmp(Path.cwd())
lack, start_embedded = sys.argv.pop(1), connection.start_embedded


@contextmanager
def start_and_fill(*arguments):
    with start_embedded(*arguments), filled(Path("/tmp"), inodes=lack == "inodes"):
        yield


connection.start_embedded = start_and_fill
main()
