"""Finds samples that come back with other samples' labels, as when inputs and labels are shuffled apart."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ... import loop_calls, sources
from ...hooks import Hook, send
from ...training import tracker
from . import hashes, passes
from .reading import EARLY_UPDATES, reading

HOOK = Hook("labels", "batches")
_LOSSES = {
    "NllLossBackward0", "MseLossBackward0", "SmoothL1LossBackward0", "HuberLossBackward0",
    "BinaryCrossEntropyBackward0", "BinaryCrossEntropyWithLogitsBackward0",
}  # fmt: skip
_MAX_STEPS_FROM_ROOT, _MAX_SAMPLES, _ENOUGH, _MIN_BITS = 4, 1 << 14, 32, 48
_MAX_EVALUATIONS = 128


def _targets_of(root: Any) -> Any:
    """The targets that the loss saved for its backward pass, if the loss is one of torch's and has no other term."""
    node: Any = getattr(root, "grad_fn", None)
    for _ in range(_MAX_STEPS_FROM_ROOT):
        if type(node).__name__ in _LOSSES:
            # Unpacking a tensor that has hooks could run a checkpointed block again.
            has_hooks = getattr(node._raw_saved_target, "unpack_hook", True) is not None
            return None if has_hooks or not node._saved_reduction else node._saved_target
        inputs = [each for each, _ in getattr(node, "next_functions", ()) if each is not None]
        node = inputs[0] if len(inputs) == 1 else None
    return None


class _Labels:
    def __init__(self) -> None:
        self._batches: list[list[int]] = []
        self._labels: dict[int, tuple[int, int]] = {}
        """For each sample, its label and the update that first had it."""
        self._counts: Counter[int] = Counter()
        self._again = self._changed = self._borrowed = self._since = self._unpaired = self._evaluations = 0
        self._evaluated: set[int] = set()
        self._is_varied: bool | None = None

    def on_training(self, each: passes.Pass) -> None:
        if self._is_varied is None and each.features:
            continuous, bits = hashes.variety(each.features[0])
            self._is_varied = continuous or bits >= _MIN_BITS
        # Samples from a small space repeat by chance, and may then have other labels.
        self._batches.append(each.samples if self._is_varied else [])

    def on_evaluation(self, each: passes.Pass) -> None:
        if tracker.updates < EARLY_UPDATES or all(tensor.is_cpu for tensor in each.features):
            self._evaluated.update(hashes.hash_rows([hashes.excerpt(tensor[:_ENOUGH]) for tensor in each.features]))
        self._evaluations += 1
        if self._evaluations > _MAX_EVALUATIONS:
            self.stop()

    def on_backward(self, roots: Any, _: Any) -> None:
        batches, self._batches = self._batches, []
        targets = _targets_of(roots[0] if isinstance(roots, (list, tuple)) and roots else roots)
        samples = batches[0] if len(batches) == 1 else []
        if not samples or not hashes.is_readable(targets) or targets.shape[:1] != (len(samples),) or targets.grad_fn:
            self._unpaired += 1
            if self._unpaired >= 3:
                self.stop()
            return
        labels = hashes.hash_rows([hashes.excerpt(targets)])
        # A model that ran on samples before they were trained on may be what labels them.
        is_model_labelled = any(each in self._evaluated and each not in self._labels for each in samples)
        if is_model_labelled or len(set(samples)) < 0.75 * len(samples):
            self.stop()
        # Labels that are dealt out evenly number the places in a batch, as in contrastive and few-shot learning.
        elif targets.is_floating_point() or len(set(Counter(labels).values())) > 1:
            self._compare(samples, labels)

    def _compare(self, samples: list[int], labels: list[int]) -> None:
        update = tracker.updates + 1
        for sample, label in zip(samples, labels):
            first, seen_at = self._labels.setdefault(sample, (label, update))
            if seen_at == update:
                self._counts[label] += 1
                continue
            self._again += 1
            self._changed += label != first
            self._borrowed += label != first and label in self._counts
            self._since = self._since or (update if label != first else 0)
        if self._again >= _ENOUGH:
            total = sum(self._counts.values())
            chance = 1 - sum((count / total) ** 2 for count in self._counts.values())
            fields = {"again": self._again, "changed": self._changed, "borrowed": self._borrowed, "chance": chance}
            send("LabelsCompared", update=self._since or update, source=sources.user_line(), **fields)
        if self._again >= _ENOUGH or len(self._labels) > _MAX_SAMPLES:
            self.stop()

    def forget(self) -> None:
        self._labels.clear()
        self._counts.clear()
        self._evaluated.clear()

    def stop(self) -> None:
        self.forget()
        passes.TRAINING.unsubscribe(self.on_training)
        reading.unsubscribe(self.on_evaluation, self.on_backward)


def attach() -> None:
    labels = _Labels()
    passes.TRAINING.subscribe(HOOK, labels.on_training)
    reading.subscribe(passes.EVALUATION, HOOK, labels.on_evaluation)
    passes.on_fresh_start(HOOK, labels.forget)
    reading.subscribe(loop_calls.BACKWARD, HOOK, labels.on_backward)
