"""Predictions, made in one way by training and by inference, and files that appear whole."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which becomes `path` only if the writing ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def predict(model: nn.Module, inputs: Tensor) -> Tensor:
    model.eval()
    with torch.no_grad():
        predictions: Tensor = model(inputs)
    return predictions.cpu()


def write_predictions(predictions: Tensor, path: Path) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps({"predictions": predictions.tolist()}))
