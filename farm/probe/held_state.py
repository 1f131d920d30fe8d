"""Divides all that the process holds into named pieces of state, and gives each a digest that survives rounding."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from . import holders, tensors
from .holders import is_a, joined, words_of

_MAX_PIECES, _MAX_BUFFERS, _SAMPLE, _LARGEST_HALF = 64, 16, 1024, 6e4
_AVERAGE = words_of("ema emas swa shadow average averaged averaging avg polyak")
_FOLLOWER = _AVERAGE | words_of("teacher target momentum slow")
_LEARNED = words_of("running center centre centers centroids codebook queue bank prototypes")
_STATISTIC = words_of("mean var std variance")
_COUNTER = words_of("updates step steps count counter")


@dataclass
class Piece:
    kind: str
    """One of the kinds in the `Fingerprint` event."""
    values: list[Any] = field(default_factory=list)

    def digest(self) -> list[float]:
        """Its size, and checksums of a sample in float16 and in bfloat16. A checkpoint may be saved in either."""
        if not torch.is_tensor(self.values[0]):
            return [1, self.values[0], self.values[0]]
        samples = [tensors.sample(each, _SAMPLE).float() for each in self.values]
        sample = torch.cat([each.to(samples[0].device) for each in samples])
        half = torch.where(sample.abs() < _LARGEST_HALF, sample.half().float(), sample)
        size = sum(tensors.local(each).numel() for each in self.values)
        return [size, int(tensors.checksum(half)), int(tensors.checksum(sample.bfloat16().float()))]


class _Pieces:
    def __init__(self, trained: set[int]) -> None:
        self.named: dict[str, Piece] = {}
        self._trained = trained
        self._claimed: set[Any] = set()
        self._shapes: set[Any] = set()
        self._sizes: set[int] = set()

    def _add(self, name: str, kind: str, value: Any) -> None:
        if is_a(value, torch.Tensor):
            # A state dict, or a list of parameters, is only another name for a module's tensors.
            key = holders.is_readable(value) and (tensors.local(value).data_ptr(), value.numel())
            if not key or key in self._claimed:
                return
            self._claimed.add(key)
        if name in self.named or len(self.named) < _MAX_PIECES:
            piece = self.named.setdefault(name, Piece(kind))
            piece.kind = "weights" if kind == "weights" else piece.kind
            piece.values.append(value)

    def add_module(self, name: str, root: Any) -> None:
        modules = list(torch.nn.Module.named_modules(root))
        parameters = [
            (joined(name, path), each)
            for path, module in modules
            for key, each in module._parameters.items()
            # Keras keeps a dropout layer's seed in a parameter, but it is random state and no weight.
            if each is not None and not torch.nn.parameter.is_lazy(each) and "seed_generator_state" not in key
        ]
        self._shapes |= {each.shape for _, each in parameters}
        self._sizes.add(sum(each.numel() for _, each in parameters))
        is_mixed = len({each.requires_grad for _, each in parameters}) > 1
        averages = [joined(name, path) for path, module in modules if _AVERAGE & words_of(type(module).__name__)]
        for path, each in parameters:
            steps = path.removeprefix(name).split(".")
            depth = next((at + 1 for at, step in enumerate(steps) if _FOLLOWER & words_of(step)), 1)
            part = name + ".".join(steps[: max(depth, 1 + (is_mixed and not each.requires_grad))])
            is_average = _AVERAGE & words_of(part) or any(f"{path}.".startswith(f"{one}.") for one in averages)
            self._add(part, "weights" if id(each) in self._trained else "average" if is_average else "copy", each)
        own: list[str] = []
        for path, module in modules:
            for key, each in module._buffers.items():
                if each is not None and holders.is_batch_norm(module):
                    self._add(f"the batch norm statistics of {name}", "buffer", each)
                elif each is not None and not holders.is_scratch(key):
                    own.append(joined(name, path, key))
                    self._add(own[-1] if len(own) <= _MAX_BUFFERS else f"other buffers of {name}", "buffer", each)

    def add_object(self, name: str, value: Any, owner: Any) -> None:
        fields, words = holders.fields_of(value), words_of(name.rpartition(".")[2])
        is_average = bool(_AVERAGE & (words_of(name) | words_of(type(owner).__name__)))
        if "param_groups" in fields and isinstance(fields.get("state"), dict):
            for parameter in (each for group in fields["param_groups"] for each in group["params"]):
                entry = fields["state"].get(parameter)
                for key in sorted(entry, key=str) if isinstance(entry, dict) else ():
                    if is_a(entry[key], torch.Tensor) and key != "step":
                        self._add(name, "optimizer", entry[key])
        elif "num_bad_epochs" in fields and "optimizer" in fields:
            self._add(name, "plateau", torch.tensor([float(fields["best"]), fields["num_bad_epochs"]], device="cpu"))
        elif type(fields.get("last_epoch")) is int and "optimizer" in fields:
            self._add(name, "scheduler", fields["last_epoch"])
        elif "_growth_tracker" in fields and fields.get("_enabled"):
            self._add(name, "scaler", float(fields["_init_scale"] if fields["_scale"] is None else fields["_scale"]))
        elif type(value) is int:
            keeps_average = is_average or any("shadow" in key for key in holders.fields_of(owner))
            if keeps_average and owner is not None and _COUNTER & words:
                self._add(name, "counter", value)
        elif items := holders.items_of(value):
            self._add_copy(name, items, is_average)
        elif is_a(value, torch.Tensor) or type(value).__name__ == "ndarray":
            self._add_tensor(name, value, owner, is_average)

    def _add_copy(self, name: str, items: list[tuple[Any, Any]], is_average: bool) -> None:
        """A list or a dict of tensors is state if they have the shapes of a model's parameters."""
        values = [each for _, each in items if is_a(each, torch.Tensor) and holders.is_readable(each)]
        shapes = [each.shape for each in values if each.dim() and each.shape in self._shapes]
        if shapes and 2 * len(shapes) >= len(items) and (is_average or len(set(shapes)) > 1):
            for each in values:
                self._add(name, "average" if is_average else "copy", each)

    def _add_tensor(self, name: str, value: Any, owner: Any, is_average: bool) -> None:
        words = words_of(name.rpartition(".")[2])
        is_learned = bool(_LEARNED & words or (_STATISTIC & words and owner is not None))
        if not is_a(value, torch.Tensor):
            if is_learned and value.dtype.kind == "f" and 0 < value.size <= _SAMPLE * _SAMPLE:
                self._add(name, "statistic", torch.tensor(value.ravel()[:_SAMPLE].tolist(), device="cpu"))
        elif not holders.is_readable(value) or value.grad_fn is not None:
            return
        elif id(value) in self._trained:
            self._add(name, "weights", value)
        elif is_average and value.numel() > 1 and value.numel() in self._sizes:
            self._add(name, "average", value)
        elif is_learned and value.dim():
            self._add(name, "statistic", value)
        elif is_a(owner, torch.nn.Module):
            self._add(name, "attribute", value)


def find(trained: set[int]) -> dict[str, Piece]:
    """`trained` has the ids of the parameters that optimizers train."""
    found, pieces = holders.find(), _Pieces(trained)
    for name, value, _ in found:
        if is_a(value, torch.nn.Module) and "_modules" in holders.fields_of(value):
            pieces.add_module(name, value)
    for name, value, owner in found:
        if not is_a(value, torch.nn.Module):
            pieces.add_object(name, value, owner)
    return pieces.named
