"""Sees an optimizer train layers whose dropout or batch norm is in eval mode."""

from __future__ import annotations

import linecache
import re
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import functional_calls, loop_calls, mode_layers, module_calls, sources
from ..hooks import Hook, send
from ..topics import Topic
from ..training import Update, tracker

HOOK = Hook("training mode", "modules")
EVAL_CALLED = Topic()
"""`()`, when the job calls `eval()` on a module."""
_SENTINELS, _MAX_EXAMINATIONS, _MAX_MODULES, _FIRST_CALLS = 16, 20, 256, 64
_SETS_MODE_BY_VALUE = re.compile(r"\.train\((?!\)|True\)|mode=True\))")
_EVALUATES = re.compile(r"eval|valid|test|predict|generate|sample")


@dataclass
class _EvalCall:
    module: Any
    source: str
    function: str
    passes: int
    """How many passes without gradients had been made by then."""


@dataclass
class _Trained:
    """What is known of the layers that one optimizer trains."""

    sentinels: list[Any] = field(default_factory=list)
    """Weak references to a few of the layers. Only a change in their modes calls for a closer look."""
    modes: list[Any] | None = None
    examinations: int = 0
    in_train_mode: set[int] = field(default_factory=set)
    suspect: Any = None
    """A weak reference to a part that was in eval mode at the last step. It is reported if it stays so for another."""
    fields: dict[str, Any] = field(default_factory=dict)


class _Watcher:
    def __init__(self) -> None:
        self._optimizers: dict[int, _Trained] = {}
        self._suspecting: list[_Trained] = []
        self._eval_calls: dict[int, _EvalCall] = {}
        self._called: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._calls = self._passes = 0

    def note_eval(self, module: Any, caller: str) -> None:
        if len(self._eval_calls) >= _MAX_MODULES:
            del self._eval_calls[next(iter(self._eval_calls))]
        self._eval_calls[id(module)] = _EvalCall(weakref.ref(module), sources.user_line(), caller, self._passes)
        EVAL_CALLED.publish()

    def on_call(self, call: module_calls.Call) -> None:
        if not torch.is_grad_enabled():
            self._passes += 1
            for each in self._suspecting:
                each.fields["has_reference"] |= type(mode_layers.unwrapped(call.module)) is type(each.suspect())
            return
        for each in self._suspecting:
            if getattr(each.suspect(), "training", True):
                # The pass is made in train mode, whatever the mode is at the step.
                each.fields["module"] = ""
        if self._calls < _FIRST_CALLS and not tracker.updates and tracker.has_optimizer:
            self._calls += 1
            self._called[id(call.module)] = call.module
            functional_calls.listen(HOOK, self._on_function)
            module_calls.LEFT.subscribe(HOOK, self._stop_listening)

    def _stop_listening(self, _: Any) -> None:
        functional_calls.stop_listening(self._on_function)
        module_calls.LEFT.unsubscribe(self._stop_listening)

    def _on_function(self, name: str, arguments: dict[str, Any]) -> None:
        if "dropout" in name and arguments.get("p"):
            module = mode_layers.running_module()
            if module is not None and arguments.get("training") == module.training:
                mode_layers.functional_dropout[id(module)] = module

    def on_step(self, update: Update) -> None:
        if update.optimizer is None or tracker.model is None:
            return
        trained = self._optimizers.get(id(update.optimizer))
        if trained is None:
            if len(self._optimizers) >= _MAX_EXAMINATIONS:
                return
            trained = self._optimizers[id(update.optimizer)] = _Trained()
        modes = [getattr(layer(), "training", None) for layer in trained.sentinels]
        if trained.suspect:
            if modes != trained.modes:
                trained.fields["module"] = ""
            send("TrainingMode", **trained.fields)
            trained.suspect = None
            self._suspecting = [each for each in self._suspecting if each.suspect]
        if modes != trained.modes and trained.examinations < _MAX_EXAMINATIONS:
            trained.examinations += 1
            self._examine(trained, update)

    def _examine(self, trained: _Trained, update: Update) -> None:
        model: Any = tracker.model
        held = (p for group in update.groups for p in group.parameters if p.requires_grad)
        stepped = {id(p) for p in held if model.managed or p.grad is not None}
        roots = [root for each in model.roots if (root := each()) is not None] or list(self._called.values())
        chains = [chain for root in roots for chain in _trained_layers([root], stepped, {})]
        layers = [chain[-1] for chain in chains]
        trained.sentinels = list(map(weakref.ref, layers[:: len(layers) // _SENTINELS + 1] + layers[-1:]))
        trained.modes = [layer().training for layer in trained.sentinels]
        parts: dict[int, tuple[list[Any], list[Any]]] = {}
        for chain in chains:
            depth = len(chain)
            while depth and not chain[depth - 1].training:
                depth -= 1
            # A layer that alone is in eval mode was frozen on purpose.
            if (
                depth < len(chain)
                and chain[depth]._modules
                and any(id(p) in stepped for p in chain[depth].parameters())
            ):
                parts.setdefault(id(chain[depth]), (chain[: depth + 1], []))[1].append(chain[-1])
        for chain, off in parts.values():
            if fields := self._describe(trained, chain, off, stepped):
                trained.suspect, trained.fields = weakref.ref(mode_layers.unwrapped(chain[-1])), fields
                self._suspecting.append(trained)
                break
        if trained.examinations == 1 and not trained.suspect:
            send("TrainingMode", update=tracker.updates, layers=mode_layers.describe(layers))
        trained.in_train_mode |= {id(layer) for layer in layers if layer.training}

    def _describe(self, trained: _Trained, chain: list[Any], off: list[Any], stepped: set[int]) -> dict[str, Any]:
        """Returns nothing for a part that is plainly meant to stay in eval mode."""
        part, layers = chain[-1], mode_layers.describe(off)
        whole = stepped <= set(map(id, part.parameters()))
        calls = (self._eval_calls.get(id(each)) for each in (part, *reversed(chain), *part.children()))
        call = next((each for each in calls if each and each.module() is not None), None)
        trained_before = any(id(layer) in trained.in_train_mode for layer in off)
        after_evaluation = bool(call and (call.passes < self._passes or _EVALUATES.search(call.function)))
        if call and call.function == "Module.train":
            return {}
        if not whole and mode_layers.DROPOUT not in layers and not (trained_before and after_evaluation):
            return {}
        return {
            "update": tracker.updates,
            "module": mode_layers.name_of(part, chain[0]),
            "source": call.source if call else sources.user_line(),
            "layers": layers,
            "whole": whole,
            "trained_before": trained_before,
            "after_evaluation": after_evaluation and not _sets_mode_by_value(),
            "has_reference": False,
        }


def _trained_layers(chain: list[Any], stepped: set[int], trains: dict[int, bool]) -> list[list[Any]]:
    """Each dropout or batch norm layer among parameters that mostly train, with the modules that lead to it."""
    module, found = chain[-1], []
    if mode_layers.kind_of(module):
        for owner in reversed(chain):
            if id(owner) not in trains and (held := [id(p) in stepped for p in owner.parameters()]):
                trains[id(owner)] = 2 * sum(held) >= len(held)
            if id(owner) in trains:
                found += [chain] * trains[id(owner)]
                break
    for child in module.children():
        if not any(child is each for each in chain):
            found += _trained_layers([*chain, child], stepped, trains)
    return found


def _sets_mode_by_value() -> bool:
    """A call such as `model.train(epoch < 5)` is not seen, because wrapping `train` would slow every step."""
    files = {frame.f_code.co_filename for frame in sources.user_frames()}
    return any(_SETS_MODE_BY_VALUE.search(line) for file in files for line in linecache.getlines(file))


_watcher = _Watcher()


def _eval(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not module_calls.is_in_compiled_code():
        code = sys._getframe(2).f_code
        overrides_train = code.co_name == "train" and code.co_varnames[:2] == ("self", "mode")
        HOOK.run(_watcher.note_eval, module, "Module.train" if overrides_train else code.co_name)
    return original(module, *args, **kwargs)


def attach() -> None:
    HOOK.wrap(torch, "nn.Module.eval", _eval)
    module_calls.ENTERED.subscribe(HOOK, _watcher.on_call)
    loop_calls.STEP.subscribe(HOOK, _watcher.on_step)
