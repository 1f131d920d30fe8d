"""Counts the samples of each evaluation that the model has already trained on."""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ... import loader_calls, loop_calls, module_calls, sources, transfers
from ...hooks import Hook, send
from ...training import tracker
from . import epochs, hashes, naming, passes, splits
from .reading import LAST_SKIM, reading

HOOK = Hook("evaluation samples", "batches")
_MAX_SAMPLES, _MAX_SETS, _MAX_SHAPES = 1 << 15, 16, 256
_MAX_LOOKS, _MAX_READS, _MAX_BYTES, _MAX_SET_BYTES = 4096, 512, 16 << 20, 2 << 20


@dataclass
class _Evaluation:
    """The passes between two updates that share their lines, their loader and their purpose."""

    source: str
    purpose: str
    own_model: bool
    eval_mode: bool
    shape: Any
    batches: list[list[int]] = field(default_factory=list)
    bytes: int = 0
    by_index: tuple[int, int] | None = None
    """How many samples its loader has and how many of them a training loader has too, if their indices overlap."""


def _count_by_index(iterator: Any) -> tuple[int, int] | None:
    trained = [each for each in epochs.trained_splits() if each.indices]
    split = splits.split_of(iterator) if trained else None
    if split is None or not split.indices:
        return None
    shared = split.indices & set().union(*(each.indices or () for each in trained if each.dataset() is split.dataset()))
    return (len(split.indices), len(shared)) if shared else None


class _Overlap:
    def __init__(self) -> None:
        self._trained: dict[int, int] = {}
        """For each sample, the latest update that trained on it."""
        self._is_continuous: dict[Any, bool] = {}
        """For each shape of sample, whether its values are continuous, so that none is drawn twice by chance."""
        self._entering: list[int] | None = None
        self._used: list[list[int]] = []
        self._pairs = self._twins = self._old_batches = 0
        self._is_full_batch = True
        """True while every batch has held all the samples, as with the nodes of a graph."""
        self._evaluations: dict[Any, _Evaluation] = {}
        self._evaluated_at = 0
        self._due: dict[Any, float] = {}
        """For each place that evaluates, the update from which it is read again."""
        self._loader: Callable[[], Any] = lambda: None
        self._iterator: Callable[[], Any] = lambda: None
        self._begun, self._passes = (0, 0), 0
        self._looks, self._reads, self._bytes = _MAX_LOOKS, _MAX_READS, _MAX_BYTES
        self._first_steps: dict[int, int] = {}
        """For a hash of the shapes that an optimizer holds, the updates that came before its first step."""

    def forget(self) -> None:
        """In cross-validation, one fold's training samples are the next one's held-out samples."""
        self.report()
        reading.take_skimmed()
        self._trained.clear()
        self._first_steps.clear()
        self._old_batches, self._is_full_batch = 0, True

    def on_first_step(self, update: Any) -> None:
        """Folds whose models are all built at the start take turns, so what each has trained on is not known."""
        shapes = hash(tuple(each.shape for group in update.groups for each in group.parameters))
        # Twins that learn side by side, as in an ensemble, begin in the same update.
        if tracker.updates > self._first_steps.setdefault(shapes, tracker.updates) + 1:
            self.report()
            passes.EVALUATION.unsubscribe(self.on_evaluation)

    def on_training(self, each: passes.Pass) -> None:
        # A pass that asks for the gradient of its input is an attack or an explanation.
        if each.features and not each.features[0].requires_grad:
            shape = each.features[0].shape[1:]
            if shape not in self._is_continuous and len(self._is_continuous) < _MAX_SHAPES:
                self._is_continuous[shape] = hashes.variety(each.features[0])[0]
            self._entering = each.samples

    def on_return(self, call: module_calls.Call) -> None:
        """Scripts also evaluate with gradients on, so a pass counts only once a backward pass has come through it."""
        samples, self._entering = self._entering, None
        if samples is None:
            return
        if module_calls.state.compiled:
            self._used.append(samples)
        elif node := next((each.grad_fn for _, each in hashes.tensors_in(call.output) if each.grad_fn), None):
            node.register_prehook(lambda _: self._used.append(samples))

    def on_step(self, _: Any) -> None:
        self._hash_skimmed()
        used, self._used = self._used[:], []
        for samples in used:
            self._note_batch(samples, tracker.updates)
        self.report()

    def _hash_skimmed(self) -> None:
        for update, batch in reading.take_skimmed():
            self._note_batch(hashes.sample_hashes([batch]), update)

    def _note_batch(self, samples: list[int], update: int) -> None:
        if len(self._trained) >= _MAX_SAMPLES:
            return
        new = len(set(samples).difference(self._trained))
        self._old_batches = 0 if new else self._old_batches + 1
        # A batch that is mostly new is of the first epoch, so any sample in it that is not new is a twin.
        if 2 * new > len(samples) or not self._trained:
            self._pairs += len(samples) * (len(samples) - 1) // 2 + len(samples) * len(self._trained)
            self._twins += len(samples) - new
        self._trained.update(dict.fromkeys(samples, update))
        self._is_full_batch &= len(set(samples)) == len(self._trained)

    def on_epoch(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)

    def on_begin(self, iterator: Any) -> None:
        self._iterator, self._begun = weakref.ref(iterator), (tracker.updates, tracker.backwards)
        self._passes += 1

    def _feeding(self) -> Any:
        """The latest loader's iterator. None if training has gone on since it was begun, as it then feeds that."""
        return self._iterator() if self._begun == (tracker.updates, tracker.backwards) else None

    def on_evaluation(self, each: passes.Pass) -> None:
        if not self._trained:
            return
        self._looks -= 1
        if min(self._looks, self._reads, self._bytes) < 0:
            passes.EVALUATION.unsubscribe(self.on_evaluation)
            return
        place = tuple((id(frame.f_code), frame.f_lasti) for frame in sources.user_frames())
        is_due = tracker.updates >= self._due.get(place, 0)
        if is_due and each.features and each.features[0].shape[1:] in self._is_continuous:
            evaluation = self._evaluation_for(each, place)
            if evaluation and evaluation.bytes < _MAX_SET_BYTES:
                self._read(each.features, evaluation)

    def _evaluation_for(self, each: passes.Pass, place: Any) -> _Evaluation | None:
        first, iterator, module = each.features[0], self._feeding(), each.module
        self._reads -= 1
        loader, dataset = (None, None) if iterator is None else (self._loader(), iterator._dataset)
        purpose = naming.purpose([first, loader], [dataset, first._base])
        key = place, self._passes, purpose, first.shape[1:]
        if key not in self._evaluations and len(self._evaluations) < _MAX_SETS:
            fields = passes.is_trained(module), not module.training, first.shape[1:]
            self._evaluations[key] = _Evaluation(sources.user_line(), purpose, *fields)
            self._evaluations[key].by_index = None if iterator is None else _count_by_index(iterator)
            self._evaluated_at = tracker.updates
            loop_calls.STEP_DONE.subscribe(HOOK, self.report_after_step)
        return self._evaluations.get(key)

    def _read(self, features: list[Any], evaluation: _Evaluation) -> None:
        copies = [hashes.excerpt(each).to("cpu", non_blocking=True) for each in features]
        size = sum(each.numel() * each.element_size() for each in copies)
        evaluation.bytes, self._bytes = evaluation.bytes + size, self._bytes - size

        def note(_: Any = None) -> None:
            evaluation.batches.append(hashes.hash_rows(copies))

        if on_gpu := [each.new_zeros(()) for each in features if each.is_cuda]:
            transfers.read_later(HOOK, on_gpu, note)
        else:
            note()

    def report_after_step(self, _: Any) -> None:
        """An evaluation is judged once the next update has shown whether it trains on the same batch."""
        self.on_step(None)

    def report(self) -> None:
        loop_calls.STEP_DONE.unsubscribe(self.report_after_step)
        evaluations, self._evaluations = self._evaluations, {}
        if evaluations:
            self._hash_skimmed()
        for place, *_ in evaluations:
            # While more training samples are being read, a later evaluation may show more.
            self._due[place] = 2 * self._evaluated_at if self._evaluated_at < LAST_SKIM else float("inf")
        if sets := [self._describe(each) for each in evaluations.values() if each.batches]:
            fields = {"trained": len(self._trained), "complete": self._old_batches >= 3, "sets": sets}
            send("Evaluated", update=self._evaluated_at, **fields)

    def _describe(self, evaluation: _Evaluation) -> dict[str, Any]:
        samples, rows = set().union(*evaluation.batches), sum(map(len, evaluation.batches))
        updates = [self._trained[each] for each in samples if each in self._trained]
        shares = [sum(each in self._trained for each in batch) / len(batch) for batch in evaluation.batches]
        twin_rate = (1 + self._twins + rows - len(samples)) / max(self._pairs + rows * (rows - 1) // 2, 1)
        chance = 0.0 if self._is_continuous[evaluation.shape] else min(len(self._trained) * twin_rate, 1.0)
        described = {
            "source": evaluation.source,
            "purpose": evaluation.purpose,
            "own_model": evaluation.own_model,
            "eval_mode": evaluation.eval_mode,
            "samples": len(samples),
            "shared": len(updates),
            "just_trained": sum(self._is_full_batch or each >= self._evaluated_at for each in updates),
            "mixed": any(0 < share < 0.75 for share in shares),
            "chance": chance,
        }
        if evaluation.by_index:
            count, shared = evaluation.by_index
            described |= {"samples": count, "shared": shared, "mixed": shared < 0.75 * count, "chance": 0.0}
        return described

    def at_exit(self) -> None:
        transfers.flush(wait=True)
        self.report()


def attach() -> None:
    overlap = _Overlap()
    passes.TRAINING.subscribe(HOOK, overlap.on_training)
    passes.EVALUATION.subscribe(HOOK, overlap.on_evaluation)
    passes.on_fresh_start(HOOK, overlap.forget)
    loop_calls.FIRST_STEP.subscribe(HOOK, overlap.on_first_step)
    reading.subscribe(module_calls.LEFT, HOOK, overlap.on_return)
    reading.subscribe(loop_calls.STEP_DONE, HOOK, overlap.on_step)
    loader_calls.EPOCH.subscribe(HOOK, overlap.on_epoch)
    loader_calls.BEGUN.subscribe(HOOK, overlap.on_begin)
    atexit.register(HOOK.run, overlap.at_exit)
