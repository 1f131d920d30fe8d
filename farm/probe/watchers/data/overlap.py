"""Counts the samples of each evaluation that the model has already trained on."""

from __future__ import annotations

import atexit
import weakref
from dataclasses import dataclass, field
from typing import Any

from ... import loader_calls, loop_calls, module_calls, sources, tensors
from ...hooks import Hook, send
from ...training import tracker
from . import hashes, naming, passes

HOOK = Hook("evaluation samples", "batches")
_MAX_SAMPLES, _MAX_SETS, _MAX_SHAPES = 1 << 15, 16, 256
_MAX_LOOKS, _MAX_READS, _MAX_BYTES, _MAX_SET_BYTES = 4096, 512, 16 << 20, 2 << 20
# Samples that hold fewer bits than this may well be drawn twice.
_MIN_BITS = 32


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


class _Overlap:
    def __init__(self) -> None:
        self._trained: dict[int, int] = {}
        """For each sample, the latest update that trained on it."""
        self._variety: dict[Any, tuple[bool, float]] = {}
        self._entering: list[int] | None = None
        self._used: list[list[int]] = []
        self._pairs = self._twins = self._old_batches = 0
        self._evaluations: dict[Any, _Evaluation] = {}
        self._evaluated_at = 0
        self._due: dict[Any, float] = {}
        """For each place that evaluates, the update from which it is read again."""
        self._reading = True
        self._loader: tuple[weakref.ref[Any], int, int] | None = None
        """The loader that was begun last, with the counts of updates and backward passes at that time."""
        self._looks, self._reads, self._bytes = _MAX_LOOKS, _MAX_READS, _MAX_BYTES

    def forget(self) -> None:
        """In cross-validation, one fold's training samples are the next one's held-out samples."""
        self.report()
        self._trained.clear()
        self._old_batches = 0

    def on_training(self, each: passes.Pass) -> None:
        first = each.inputs[0]
        if first.ndim > 1:
            if first.shape[1:] not in self._variety and len(self._variety) < _MAX_SHAPES:
                self._variety[first.shape[1:]] = hashes.variety(first)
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
        used, self._used = self._used[:], []
        for samples in used:
            distinct = set(samples)
            new = len(distinct.difference(self._trained))
            self._old_batches = 0 if new else self._old_batches + 1
            self._pairs += len(samples) * (len(samples) - 1) // 2 if new else 0
            self._twins += len(samples) - len(distinct) if new else 0
            self._trained.update(dict.fromkeys(distinct, tracker.updates))
        self.report()
        has_seen_all = self._old_batches >= 3 and tracker.updates >= passes.EARLY_UPDATES
        if has_seen_all or len(self._trained) >= _MAX_SAMPLES:
            self.stop_reading()

    def stop_reading(self) -> None:
        self._reading = False
        passes.TRAINING.unsubscribe(self.on_training)
        module_calls.LEFT.unsubscribe(self.on_return)
        loop_calls.STEP_DONE.unsubscribe(self.on_step)
        if not self._trained:
            passes.EVALUATION.unsubscribe(self.on_evaluation)

    def on_epoch(self, loader: Any) -> None:
        self._loader = weakref.ref(loader), tracker.updates, tracker.backwards

    def _feeding_loader(self) -> Any:
        """None if training has gone on since the loader was begun, as it is then the training loader."""
        is_fresh = self._loader is not None and self._loader[1:] == (tracker.updates, tracker.backwards)
        return self._loader[0]() if self._loader and is_fresh else None

    def on_evaluation(self, each: passes.Pass) -> None:
        if not self._trained:
            return
        self._looks -= 1
        if min(self._looks, self._reads, self._bytes) < 0:
            passes.EVALUATION.unsubscribe(self.on_evaluation)
            return
        place = tuple((id(frame.f_code), frame.f_lasti) for frame in sources.user_frames())
        is_due = tracker.updates >= self._due.get(place, 0)
        if is_due and each.inputs and each.inputs[0].shape[1:] in self._variety:
            evaluation = self._evaluation_for(each, place)
            if evaluation and evaluation.bytes < _MAX_SET_BYTES:
                self._read(each.inputs[0], evaluation)

    def _evaluation_for(self, each: passes.Pass, place: Any) -> _Evaluation | None:
        first, loader, module = each.inputs[0], self._feeding_loader(), each.module
        self._reads -= 1
        purpose = naming.purpose([first if first._base is None else first._base, loader])
        key = place, id(loader), purpose, first.shape[1:]
        if key not in self._evaluations and len(self._evaluations) < _MAX_SETS:
            fields = passes.is_trained(module), not module.training, first.shape[1:]
            self._evaluations[key] = _Evaluation(sources.user_line(), purpose, *fields)
            self._evaluated_at = tracker.updates
            loop_calls.STEP_DONE.subscribe(HOOK, self.report_after_step)
        return self._evaluations.get(key)

    def _read(self, tensor: Any, evaluation: _Evaluation) -> None:
        rows = hashes.excerpt(tensor)
        size = rows.numel() * rows.element_size()
        evaluation.bytes, self._bytes = evaluation.bytes + size, self._bytes - size
        copy = rows.to("cpu", non_blocking=True)

        def note(_: Any = None) -> None:
            evaluation.batches.append(hashes.row_hashes(hashes.bytes_of(copy), len(copy)))

        if rows.is_cuda:
            tensors.read_later(HOOK, [rows.new_zeros(())], note)
        else:
            note()

    def report_after_step(self, _: Any) -> None:
        self.report()

    def report(self) -> None:
        loop_calls.STEP_DONE.unsubscribe(self.report_after_step)
        evaluations, self._evaluations = self._evaluations, {}
        for place, *_ in evaluations:
            # While more training samples are being read, a later evaluation may show more.
            self._due[place] = 2 * self._evaluated_at if self._reading else float("inf")
        if sets := [self._describe(each) for each in evaluations.values() if each.batches]:
            fields = {"trained": len(self._trained), "complete": self._old_batches >= 3, "sets": sets}
            send("Evaluated", update=self._evaluated_at, **fields)

    def _describe(self, evaluation: _Evaluation) -> dict[str, Any]:
        samples, rows = set().union(*evaluation.batches), sum(map(len, evaluation.batches))
        updates = [self._trained[each] for each in samples if each in self._trained]
        shares = [sum(each in self._trained for each in batch) / len(batch) for batch in evaluation.batches]
        continuous, bits = self._variety[evaluation.shape]
        twin_rate = (self._twins + rows - len(samples)) / max(self._pairs + rows * (rows - 1) // 2, 1)
        chance = 0.0 if continuous else 1.0 if bits < _MIN_BITS else min(len(self._trained) * twin_rate, 1.0)
        return {
            "source": evaluation.source,
            "purpose": evaluation.purpose,
            "own_model": evaluation.own_model,
            "eval_mode": evaluation.eval_mode,
            "samples": len(samples),
            "shared": len(updates),
            "just_trained": sum(each >= self._evaluated_at for each in updates),
            "mixed": any(0 < share < 0.75 for share in shares),
            "chance": chance,
        }

    def at_exit(self) -> None:
        tensors.flush(wait=True)
        self.report()


def attach() -> None:
    overlap = _Overlap()
    passes.TRAINING.subscribe(HOOK, overlap.on_training)
    passes.EVALUATION.subscribe(HOOK, overlap.on_evaluation)
    passes.on_fresh_start(HOOK, overlap.forget)
    module_calls.LEFT.subscribe(HOOK, overlap.on_return)
    loop_calls.STEP_DONE.subscribe(HOOK, overlap.on_step)
    loader_calls.EPOCH.subscribe(HOOK, overlap.on_epoch)
    passes.on_close(HOOK, overlap.stop_reading)
    atexit.register(HOOK.run, overlap.at_exit)
