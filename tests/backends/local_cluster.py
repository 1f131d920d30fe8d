"""A real Ray cluster on this machine, started with `ray start`, with a scratch folder for each node."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from farm.backends.ray.embedded import TIMEOUTS, TRIES, quiet_home
from farm.util.environment import QUIET_RAY
from tests.helpers.commands import marked, wait_for

START = [sys.executable, str(Path(__file__).parents[1] / "programs" / "start_ray.py")]
FAKE_HEAD = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def title(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


class LocalCluster:
    """Its processes are known by a mark in their environment, and only those are ever ended."""

    def __init__(self, workers=0, dashboard=False, worker_types=None):
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        self.address, self.url = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self.env = QUIET_RAY | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.nodes, self.marks = {}, []
        flags = ["--head", f"--port={self.address.partition(':')[2]}", f"--temp-dir={self.folder}", "--num-cpus=1"]
        flags += [f"--include-dashboard={dashboard}", f"--dashboard-port={self.url.rpartition(':')[2]}"]
        flags.append(f"--ray-client-server-port={free_port()}")
        flags += ["--min-worker-port=0", "--max-worker-port=0"]
        flags += ["--object-store-memory=200000000", "--disable-usage-stats"]
        env = {}
        if worker_types:
            flags.append(f"--autoscaling-config={self._autoscaling(worker_types)}")
            env = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_enable_autoscaler_v2": "1"}
            env |= {"RAY_CLOUD_INSTANCE_ID": FAKE_HEAD, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD}
        try:
            self._start([*START, "start", *flags], env)
            for _ in range(workers):
                self.add_worker()
        except BaseException:
            self.close()
            raise

    def _autoscaling(self, worker_types):
        config = {
            "cluster_name": "fake",
            "max_workers": 4,
            "idle_timeout_minutes": 0.05,
            "provider": {
                # Ray's wheel lacks the defaults file that the provider's own type would need.
                "type": "external",
                "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
                "gcs_address": self.address,
                "head_node_id": FAKE_HEAD,
                **dict.fromkeys(
                    ["launch_multiple", "use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"],
                    True,
                ),
            },
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
                **worker_types,
            },
            "head_node_type": "ray.head.default",
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            "docker": {},
            **{
                f"{name}_commands": []
                for name in (
                    "initialization",
                    "setup",
                    "head_setup",
                    "worker_setup",
                    "head_start_ray",
                    "worker_start_ray",
                )
            },
        }
        (self.folder / "autoscaling.json").write_text(json.dumps(config))
        return self.folder / "autoscaling.json"

    def add_worker(self):
        self._start([*START, self.address], {})

    def _start(self, words, env):
        mark = f"{self.folder.name}-{len(self.marks)}"
        self.marks.append(mark)
        own = {"MARK": mark, "HOME": quiet_home(self.folder), "FARM_SCRATCH": str(self.folder / mark)}
        own["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        inherited = {name: value for name, value in os.environ.items() if name not in ("FARM_HOME", "PROGRAMS")}
        env = inherited | TIMEOUTS | self.env | own | env
        # Another process may take a port before Ray does.
        for _ in range(TRIES):
            with open(self.folder / f"{mark}.log", "w") as log:
                done = subprocess.run(words, env=env, cwd=self.folder, stdout=log, stderr=log)
            if done.returncode == 0:
                break
            self._end([mark])
        assert done.returncode == 0, (self.folder / f"{mark}.log").read_text()
        self.nodes[mark] = self.folder / mark

    def processes(self, named, nodes=None):
        return [each for mark in nodes or self.marks for each in marked(mark) if named in title(each)]

    def kill_node(self, mark):
        """Ray's own processes die at once. What the stages started is left for the farm to clear."""
        for process in self.processes("ray", [mark]):
            with suppress(psutil.Error):
                if "FARM_SUPERVISOR" not in process.environ() and "supervisor.py" not in title(process):
                    process.kill()
        shutil.rmtree(self.nodes.pop(mark), ignore_errors=True)

    def ask(self, expression):
        """The value of an expression, in a driver of its own."""
        script = f"import json, ray; ray.init({self.address!r}, logging_level='error', log_to_driver=False); print(json.dumps({expression}))"
        done = subprocess.run(
            [sys.executable, "-c", script], env=os.environ | self.env, capture_output=True, text=True, check=True
        )
        return json.loads(done.stdout.splitlines()[-1])

    def placement_groups(self):
        return self.ask("[g['state'] for g in ray.util.placement_group_table().values() if g['state'] != 'REMOVED']")

    def _end(self, marks):
        def cleared():
            for process in (left := self.processes("", marks)):
                with suppress(psutil.Error):
                    process.kill()
            return not left

        wait_for(cleared)

    def close(self):
        self._end(self.marks)
        shutil.rmtree(self.folder, ignore_errors=True)
