"""Finds the layers that act differently in train mode and in eval mode, and names modules as the script does."""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from . import sources

DROPOUT, BATCH_NORM = "dropout", "batch norm"
_RATE = re.compile(r"(dropout|pdrop|drop_?(path|prob|rate|ratio|p))(_?(p|prob|rate|ratio))?$|^p_?drop|_drop$")
_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module")
functional_dropout: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The modules that were seen to call `F.dropout`, by their ids."""


def kind_of(layer: Any) -> str:
    """Returns DROPOUT, BATCH_NORM or an empty string."""
    settings = vars(layer)
    if settings.get("track_running_stats"):
        return BATCH_NORM
    if isinstance(layer, torch.nn.RNNBase):
        return DROPOUT if layer.dropout and layer.num_layers > 1 else ""
    # Keras passes the mode as an argument, and ignores torch's flag.
    if "_trainable_variables" in settings:
        return ""
    is_dropout = re.search("Drop|StochasticDepth", type(layer).__name__)
    rates = (name for name, value in settings.items() if type(value) is float and 0 < value < 1)
    return DROPOUT if id(layer) in functional_dropout or any(is_dropout or _RATE.search(each) for each in rates) else ""


def describe(layers: Iterable[Any]) -> str:
    return " and ".join(sorted(set(map(kind_of, layers)), reverse=True))


def unwrapped(module: Any) -> Any:
    """A wrapper such as DDP keeps its own mode when the script sets that of the model inside it."""
    # TorchScript's table of modules cannot be iterated, only its keys.
    while len(module._modules) == 1 and (name := next(iter(module._modules.keys()))) in _WRAPPED:
        module = module._modules[name]
    return module


def running_module() -> Any:
    """The innermost module that is being called, or None."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_wrapped_call_impl":
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def name_of(module: Any, root: Any = None) -> str:
    """The script's variable that holds the module or its root, followed by the path from there."""
    root = module if root is None else root
    held = [(name, each) for name, each in sources.user_variables().items() if issubclass(type(each), torch.nn.Module)]
    # The largest holder gives the name that means most, since a loop's variable may hold a single layer.
    found = [
        (name, path)
        for name, holder in held
        for path, each in torch.nn.Module.named_modules(holder)
        if each is module and not name.startswith("_")
    ]
    path = next((path for path, each in root.named_modules() if each is module), f"{type(module).__name__}()")
    name, path = max(found, key=lambda each: len(_steps(each[1])), default=(type(unwrapped(root)).__name__, path))
    return ".".join([name, *_steps(path)])


def _steps(path: str) -> list[str]:
    return [step for step in path.split(".") if step and step not in _WRAPPED]


def source_of(module: Any) -> str:
    """Where the module's `forward` is, if that is in the user's code, and otherwise the user's line that led here."""
    code = forward_code(type(module))
    if code is None or not sources.is_users(code.co_filename):
        return sources.user_line()
    return f"{sources.short_path(code.co_filename)}:{code.co_firstlineno}"


def forward_code(kind: type) -> Any:
    function = getattr(kind, "forward", None)
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__  # type: ignore[union-attr]
    return getattr(function, "__code__", None)


def generator_states() -> list[Any]:
    """The CPU's generator and then the GPU's. Both states are kept on the host, so reading them does not wait."""
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def has_drawn(since: list[Any]) -> bool:
    return not all(map(torch.equal, since, generator_states()))


class RepeatedInput:
    """Recognises Monte Carlo dropout, which runs a model on one input again and again."""

    def __init__(self, call: Any) -> None:
        # While the input is held, no other batch can be given its memory.
        self._input, self._repeats = _first_tensor(call), 0

    @property
    def found(self) -> bool:
        return self._repeats >= 2

    @property
    def is_open(self) -> bool:
        return self._input is not None

    def see(self, call: Any) -> None:
        then, now = self._input, _first_tensor(call) if self.is_open else None
        same = now is not None and (now.data_ptr(), now.shape) == (then.data_ptr(), then.shape)
        self._repeats += same
        if self.found or not same:
            self.close()

    def close(self) -> None:
        self._input = None


def _first_tensor(call: Any) -> Any:
    given = (*call.args, *call.kwargs.values())
    return next((each.detach() for each in given if type(each) is torch.Tensor and each.layout is torch.strided), None)
