"""Data-parallel replicas hold the same weights, and the same buffers where those are learned."""

from farm.checks.base import FindingFields, Patterns, matches
from farm.checks.rules import RuleCheck, RuleSettings
from farm.events import Event
from farm.events.probe import FirstGradients, Parameters, Replica, ReplicaBuffers
from farm.model.causes import Cause
from farm.model.context import Ending
from farm.util.text import plural, show_names

_MAX_OPEN = 256
_NO_REPLICAS = "no two ranks hold the same parameters: each has a shard or a stage of the model"


class RankSyncSettings(RuleSettings):
    codes = ("replicas-differ", "buffers-differ", "not-wrapped")

    ignore: Patterns = []
    """Parameters and buffers that each rank trains for itself, with `*` for any text."""


class RankSync(RuleCheck[RankSyncSettings]):
    name = "rank_sync"
    settings_model = RankSyncSettings
    default_kinds = ("train", "resume")
    needs = ("replicas", "replica_buffers")
    events = (Replica, ReplicaBuffers, FirstGradients, Parameters)
    order = 32
    looks_for = "the parameters of two replicas"

    def start(self) -> None:
        self._first: dict[tuple[str, int], Replica] = {}
        self._alike_at_start: set[int | None] = set()
        self._sharded, self._unseen = False, ""
        self._averager = self._local_steps = ""
        self._initial: dict[int | None, Replica] = {}
        self._first_gradients: dict[int, FirstGradients] = {}
        self._unwrapped: dict[tuple[str, int], dict[int | None, Replica]] = {}
        self._first_buffers: dict[tuple[str, int], ReplicaBuffers] = {}
        self._apart: dict[int | None, tuple[ReplicaBuffers, list[str]]] = {}
        """For each rank, its latest buffers that were compared, and those of them that differed."""

    def on_event(self, event: Replica | ReplicaBuffers | FirstGradients | Parameters) -> None:
        if isinstance(event, Parameters):
            self._unseen = (event.unseen or _NO_REPLICAS) if event.world > 1 else ""
        elif isinstance(event, FirstGradients):
            self._judge_start(event)
        elif isinstance(event, Replica):
            (self._judge_unwrapped if event.is_unwrapped else self._judge_weights)(event)
        else:
            self._judge_buffers(event)

    def finish(self, ending: Ending) -> None:
        if not self.judged and ending.complete:
            self.note = self.note or self._unseen

    def _step(self, update: int) -> int:
        return (self.stage.from_step or 0) + update

    def _differing(self, one: Replica | ReplicaBuffers, other: Replica | ReplicaBuffers) -> list[str]:
        unequal = (name for name, checksum in other.checksums.items() if one.checksums.get(name, checksum) != checksum)
        return [name for name in unequal if not matches(name, self.settings.ignore)]

    def _judge_weights(self, replica: Replica) -> None:
        self._averager = self._averager or replica.averager
        self._local_steps = self._local_steps or replica.local_steps
        if self._averager:
            self.note = f"the ranks' weights may differ, since {self._averager} averages them only now and then"
            return
        if not replica.update:
            self._initial[replica.rank] = replica
        first = self._first.setdefault((replica.group, replica.update), replica)
        if len(self._first) > _MAX_OPEN:
            del self._first[next(iter(self._first))]
        if first.rank == replica.rank or not replica.checksums:
            return
        differing = self._differing(first, replica)
        if not replica.group:
            # With no wrapper to say so, ranks are replicas only if they began with the same weights.
            if replica.update == 0:
                self._sharded |= bool(differing) or first.checksums.keys() != replica.checksums.keys()
                self._alike_at_start |= {first.rank, replica.rank}
            if self._sharded:
                self.note = "the ranks have no wrapper and began with different weights, so they were taken for shards"
            if self._sharded or not {first.rank, replica.rank} <= self._alike_at_start:
                return
        self.judged += 1
        if differing:
            step, is_local = self._step(replica.update), bool(self._local_steps) and not replica.group
            advice = _likely_reason(first, replica)
            if is_local:
                advice = f"`{self._local_steps}` suggests local SGD; {self.how_to_allow('replicas-differ')}"
            (self.warn if is_local else self.fail)(
                f"{_ranks(first, replica)} hold different weights after step {step}, in {show_names(differing)}; "
                f"expected replicas to be equal ({advice})",
                code="replicas-differ",
                **_about(differing, step),
            )

    def _judge_start(self, gradients: FirstGradients) -> None:
        """Shards and ensembles have other weights than each other too, but only replicas share their gradients."""
        first = self._first_gradients.setdefault(gradients.checksum, gradients)
        one, other = self._initial.get(first.rank), self._initial.get(gradients.rank)
        if one and other and (differing := self._differing(one, other)):
            step = self._step(1)
            self.judged, self.note = self.judged + 1, ""
            self.fail(
                f"{_ranks(one, other)} share their gradients at step {step}, but began with different weights, in "
                f"{show_names(differing)}; broadcast rank 0's weights before training",
                code="replicas-differ",
                **_about(differing, step),
            )

    def _judge_unwrapped(self, replica: Replica) -> None:
        """A rank's own shard of a head begins with its own values, so only what began equal is compared."""
        ranks = self._unwrapped.setdefault((replica.group, replica.update), {})
        first, initial = next(iter(ranks.values()), replica), self._unwrapped.get((replica.group, 0), {})
        ranks[replica.rank] = replica
        if first.rank not in initial or replica.rank not in initial:
            return
        own = self._differing(initial[first.rank], initial[replica.rank])
        if differing := [name for name in self._differing(first, replica) if name not in own]:
            step = self._step(replica.update)
            self.warn(
                f"{_ranks(first, replica)} hold different weights after step {step}, in {show_names(differing)}, "
                "which no DDP wrapper holds; wrap them too, or all-reduce their gradients "
                f"({self.how_to_allow('not-wrapped')})",
                code="not-wrapped",
                **_about(differing, step),
            )

    def _judge_buffers(self, buffers: ReplicaBuffers) -> None:
        """A buffer is learned if it changes. It must differ twice in a row, since the first pass may initialise it."""
        first = self._first_buffers.setdefault((buffers.group, buffers.update), buffers)
        if len(self._first_buffers) > _MAX_OPEN:
            del self._first_buffers[next(iter(self._first_buffers))]
        are_replicas = buffers.group or (not self._sharded and {first.rank, buffers.rank} <= self._alike_at_start)
        if first.rank == buffers.rank or not are_replicas:
            return
        self.note = f"it compared the weights and {plural(len(buffers.checksums), 'buffer')}"
        differing = self._differing(first, buffers)
        if drifting := self._drifting(buffers, differing):
            step = self._step(self._apart[buffers.rank][0].update)
            self.warn(
                f"{_ranks(first, buffers)} hold different buffers from step {step} on, in {show_names(drifting)}, "
                "so each learns them from its own batches alone; all-reduce their updates, or let DDP broadcast them "
                f"({self.how_to_allow('buffers-differ')})",
                code="buffers-differ",
                **_about(drifting, step),
            )
        # Either rank's event may come first the next time.
        self._apart |= {first.rank: (first, differing), buffers.rank: (buffers, differing)}

    def _drifting(self, buffers: ReplicaBuffers, differing: list[str]) -> list[str]:
        before, differed = self._apart.get(buffers.rank, (buffers, []))
        changed = set(self._differing(before, buffers)) & set(differed)
        return [name for name in differing if name in changed]


def _ranks(one: Event, other: Event) -> str:
    low, high = sorted((one.rank or 0, other.rank or 0))
    return f"ranks {low} and {high}"


def _about(names: list[str], step: int) -> FindingFields:
    return {"step": step, "observed": names, "cause": Cause(part="ranks", where=show_names(names, 3), step=step)}


def _likely_reason(one: Replica, other: Replica) -> str:
    if one.lr is not None and other.lr is not None and one.lr != other.lr:
        rates = " and ".join(f"{each.lr:.6g}" for each in sorted((one, other), key=lambda each: each.rank or 0))
        return f"their learning rates are {rates}, so set and schedule it alike on every rank"
    if not one.group:
        return "is every gradient all-reduced before the step?"
    return "does the forward pass bypass the DDP wrapper, or the last backward pass run under no_sync()?"
