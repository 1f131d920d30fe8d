"""Finds out which nodes the cluster's autoscaler may add.

Ray has no API for this, and a placement group that can never be placed looks just like one that waits for a node. So
this reads the configuration file that is named on the command line of the autoscaler's process on the head.
"""

from contextlib import suppress
from pathlib import Path

import psutil
import ray
from ruamel.yaml import YAML

from farm.backends.ray.nodes import NodeType

_HEAD = "node:__internal_head__"
_ASK_SECONDS = 30


def node_types() -> list[NodeType]:
    context = ray.get_runtime_context()
    port = str(context.gcs_address).rpartition(":")[2]
    if any(node["NodeID"] == context.get_node_id() and _HEAD in node["Resources"] for node in ray.nodes()):
        return _read_on_the_head(port)
    with suppress(ray.exceptions.RayError):
        on_the_head = ray.remote(_read_on_the_head).options(num_cpus=0, resources={_HEAD: 0.001})
        return list(ray.get(on_the_head.remote(port), timeout=_ASK_SECONDS))
    return []


def _read_on_the_head(port: str) -> list[NodeType]:
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            flags = dict(word.partition("=")[::2] for word in process.cmdline() if word.startswith("--"))
            if "--autoscaling-config" in flags and flags.get("--gcs-address", "").endswith(f":{port}"):
                return _types_in(Path(process.cwd(), Path(flags["--autoscaling-config"]).expanduser()))
    return []


def _types_in(path: Path) -> list[NodeType]:
    config = YAML(typ="safe").load(path)
    most = config.get("max_workers", 256)
    return [
        NodeType(
            {resource: float(amount) for resource, amount in (kind.get("resources") or {}).items()},
            min(kind.get("max_workers", 0 if name == config.get("head_node_type") else most), most),
        )
        for name, kind in config.get("available_node_types", {}).items()
    ]
