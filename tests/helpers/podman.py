"""Real Podman with a store of its own, and images that are made from this machine's files, with no registry."""

import io
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

# These settings let Podman run where there is no systemd and no overlay, as inside another container.
CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
tmp_dir = "{0}/tmp"
"""
STORAGE_CONF = '[storage]\ndriver = "vfs"\ngraphroot = "{0}/graph"\nrunroot = "{0}/run"\n'
PYTHON = Path(sys.executable).resolve()
PACKAGES = Path(find_spec("torch").origin).parents[1]
"""A job that needs torch mounts this, since the store would copy it for each container. It holds no `farm`."""
_UNUSED = re.compile(r".*/(site-packages|test|idlelib|tkinter|ensurepip|lib2to3|config-[^/]*|[^/]*\.opt-\d\.pyc)")


class Podman:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"CONTAINERS_CONF": f"{folder}/containers.conf", "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf"}
        for path, text in zip(self.env.values(), (CONTAINERS_CONF, STORAGE_CONF), strict=True):
            Path(path).write_text(text.format(folder))

    def __call__(self, *arguments):
        done = subprocess.run(["podman", *arguments], env=os.environ | self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def containers(self):
        return self("ps", "--all", "--quiet").split()

    def make_image(self, name, files=None, python=False, **variables):
        """It has bash, a few tools, `files`, and perhaps Python as `python3` alone. Returns its digest."""
        tools = {f"/bin/{tool}": shutil.which(tool) for tool in ("bash", "sh", "cat", "env", "sleep", "tee", "touch")}
        library, linked = Path(sysconfig.get_path("stdlib")), list(tools.values())
        if python:
            linked += [PYTHON, *library.glob("lib-dynload/*.so"), PACKAGES / "torch/lib/libtorch_cpu.so"]
        needs = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
        libraries = {path for path in re.findall(r"(/\S+) \(0x", needs) if not path.startswith(str(PACKAGES))}
        with tarfile.open(archive := self.folder / "image.tar", "w", dereference=True) as tar:
            for target, source in (tools | {path: path for path in libraries}).items():
                tar.add(source, target)
            if python:
                tar.add(PYTHON, PYTHON.with_name("python3"))
                tar.add(library, filter=lambda entry: None if _UNUSED.fullmatch(entry.name) else entry)
            for path, text in (files or {}).items():
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.size, entry.mode = len(text.encode()), 0o755
                tar.addfile(entry, io.BytesIO(text.encode()))
        variables = {"PATH": f"{PYTHON.parent}:/bin"} | variables
        self("import", *(f"--change=ENV {key}={value}" for key, value in variables.items()), str(archive), name)
        return self("image", "inspect", "--format={{.Digest}}", name)


@contextmanager
def own_podman():
    if not (shutil.which("podman") and shutil.which("runc")):
        pytest.skip("needs podman and runc")
    # Podman refuses a long path for its sockets.
    with tempfile.TemporaryDirectory(prefix="podman", dir="/tmp", ignore_cleanup_errors=True) as folder:
        podman = Podman(Path(folder))
        try:
            yield podman
        finally:
            podman("rm", "--all", "--force", "--time=0")
