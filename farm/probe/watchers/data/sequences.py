"""Compares a loss's targets with the tokens that the model read. Each tensor has a row for each sequence."""

from __future__ import annotations

from typing import Any

import torch

_MIN_TARGETS, _MIN_KINDS, _AGREEMENT = 12, 4, 0.97
_MIN_RUN = 3


def offsets(tokens: Any, targets: Any, counted: Any, start: int) -> list[int]:
    """The distances from each logit's position to the token that its target equals. Periodic text has several."""
    found = []
    for offset in (1, 0, 2, 3, -1):
        shift = start + offset
        low, high = max(-shift, 0), min(targets.shape[1], tokens.shape[1] - shift)
        if high <= low:
            continue
        mask = counted[:, low:high]
        wanted, read = targets[:, low:high][mask], tokens[:, low + shift : high + shift][mask]
        if len(wanted) < _MIN_TARGETS or len(wanted.unique()) < _MIN_KINDS:
            continue
        # Where one token fills most positions, as padding does, any offset would agree.
        rare = wanted != wanted.mode().values
        if float((wanted == read)[rare].float().mean()) >= _AGREEMENT and int(rare.sum()) >= _MIN_TARGETS // 2:
            found.append(offset)
    return found


def trailing(tokens: Any, pad: int) -> Any:
    """Marks the run of `pad` that ends each row."""
    return (tokens == pad).flip(1).long().cumprod(1).flip(1).bool()


def find_padding(tokens: Any, declared: int | None, others: list[Any]) -> Any:
    """Marks the padding that ends the rows, or else that begins them. None if there is none."""
    # The pad id may also begin each text, so on the left it takes a run of them.
    for dims, run in (((), 1), ((1,), _MIN_RUN)):
        rows, pad = tokens.flip(dims), declared
        if pad is None or not bool((rows[:, -run:] == pad).all(1).any()):
            pad = guess_pad(rows, [each.flip(dims) for each in others])
        if pad is not None:
            return trailing(rows, pad).flip(dims)
    return None


def guess_pad(tokens: Any, others: list[Any]) -> int | None:
    """The id that fills the ends of rows to different lengths, and is found nowhere else."""
    if len(tokens.unique()) <= _MIN_KINDS:
        return None
    pad = int(tokens[:, -1].mode().values)
    lengths = trailing(tokens, pad).sum(1)
    if int(lengths.max()) < _MIN_RUN or len(lengths.unique()) < 3:
        return None
    # A decoder may begin with its pad id. A table of positions or segments has the same columns in most rows.
    texts = [each for each in others if len(each.unique(dim=0)) > len(each) // 2 and len(each.unique()) > _MIN_KINDS]
    return None if any(((each == pad) & ~trailing(each, pad))[:, 1:].any() for each in [tokens, *texts]) else pad


def counted_padding(padded: Any, targets: Any, counted: Any, start: int) -> int:
    """How many counted targets lie inside padding. Its edges may stand for the start or the end of the text."""
    edge = torch.ones_like(padded[:, :1])
    inside = padded & torch.cat([edge, padded[:, :-1]], 1) & torch.cat([padded[:, 1:], edge], 1)
    inside = inside[:, start : start + targets.shape[1]]
    if start < 0 or inside.shape != targets.shape:
        return 0
    labels = targets[inside & counted]
    # Targets that vary there belong to another sequence, as a translation does.
    return len(labels) if len(labels) and float((labels == labels.mode().values).float().mean()) >= 0.9 else 0
