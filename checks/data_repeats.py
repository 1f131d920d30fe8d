"""The rules of the `data` check for what repeats across epochs, ranks and loader workers."""

from farm.checks.data_problems import Problem
from farm.events.data import BatchDigest, EpochBegan, Repeat, WorkerBatches
from farm.events.probe import Replica

_SHARED_UPDATES, _MAX_WORKERS = 3, 4096
_SEED_ONCE = "seed once before the loop, or add the epoch or the step to the seed"
# For each reason: the code, the fault and the fix.
_REPEATS = {
    "set_epoch": (
        "epochs-repeat",
        "each epoch has the same batches in the same order as the one before, as {what} shuffles by an epoch "
        "that never changes",
        "call its `set_epoch(epoch)` before each epoch",
    ),
    "same order": (
        "epochs-repeat",
        "each epoch has the same batches in the same order as the one before, as {what} shuffles from the same "
        "seed each time",
        _SEED_ONCE,
    ),
    "cycle": (
        "epochs-repeat",
        "the first epoch's batches repeat in the same order, as `itertools.cycle` stores them and never shuffles again",
        "use `while True: yield from loader`",
    ),
    "reseeded": (
        "epochs-repeat",
        "the same batches repeat in the same order as {distance} steps before, as the generator that picks them is "
        "given the same seed again",
        _SEED_ONCE,
    ),
    "reseeded at every step": (
        "batch-repeats",
        "every step trains on the same batch, as the generator that draws it is given the same seed each time",
        _SEED_ONCE,
    ),
    "restarted": (
        "batch-repeats",
        "every step trains on the same batch, the loader's first, as its iterator is built again each time",
        "call `iter(loader)` once, outside the loop",
    ),
    "stale": (
        "batch-repeats",
        "every step gives the model the same batch, although the loader yields new ones",
        "pass it the loop's own variable, and not one that is left from before the loop",
    ),
    "random state": (
        "seed-reset",
        "torch's generator returns to the state of an earlier step, so the same random numbers repeat in dropout, "
        "noise and sampling",
        "seed once before the loop, and wrap a seeded evaluation in `torch.random.fork_rng()`",
    ),
}


def explain_repeat(repeat: Repeat) -> Problem:
    distance = repeat.update - repeat.earlier
    every_step = repeat.reason == "reseeded" and distance == 1
    code, fault, fix = _REPEATS["reseeded at every step" if every_step else repeat.reason]
    fault = fault.format(what=repeat.what, distance=distance)
    return Problem(code=code, update=repeat.update, fault=fault, fix=fix, source=repeat.source, where=repeat.what)


class SameOnEachRank:
    """Compares across ranks one thing that is known of the epochs that begin on the same line at the same update."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, int], tuple[int | None, int]] = {}

    def ranks_that_differ(self, epoch: EpochBegan, value: int | None) -> list[int]:
        """Returns two ranks, the lower first, or none."""
        if value is None:
            return []
        rank, first = self._first.setdefault((epoch.source, epoch.update), (epoch.rank, value))
        return [] if rank == epoch.rank or first == value else sorted((rank or 0, epoch.rank or 0))


class RankRule:
    """Data-parallel ranks each train on their own batches."""

    def __init__(self) -> None:
        self.compared = False
        self._initial_weights: dict[int, int] = {}
        self._digests: dict[tuple[int, str], tuple[int, ...]] = {}
        self._first_rank: dict[tuple[str, str, tuple[int, ...]], int] = {}
        self._first_in_group: dict[str, int] = {}
        self._early: dict[int, list[BatchDigest]] = {}
        self._first_with_noise: dict[tuple[str, tuple[int, ...]], int] = {}
        self._shuffle_seeds = SameOnEachRank()

    def on_epoch(self, epoch: EpochBegan) -> Problem | None:
        if not (ranks := self._shuffle_seeds.ranks_that_differ(epoch, epoch.shuffle_seed)):
            return None
        low, high = ranks
        return Problem(
            code="shards-overlap",
            update=epoch.update,
            fault=f"the DistributedSamplers of ranks {low} and {high} shuffle with different seeds, so an epoch has "
            "some samples twice and misses others",
            fix="give the sampler the same `seed` and epoch on every rank",
            source=epoch.source,
            where="DistributedSampler",
            observed=[low, high],
        )

    def on_replica(self, replica: Replica) -> None:
        if replica.update == 0 and not replica.is_unwrapped:
            self._initial_weights[replica.rank or 0] = hash(tuple(replica.checksums.items()))

    def on_digest(self, batch: BatchDigest) -> Problem | None:
        rank, group = batch.rank or 0, batch.group
        if group == "" and rank in self._initial_weights:
            # Tensor- and pipeline-parallel ranks share their batches, but not their weights.
            group = f"weights {self._initial_weights[rank]}"
        if not group:
            return None
        self.compared |= self._first_in_group.setdefault(group, rank) != rank
        for kind, digest in (("inputs", batch.inputs), ("loaded", batch.loaded)):
            if digest is None:
                continue
            digests = self._digests[rank, kind] = (*self._digests.get((rank, kind), ()), digest)
            other = self._first_rank.setdefault((group, kind, digests), rank)
            # A batch that never changes is a benchmark's, or is being overfitted on purpose.
            if other != rank and len(digests) >= _SHARED_UPDATES and len(set(digests)) > 1:
                low, high = sorted((other, rank))
                return Problem(
                    code="ranks-share-batches",
                    update=batch.update - len(digests) + 1,
                    fault=f"data-parallel ranks {low} and {high} train on the same batches",
                    fix="shard the data by rank, with a DistributedSampler, in the dataset, or by a seed for each rank",
                    source=batch.source,
                    observed=[low, high],
                )
        return self._shared_noise(batch, rank, group) if batch.parts else None

    def _shared_noise(self, batch: BatchDigest, rank: int, group: str) -> Problem | None:
        """Finds an input that is new at each update and yet the same on two ranks whose other inputs differ."""
        early = self._early[rank] = [*self._early.get(rank, ()), batch]
        for part in zip(*(each.parts for each in early), strict=False):
            if len(set(part) - {0}) < _SHARED_UPDATES:
                continue
            other = self._first_with_noise.setdefault((group, part), rank)
            if self._early[other][-1].inputs != batch.inputs:
                low, high = sorted((other, rank))
                return Problem(
                    code="ranks-share-noise",
                    update=early[0].update,
                    fault=f"data-parallel ranks {low} and {high} draw the same random noise or timesteps",
                    fix="add the rank to torch's seed once the model is built",
                    source=batch.noise,
                    observed=[low, high],
                )
        return None


class WorkerRule:
    """Each worker of a training loader makes its own batches, from its own random numbers."""

    def __init__(self) -> None:
        self.compared = False
        self._epochs: dict[tuple[int, str, int], tuple[EpochBegan, dict[int, int]]] = {}
        """The latest training epoch with each seed, and the pid of each of its workers."""
        self._waiting: dict[tuple[int, str, int], list[WorkerBatches]] = {}
        self._first: dict[tuple[object, ...], WorkerBatches] = {}
        self._reports = 0

    def on_epoch(self, epoch: EpochBegan) -> list[Problem]:
        key = epoch.rank or 0, epoch.dataset, epoch.seed
        waiting = self._waiting.pop(key, [])
        pids = {each.worker: each.pid for each in waiting}
        self._epochs[key] = epoch, pids
        return [problem for each in waiting if pids[each.worker] == each.pid for problem in self._judge(each, epoch)]

    def on_worker(self, worker: WorkerBatches) -> list[Problem]:
        self._reports += 1
        key = worker.rank or 0, worker.dataset, worker.seed
        if self._reports > _MAX_WORKERS:
            return []
        epoch, pids = self._epochs.get(key, (None, {}))
        # Epochs may have the same seed, so a new process waits to hear whether its own epoch trains.
        if epoch is None or pids.setdefault(worker.worker, worker.pid) != worker.pid:
            self._waiting.setdefault(key, []).append(worker)
            return []
        return self._judge(worker, epoch)

    def _judge(self, worker: WorkerBatches, epoch: EpochBegan) -> list[Problem]:
        self.compared = True
        loader, problems = (worker.rank, epoch.loader), []
        if worker.iterable and len(set(worker.digests) - {None}) > 1:
            other = self._first.setdefault((*loader, epoch.update, *worker.digests), worker)
            if other.worker != worker.worker:
                problems.append(_duplicated(worker, other, epoch))
        for name, state in worker.generators.items():
            # The workers of an iterable dataset may shuffle alike on purpose, and then each take a part.
            part = (worker.worker, worker.digests[0]) if worker.iterable else ()
            other = self._first.setdefault((*loader, name, state, *part), worker)
            if other.pid != worker.pid:
                problems.append(_shared_generator(name, worker, other, epoch))
        return problems


def _duplicated(worker: WorkerBatches, other: WorkerBatches, epoch: EpochBegan) -> Problem:
    low, high = sorted((worker.worker, other.worker))
    return Problem(
        code="workers-share-batches",
        update=epoch.update,
        fault=f"loader workers {low} and {high} yield the same batches, as each reads the whole of {worker.dataset}",
        fix="shard it by worker in `__iter__`, with `torch.utils.data.get_worker_info()`",
        source=epoch.source,
        where=worker.dataset,
        certain=True,
        observed=[low, high],
    )


def _shared_generator(name: str, worker: WorkerBatches, other: WorkerBatches, epoch: EpochBegan) -> Problem:
    who = "each epoch's loader workers" if other.worker == worker.worker else "the loader's workers"
    return Problem(
        code="augmentations-repeat",
        update=epoch.update,
        fault=f"{who} start from the same state of {name}, so their random augmentations and draws repeat",
        fix="seed it in each worker from `torch.utils.data.get_worker_info().seed`, which differs by worker and epoch",
        source=epoch.source,
        where=name,
    )
