"""Data-parallel replicas hold the same weights."""

from farm.checks.base import Check, Patterns, Settings, matches
from farm.events.probe import Replica
from farm.util.text import show_names

_MAX_OPEN = 256


class RankSyncSettings(Settings):
    ignore: Patterns = []
    """Parameters that each rank trains for itself, with `*` for any text."""


class RankSync(Check[RankSyncSettings]):
    name = "rank_sync"
    settings_model = RankSyncSettings
    default_kinds = ("train", "resume")
    needs = ("replicas",)
    events = (Replica,)
    order = 32
    looks_for = "the parameters of two replicas"

    def start(self) -> None:
        self._first: dict[tuple[str, int], Replica] = {}
        self._alike_at_start: set[int | None] = set()
        self._sharded = False

    def on_event(self, replica: Replica) -> None:
        first = self._first.setdefault((replica.group, replica.update), replica)
        if len(self._first) > _MAX_OPEN:
            del self._first[next(iter(self._first))]
        if first.rank == replica.rank:
            return
        differing = [
            name
            for name, checksum in replica.checksums.items()
            if first.checksums.get(name, checksum) != checksum and not matches(name, self.settings.ignore)
        ]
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
            step = (self.stage.from_step or 0) + replica.update
            low, high = sorted((first.rank or 0, replica.rank or 0))
            self.fail(
                f"ranks {low} and {high} hold different weights after step {step}, in {show_names(differing)}; "
                "expected replicas to be equal (does the forward pass bypass the DDP wrapper?)",
                code="replicas-differ",
                step=step,
                observed=differing,
            )
