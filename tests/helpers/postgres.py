"""A PostgreSQL server of the test's own, which listens only on a socket in a temporary folder."""

import glob
import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
from sqlalchemy import create_engine, text

from farm.history.database import history_url


@contextmanager
def postgres_server():
    """Yields a URL with `{}` in place of a database's name."""
    found = glob.glob("/usr/lib/postgresql/*/bin/initdb") or [shutil.which("initdb")]
    if not found[0]:
        pytest.skip("needs PostgreSQL's initdb")
    programs, folder = Path(found[-1]).parent, tempfile.mkdtemp()
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    if user:
        shutil.chown(folder, "nobody")
    subprocess.run(
        [programs / "initdb", "-N", "-U", "farm", "-D", f"{folder}/data"],
        check=True,
        capture_output=True,
        cwd="/",
        **user,
    )
    words = [programs / "postgres", "-D", f"{folder}/data", "-k", folder, "-h", "", "-F"]
    with subprocess.Popen(words, stderr=subprocess.DEVNULL, cwd="/", **user) as server:
        while subprocess.run([programs / "pg_isready", "-q", "-h", folder]).returncode:
            assert server.poll() is None
            time.sleep(0.1)
        try:
            yield f"postgresql://farm@/{{}}?host={folder}"
        finally:
            server.send_signal(signal.SIGINT)
    shutil.rmtree(folder)


def new_database(server):
    name = f"test{uuid.uuid4().hex}"
    with create_engine(history_url(server.format("postgres")), isolation_level="AUTOCOMMIT").connect() as connection:
        connection.execute(text(f"CREATE DATABASE {name}"))
    return server.format(name)
