"""Makes and writes predictions. Training and inference share this code, so their outputs can be compared."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` only if the block succeeds."""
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
    with atomic_write(path) as partial:
        partial.write_text(json.dumps({"predictions": predictions.tolist()}))
