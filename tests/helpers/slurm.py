"""A real Slurm cluster of two nodes, n1 and n2, each with two CPUs and two stand-ins for GPUs."""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.helpers.commands import marked, wait_for

PATH = f"{os.environ['PATH']}:/usr/sbin"
CONFIGURATION = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=DEFAULT CPUs=2 RealMemory=8000 Gres=gpu:2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def free_ports(count):
    holders = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [holder.getsockname()[1] for holder in holders]
    for holder in holders:
        holder.close()
    return ports


class Slurm:
    """Its daemons and jobs are known by a mark in their environment, and only those are ever ended."""

    def __init__(self):
        programs = ("munged", "slurmctld", "slurmd", "sbatch")
        if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
            pytest.skip(f"needs Slurm: there is no {missing[0]}")
        self.folder = Path(tempfile.mkdtemp(prefix="slurm", dir="/tmp"))
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf"), "MARK": f"jobs-{self.folder.name}"}
        self.daemons = {}

    def start(self):
        folder = self.folder
        # Slurm looks up no IPv4 address on a machine that has only 127.0.0.1, as in a new network namespace.
        addresses = [
            each for found in psutil.net_if_addrs().values() for each in found if each.family == socket.AF_INET
        ]
        if len(addresses) == 1:
            subprocess.run([shutil.which("ip", path=PATH), "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
        host, ports = socket.gethostname().partition(".")[0], free_ports(3)
        settings = CONFIGURATION.format(folder=folder, host=host, ports=ports, user=getpass.getuser())
        (folder / "slurm.conf").write_text(settings)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        # Slurm takes any character device for a GPU.
        (folder / "gpu0").symlink_to("/dev/null")
        (folder / "gpu1").symlink_to("/dev/zero")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(64))
        files = [
            f"--{name}={folder}/munge.{name.removesuffix('-file')}"
            for name in ("key-file", "pid-file", "seed-file", "socket")
        ]
        self._start("munge", "munged", "--foreground", "--force", *files)
        self._await((folder / "munge.socket").exists)
        self._start("controller", "slurmctld", "-D")
        for node in ("n1", "n2"):
            (folder / node).mkdir()
            self._start(node, "slurmd", "-D", "-N", node)
        self._await(lambda: self("sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%D", check=False) == "2")

    def _start(self, name, *words):
        env = os.environ | self.env | {"PATH": PATH, "MARK": self.folder.name}
        with open(self.folder / "daemons.log", "a") as log:
            self.daemons[name] = psutil.Popen(
                words, env=env, cwd=self.folder, stdout=log, stderr=log, start_new_session=True
            )

    def _await(self, condition):
        def is_up():
            assert all(each.poll() is None for each in self.daemons.values()), (self.folder / "daemons.log").read_text()
            return condition()

        wait_for(is_up)

    def __call__(self, *words, check=True):
        done = subprocess.run(list(map(str, words)), env=os.environ | self.env, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def jobs(self):
        return self("squeue", "-h", "-o", "%i").split()

    def processes(self):
        """Those of the jobs, and of the commands that were given `env`."""
        return marked(self.env["MARK"])

    def wait_until_empty(self):
        wait_for(lambda: not (self.processes() or self.jobs()), 60)

    def close(self):
        def cleared():
            for process in (left := marked(self.folder.name) + self.processes()):
                with suppress(psutil.Error):
                    process.kill()
            return not left

        # The daemons change their titles, which overwrites their marks.
        for daemon in self.daemons.values():
            with suppress(psutil.Error):
                for process in (*daemon.children(recursive=True), daemon):
                    process.kill()
            daemon.wait()
        wait_for(cleared)
        shutil.rmtree(self.folder, ignore_errors=True)


@pytest.fixture(scope="module")
def slurm():
    cluster = Slurm()
    try:
        cluster.start()
        yield cluster
    finally:
        # slurmstepd is no daemon's child, and would wait for ever for a controller that has gone.
        if "controller" in cluster.daemons and cluster.daemons["controller"].poll() is None:
            cluster("scancel", "--me", check=False)
            with suppress(AssertionError):
                wait_for(lambda: not cluster.jobs(), 60)
        cluster.close()
