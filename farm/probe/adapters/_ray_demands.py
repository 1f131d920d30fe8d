"""Tells the runner what a job's private Ray cannot place. Ray itself would wait for ever, as if for an autoscaler."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ray._private.state import state
from ray._raylet import ActorID
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated import common_pb2, gcs_pb2

from ..hooks import Hook, send

_HOOK = Hook("Ray's pending work")
_POLL_SECONDS = 2.0
_TABLES: Any = gcs_pb2
_STRICT_SPREAD = vars(common_pb2)["STRICT_SPREAD"]


def _plain(name: str) -> str:
    """Ray renames the resources that a placement group holds."""
    return name.partition("_group_")[0]


def _total(bundles: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for bundle in bundles:
        total.update(dict(bundle))
    return {name: amount for name, amount in total.items() if amount and _plain(name) != "bundle"}


def _show(amounts: Mapping[str, float], names: Iterable[str]) -> str:
    return "{" + ", ".join(f"{_plain(name)}: {amounts.get(name, 0):g}" for name in sorted(names)) + "}"


def _demands(cluster: Any, total: Mapping[str, float]) -> Iterator[tuple[str, dict[str, float], dict[str, float]]]:
    """Yields what waits, what it needs, and what is held by the actor that waits for it."""
    if cluster.pending_gang_resource_requests:
        accessor = state._connect_and_get_accessor()
        for group in map(_TABLES.PlacementGroupTableData.FromString, accessor.get_placement_group_table()):
            if group.state == group.PENDING:
                creator = group.creator_actor_id and accessor.get_actor_info(ActorID(group.creator_actor_id))
                held = _TABLES.ActorTableData.FromString(creator).required_resources if creator else {}
                apart = {"nodes": len(group.bundles) * (group.strategy == _STRICT_SPREAD)}
                yield "a placement group", _total([apart, *(x.unit_resources for x in group.bundles)]), _total([held])
    for each in cluster.pending_resource_requests:
        grouped = [name for name in each.request.resources_bundle if name != _plain(name)]
        # Work for a group that is not placed waits only because its group does.
        if not grouped or any(name in total for name in grouped):
            what = "an actor or a task" + " in a placement group" * bool(grouped)
            yield what, _total([each.request.resources_bundle]), {}


def _describe(client: Any) -> tuple[bool, str]:
    cluster = get_cluster_resource_state(client)
    nodes = {"nodes": len(cluster.node_states)}
    total = _total([nodes, *(node.total_resources for node in cluster.node_states)])
    free = _total([nodes, *(node.available_resources for node in cluster.node_states)])
    found = [(False, "")]
    for what, needed, held in _demands(cluster, total):
        said = f"{what} that needs {_show(needed, needed)}, and has {_show(total, needed)}"
        if any(amount > total.get(name, 0) + 1e-4 for name, amount in needed.items()):
            found.append((True, said))
        elif any(amount > total.get(name, 0) - held.get(name, 0) + 1e-4 for name, amount in needed.items()):
            found.append((True, f"{said}, of which the actor that asked for it holds {_show(held, held)}"))
        elif any(amount > free.get(name, 0) + 1e-4 for name, amount in needed.items()):
            found.append((False, f"{said}, of which the job's other work leaves {_show(free, needed)}"))
    return max(found)


class DemandWatch:
    def __init__(self, client: Any) -> None:
        self._client, self._stopping = client, threading.Event()
        self._thread = threading.Thread(target=_HOOK.run, args=[self._watch], name="farm", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        last = False, ""
        while not self._stopping.wait(_POLL_SECONDS):
            if (found := _describe(self._client)) != last:
                send("Unplaced", hopeless=found[0], message=found[1])
                last = found
        if last[1]:
            send("Unplaced")

    def stop(self) -> None:
        """Must come before Ray shuts down, or a call to its control store could end the process."""
        self._stopping.set()
        self._thread.join(_POLL_SECONDS)
