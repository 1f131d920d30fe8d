"""Gathers the evidence for the `data` check. Samples are only hashed, and no sample's own hash leaves the process."""

from . import batches, broadcasts, epochs, labels, overlap, passes, reading, targets, workers


def attach() -> None:
    for part in (reading, passes, batches, epochs, workers, targets, broadcasts, labels, overlap):
        part.HOOK.run(part.attach)
