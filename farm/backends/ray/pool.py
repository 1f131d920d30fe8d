"""Gives worker groups to waiting stages in order of priority, and reuses idle runners."""

import asyncio
import bisect
import heapq
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from farm.backends.ray.embedded import full_ray_disk
from farm.backends.ray.health import RayDied
from farm.backends.ray.nodes import Amounts, Node, NodeType, bundle, fits, list_nodes, lost_nodes, shortage
from farm.backends.ray.worker_group import RayWorkerGroup
from farm.driver.cluster import UNNAMED_GPU, PlacementRequest
from farm.model.plan import Resources
from farm.util.errors import FarmError, Lost
from farm.util.text import show_duration

log = logging.getLogger(__name__)
AUTOSCALER_WAIT = 1200.0
_REPLACEMENT_WAIT = 30.0
_IDLE_SECONDS = 3.0
_PENDING_SECONDS = 5.0


@dataclass(order=True)
class _Waiter:
    priority: tuple[float, ...]
    future: asyncio.Future[RayWorkerGroup] = field(compare=False)
    explain: Callable[[str, bool], None] = field(compare=False)
    lacking_since: float | None = field(default=None, compare=False)


class RayPool:
    def __init__(self, wait_for_nodes: float | None, types: list[NodeType], embedded: bool, job: str | None) -> None:
        """`job` is the Slurm job whose allocation the nodes are."""
        self._types, self._embedded, self._job = types, embedded, job
        self._wait_for_nodes = wait_for_nodes
        self.nodes = {node.id: node for node in list_nodes(types)}
        for node in self.nodes.values():
            if node.real:
                log.info("node %s has %s", node.id[:6], node.resources)
        self._waiting: dict[PlacementRequest, list[_Waiter]] = {}
        self._busy: set[RayWorkerGroup] = set()
        self._idle: list[RayWorkerGroup] = []
        self._starting: dict[RayWorkerGroup, asyncio.Task[None]] = {}
        self._taken_by_others: dict[tuple[str, Resources], float] = {}
        self._failures, self._full_disk = 0, ""
        self._serial = itertools.count()
        self._next_assignment: asyncio.Handle | None = None
        self._maintenance = asyncio.create_task(self._maintain())

    def close(self) -> None:
        self._maintenance.cancel()
        self._waiting.clear()
        for group in [*self._busy, *self._idle, *self._starting]:
            self._drop(group)

    def refusal(self, request: PlacementRequest) -> str | None:
        if self._wait_for_nodes is not None:
            return None
        if lack := self._lack(request.shape, list(self.nodes.values())):
            return lack
        if not any(self._can_be_first(request, node) for node in self.nodes.values()):
            return "no one node fits all of its job's stages; give the suite a `storage`, so that they can move"
        return None

    def _lack(self, shape: Resources, nodes: list[Node]) -> str | None:
        """What the nodes lack for the shape. If some have died, that is the cause, and no flag would help."""
        if (lack := shortage(shape, nodes)) is None:
            return None
        if lost := lost_nodes():
            return "; ".join(filter(None, (lack, lost, self._own_full_disk())))
        return f"{lack} in Slurm job {self._job}" if self._job else shortage(shape, nodes, self._embedded)

    def _own_full_disk(self) -> str:
        """Only the embedded Ray keeps its files on a disk that the driver can try."""
        return full_ray_disk() if self._embedded else ""

    def slots(self, shape: Resources) -> int:
        amounts = bundle(shape)
        counts = (min(node.resources.get(name, 0) / amounts[name] for name in amounts) for node in self.nodes.values())
        return int(sum(int(count + 1e-6) for count in counts) // shape.nodes)

    def hardware(self, group: RayWorkerGroup) -> str:
        if not group.shape.gpus:
            return f"{group.machines[group.nodes[0]]} CPU"
        first = self.nodes.get(group.nodes[0])
        return f"{first.accelerator} GPU" if first and first.accelerator else UNNAMED_GPU

    def cpu_share(self, node: str, gpus: float) -> int:
        amounts = self.nodes[node].resources if node in self.nodes else {}
        return max(int(amounts.get("CPU", 0) * gpus / amounts.get("GPU", 1)), 1)

    async def acquire(
        self, request: PlacementRequest, priority: tuple[float, ...], explain: Callable[[str, bool], None]
    ) -> RayWorkerGroup:
        waiter = _Waiter((*priority, next(self._serial)), asyncio.get_running_loop().create_future(), explain)
        bisect.insort(self._waiting.setdefault(request, []), waiter)
        self._schedule()
        try:
            return await waiter.future
        except asyncio.CancelledError:
            if waiter.future.done() and not waiter.future.cancelled() and not waiter.future.exception():
                self.release(waiter.future.result(), reusable=True)
            self._schedule()
            raise

    def release(self, group: RayWorkerGroup, reusable: bool) -> None:
        if group in self._busy and reusable:
            self._busy.remove(group)
            group.since = time.monotonic()
            self._idle.append(group)
        elif group in self._busy:
            self._drop(group)
        self._schedule()

    def _drop(self, group: RayWorkerGroup) -> None:
        self._busy.discard(group)
        if group in self._idle:
            self._idle.remove(group)
        if task := self._starting.pop(group, None):
            task.cancel()
        group.remove()

    def _schedule(self) -> None:
        # The short delay lets a job's next stage ask for the group before it is given to another job.
        self._next_assignment = self._next_assignment or asyncio.get_running_loop().call_later(0.001, self._assign)

    def _assign(self) -> None:
        self._next_assignment = None
        free = {node.id: dict(node.resources) for node in self.nodes.values()}
        for group in self._busy:
            _take(free, group.nodes, group.amounts)
        unclaimed = list(self._starting)
        wanted: list[tuple[PlacementRequest, list[Node]]] = []
        queue = [(waiters[0], 0, request) for request, waiters in self._waiting.items() if waiters]
        heapq.heapify(queue)
        while queue:
            waiter, index, request = heapq.heappop(queue)
            waiters = self._waiting[request]
            if not waiter.future.done() and not self._serve(waiter, request, free, unclaimed, wanted):
                # Its resources are reserved, or a stream of small stages could keep a large one waiting for ever.
                _take(free, [node.id for node in self._choose(request, free, must_fit=False)], bundle(request.shape))
                continue
            if waiter.future.done():
                del waiters[index]
            else:
                index += 1
            if index < len(waiters):
                heapq.heappush(queue, (waiters[index], index, request))
        self._waiting = {request: waiters for request, waiters in self._waiting.items() if waiters}
        for group in unclaimed:
            if not group.is_placed() or any(set(group.nodes) & {node.id for node in nodes} for _, nodes in wanted):
                self._drop(group)
        with suppress(RayDied):
            for request, nodes in wanted:
                self._start_group(request, nodes)

    def _serve(
        self,
        waiter: _Waiter,
        request: PlacementRequest,
        free: dict[str, Amounts],
        unclaimed: list[RayWorkerGroup],
        wanted: list[tuple[PlacementRequest, list[Node]]],
    ) -> bool:
        amounts = bundle(request.shape)
        for group in (*self._idle, *unclaimed):
            room = all(node in free and fits(amounts, free[node]) for node in group.nodes)
            # A group that waits for the autoscaler has no real node yet.
            awaited = (
                not group.started and any(node.startswith("possible") for node in group.nodes) and not request.home
            )
            if group.shape == request.shape and (awaited or (room and self._put_home_first(group, request))):
                _take(free, group.nodes, amounts)
                if group.started:
                    self._idle.remove(group)
                    self._busy.add(group)
                    waiter.future.set_result(group)
                else:
                    unclaimed.remove(group)
                return True
        nodes = self._choose(request, free, must_fit=True)
        if nodes:
            _take(free, [node.id for node in nodes], amounts)
            wanted.append((request, nodes))
        return bool(nodes)

    def _can_be_first(self, request: PlacementRequest, node: Node) -> bool:
        shapes = (request.shape, *request.other_shapes)
        return request.home in (None, node.id) and all(fits(bundle(shape), node.resources) for shape in shapes)

    def _put_home_first(self, group: RayWorkerGroup, request: PlacementRequest) -> bool:
        """If one of the group's nodes can be the stage's first node, moves it to the front and returns True."""
        index = next((i for i, node in enumerate(group.nodes) if self._can_be_first(request, self.nodes[node])), None)
        if index and group.started:
            group.nodes.insert(0, group.nodes.pop(index))
            group.runners.insert(0, group.runners.pop(index))
        return index is not None

    def _choose(self, request: PlacementRequest, free: dict[str, Amounts], must_fit: bool) -> list[Node]:
        amounts, now = bundle(request.shape), time.monotonic()

        def preference(node: Node) -> tuple[float, ...]:
            contested = self._taken_by_others.get((node.id, request.shape), 0) > now
            spare = free[node.id].get("GPU", 0), free[node.id].get("CPU", 0)
            # Packing tightly leaves whole nodes for large stages, and idle ones for the autoscaler to remove.
            return (not node.real, contested, *(spare if must_fit else (-spare[0], -spare[1])))

        able = [node for node in self.nodes.values() if fits(amounts, free[node.id] if must_fit else node.resources)]
        able.sort(key=preference)
        first = next((node for node in able if self._can_be_first(request, node)), None)
        if first is None or len(able) < request.shape.nodes:
            return []
        return [first, *(node for node in able if node is not first)][: request.shape.nodes]

    def _start_group(self, request: PlacementRequest, nodes: list[Node]) -> None:
        amounts = bundle(request.shape)
        for node in nodes:
            # Idle runners still hold resources, so they are removed until the new group fits.
            while idle := [group for group in self._idle if node.id in group.nodes]:
                free = {node.id: dict(node.resources)}
                for group in (*self._busy, *self._starting, *idle):
                    _take(free, group.nodes, group.amounts)
                if fits(amounts, free[node.id]):
                    break
                self._drop(idle[0])
        group = RayWorkerGroup(request.shape, nodes, pin=len(self.nodes) > 1)
        log.info("starting runners with %s on node %s", request.shape, ", ".join(node.id[:6] for node in nodes))
        self._starting[group] = asyncio.create_task(self._await_start(group, request))

    async def _await_start(self, group: RayWorkerGroup, request: PlacementRequest) -> None:
        try:
            await group.start()
            if not self.nodes.keys() >= set(group.nodes):
                await self.refresh()
        except FarmError as error:
            del self._starting[group]
            group.remove()
            await self.refresh()
            self._failures += 1
            # The disk may have room again by the last try, so what the earlier ones found is kept.
            self._full_disk = self._full_disk or self._own_full_disk()
            if self._failures > 3 * len(self.nodes) + len(self._starting):
                cause = str(error.__cause__).strip().splitlines()[-1]
                guess = f"runners cannot start (is the farm installed on every node?): {cause}"
                self._refuse(request, FarmError(self._full_disk or guess))
        else:
            del self._starting[group]
            self._failures, self._full_disk = 0, ""
            self._idle.append(group)
        self._schedule()

    def _refuse(self, request: PlacementRequest, error: FarmError) -> None:
        for waiter in self._waiting.pop(request, ()):
            if not waiter.future.done():
                waiter.future.set_exception(error)

    async def refresh(self) -> None:
        with suppress(RayDied):
            self.nodes = {node.id: node for node in await asyncio.to_thread(list_nodes, self._types)}
        for group in [*self._idle, *self._starting]:
            if any(node not in self.nodes and not node.startswith("possible") for node in group.nodes):
                self._drop(group)

    async def _maintain(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self.refresh()
            now = time.monotonic()
            self._give_up_on_a_full_disk(now)
            stuck = [
                group for group in self._starting if now - group.since > _PENDING_SECONDS and not group.is_placed()
            ]
            for group in [group for group in self._idle if stuck or now - group.since > _IDLE_SECONDS]:
                self._drop(group)
            for group in stuck:
                if len(self.nodes) > 1 and not any(node.startswith("possible") for node in group.nodes):
                    # Other users of the cluster hold these nodes, so the next assignment prefers other nodes.
                    self._taken_by_others |= {(node, group.shape): now + 2 * _PENDING_SECONDS for node in group.nodes}
                    self._drop(group)
            for request in list(self._waiting):
                with suppress(RayDied):
                    self._explain_wait(request, now, any(group.shape == request.shape for group in stuck))
            self._schedule()

    def _give_up_on_a_full_disk(self, now: float) -> None:
        """A worker that cannot make its log files dies unseen, and Ray would wait for it for many minutes."""
        late = [group for group in self._starting if now - group.since > _PENDING_SECONDS]
        if late and (problem := self._own_full_disk()):
            for group in late:
                self._drop(group)
                for request in [each for each in self._waiting if each.shape == group.shape]:
                    self._refuse(request, FarmError(problem))

    def _explain_wait(self, request: PlacementRequest, now: float, stuck: bool) -> None:
        if request.home is not None and request.home not in self.nodes:
            self._refuse(request, Lost("the node that held the job's folder was lost"))
            return
        real = [node for node in self.nodes.values() if node.real]
        lack = self._lack(request.shape, real)
        if lack is None and not any(self._can_be_first(request, node) for node in real):
            lack = "no one node fits all of its job's stages"
        scalable = shortage(request.shape, self.nodes.values()) is None and len(real) < len(self.nodes)
        limit = self._wait_for_nodes or (AUTOSCALER_WAIT if scalable else _REPLACEMENT_WAIT)
        for waiter in self._waiting[request][: None if lack else 64]:
            waiter.lacking_since = (waiter.lacking_since or now) if lack else None
            if waiter.lacking_since is None:
                waiter.explain(f"waiting for {request.shape}" + (", held by others" if stuck else ""), stuck)
            elif now - waiter.lacking_since > limit and not waiter.future.done():
                waiter.future.set_exception(FarmError(f"no node came within {show_duration(limit)}: {lack}"))
            else:
                what = "the autoscaler" if scalable else "a node"
                waiter.explain(f"waiting up to {show_duration(limit)} for {what}: {request.shape}", True)


def _take(free: dict[str, Amounts], nodes: list[str], amounts: Amounts) -> None:
    for node in nodes:
        for name, amount in amounts.items() if node in free else ():
            free[node][name] = free[node].get(name, 0) - amount
