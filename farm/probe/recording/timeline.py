"""Records one update as a list of what happened in it: batches, module calls, losses, gradients and steps."""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch

from .. import module_calls, sources, tensors
from ..module_calls import Call
from ..training import Update
from . import code, settings
from .model_tree import ModelTree, unwrap, wrapped_by
from .operators import OperatorOwners
from .summaries import Summaries, describe_samples, plain, share_ignored, tensors_in

Item = dict[str, Any]
_LOSS = re.compile(r".*_loss|.*cross_entropy.*|kl_div")
# An update with many micro-batches is recorded in detail for the first few only.
_MAX_CALLS, _MAX_PASSES, _MAX_DETAILED_PASSES, _MAX_UNTRAINED_PASSES = 2000, 64, 2, 4
_MAX_BATCHES, _MAX_LOSSES, _MAX_FUNCTIONS, _MAX_LOOP_CALLS, _MAX_STEPS = 16, 64, 16, 512, 8
_SAMPLE = 1024


def _argument_names(kind: type) -> tuple[str, ...]:
    function = inspect.unwrap(getattr(kind, "forward", None) or _argument_names)
    own = getattr(function, "__code__", None)
    return tuple(own.co_varnames[1 : own.co_argcount]) if own else ()


def _arguments(call: Call) -> dict[str, Any]:
    names = _argument_names(type(unwrap(call.module)))
    return {names[n] if n < len(names) else str(n): each for n, each in enumerate(call.args)} | call.kwargs


class Timeline:
    def __init__(self, tree: ModelTree, each_module: bool, each_parameter: bool) -> None:
        """Without these two it keeps only the outermost calls, and only the norm of the gradients."""
        self._tree, self._each_module, self._each_parameter = tree, each_module, each_parameter
        self.summaries = Summaries()
        self.items: list[Item] = []
        self.trains = False
        """True once a module has run with gradients, or a backward pass has."""
        self._looks_inside = False
        """Another part of the probe may look inside a call that is not to be recorded in detail."""
        self._open: list[Item | None] = []
        self._called: dict[int, Any] = {}
        self._counts: dict[str, int] = {}
        self._detailed: dict[int, int] = {}
        self._script: Item = {}
        """What the script's own code has run since the last backward pass."""
        self._operators = OperatorOwners() if each_module else None
        self._unused: list[Item] = []
        """The batches that no training pass has followed yet."""
        self._gradients: Item | None = None
        self._stepping: tuple[Item, dict[str, Any]] | None = None

    def _has_room(self, what: str, limit: int) -> bool:
        self._counts[what] = self._counts.get(what, 0) + 1
        return self._counts[what] <= limit

    def see_batch(self, iterator: Any, batch: Any) -> None:
        if self._unused and self._unused[-1]["loader"] is not iterator and self._counts.get("untrained"):
            # Only passes without gradients followed the other loader's batches, so those were an evaluation.
            evaluation = next(place for place, each in enumerate(self.items) if each is self._unused[0])
            self.items[evaluation:] = [each for each in self.items[evaluation:] if each["is"] not in ("batch", "call")]
            self._unused, self._counts["untrained"] = [], 0
        if len(self._unused) < _MAX_BATCHES and self._counts.get("batches", 0) < _MAX_BATCHES:
            fields = self.summaries.add_all(batch, private=True)
            samples = {name: describe_samples(each) for name, each in tensors_in(batch) if name in fields}
            self._unused.append({"is": "batch", "loader": iterator, "tensors": fields, "samples": samples})
            self.items.append(self._unused[-1])

    def _note_training(self) -> None:
        self.trains = True
        self._counts["batches"] = self._counts.get("batches", 0) + len(self._unused)
        for item in self._unused:
            if self._has_room("loaders", 1):
                item["code"] = code.functions_of_loader(item["loader"]._dataset, item["loader"]._collate_fn)
            item["loader"] = settings.settings_of_loader(item["loader"])
        self._unused, self._counts["untrained"] = [], 0

    def enter(self, call: Call) -> None:
        self._looks_inside = False
        trains, key = torch.is_grad_enabled(), id(unwrap(call.module))
        if not self._has_room(*(("passes", _MAX_PASSES) if trains else ("untrained", _MAX_UNTRAINED_PASSES))):
            self._open.append(None)
            return
        self._called[id(call.module)] = call.module
        item = self._begin(call, private=True)
        item.update(autocast=settings.autocast(), random=settings.random_state(), line=sources.user_line())
        if (frame := next(sources.user_frames(), None)) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            item["caller"] = code.span_of(frame.f_code)
        arguments = _arguments(call)
        item["samples"] = {name: describe_samples(each) for name, each in list(tensors_in(arguments))[:2]}
        if not trains:
            item["untrained"] = True
            return
        self._note_training()
        self._detailed[key] = self._detailed.get(key, 0) + 1
        is_small = self._counts.get("calls", 0) < _MAX_CALLS // 8
        self._looks_inside = self._each_module and self._detailed[key] <= (_MAX_DETAILED_PASSES if is_small else 1)
        if self._looks_inside:
            module_calls.look_inside()

    def enter_inner(self, call: Call) -> None:
        if self._looks_inside and self._open and self._open[-1] is not None and self._has_room("calls", _MAX_CALLS):
            self._begin(call, private=False)
        else:
            self._open.append(None)

    def _begin(self, call: Call, private: bool) -> Item:
        module = unwrap(call.module)
        self._tree.see(module)
        arguments = _arguments(call)
        item = {"is": "call", "module": module, "depth": len(self._open)}
        item["in"] = self.summaries.add_all(arguments, private)
        if flags := {name: each for name, each in arguments.items() if each is True or each is False}:
            item["flags"] = flags
        if not module.training:
            item["eval"] = True
        self._open.append(item)
        if self._operators:
            self._operators.hand_over(item)
        return item

    def leave(self, call: Call) -> None:
        item = self._open.pop() if self._open else None
        if item is None:
            return
        if self._operators:
            self._operators.hand_over(self._open[-1] if self._open else None)
        last = self.items[-1] if self.items else {}
        if wrapped_by(call.module) is not None:
            item["wrapper"] = type(call.module).__name__
            if last.get("module") is item["module"] and last["depth"] > item["depth"]:
                # A wrapper's call and the wrapped module's are one, so that adding a wrapper changes nothing.
                last.update({key: each for key, each in item.items() if key not in last or key == "depth"})
                return
        item["out"] = self.summaries.add_all(call.output)
        self.items.append(item)

    def see_function(self, name: str, arguments: dict[str, Any]) -> None:
        owner = self._open[-1] if self._open else self._script
        if not torch.is_grad_enabled():
            return
        given = {key: each for key, each in arguments.items() if isinstance(each, torch.Tensor)}
        if _LOSS.fullmatch(name):
            if self._has_room("losses", _MAX_LOSSES):
                self._see_loss(name, arguments, given)
        elif owner is not None and not (self._open and self._is_opaque(owner)):
            options = settings.plain_settings(arguments) | {key: "a tensor" for key in given if "mask" in key}
            if len(functions := owner.setdefault("functions", [])) < _MAX_FUNCTIONS:
                functions.append([name, options, sources.user_line()])

    def _is_opaque(self, owner: Item) -> bool:
        """Settings say all there is to say of torch's own modules. And unseen parts' calls are not the owner's."""
        return code.is_torchs(type(owner["module"])) or not self._looks_inside

    def _see_loss(self, name: str, arguments: dict[str, Any], given: dict[str, Any]) -> None:
        options = settings.plain_settings(arguments) | {key: "a tensor" for key in given if "weight" in key}
        summaries = {key: self.summaries.add(each, private=not each.requires_grad) for key, each in given.items()}
        item: Item = {"is": "loss", "name": name, "options": options, "tensors": summaries}
        item["line"] = sources.user_line()
        if "target" in given and isinstance(arguments.get("ignore_index"), int):
            item.update(share_ignored(given["target"], arguments["ignore_index"]))
        self.items.append(item)

    def see_backward(self, roots: Any, loss: Any) -> None:
        self._note_training()
        if self._has_room("loop", _MAX_LOOP_CALLS):
            item, self._script = {"is": "backward", "loss": loss, "line": sources.user_line(), **self._script}, {}
            self.items.append(item)
            if self._operators and self._has_room("graphs", _MAX_DETAILED_PASSES):
                for owner, counted in self._operators.count(roots):
                    if owner is None or not code.is_torchs(type(owner["module"])):
                        (item if owner is None else owner)["operators"] = counted
        self._gradients = {"is": "gradients", "tensors": {}}

    def see_loop_call(self, name: str, **options: Any) -> None:
        if self._has_room("loop", _MAX_LOOP_CALLS):
            self.items.append({"is": "loop", "name": name, "options": options, "line": sources.user_line()})

    def see_gradient(self, key: str, gradient: Any) -> None:
        """For an engine that takes gradients away from their parameters."""
        if self._gradients and self._each_parameter and key not in self._gradients["tensors"]:
            self._gradients["tensors"][key] = self.summaries.add(gradient)

    def see_gradients(self) -> None:
        """Call this before anything changes the gradients that the backward passes have left."""
        item, self._gradients = self._gradients, None
        if item and self._has_room("gradients", _MAX_STEPS):
            given = {key: each.grad for key, each in self._tree.parameters.items() if each.grad is not None}
            if self._each_parameter and not item["tensors"]:
                item["tensors"] = {key: self.summaries.add(each) for key, each in given.items()}
            if given and not self._each_parameter:
                item["norm"] = tensors.norm(list(given.values()))
            self.items.append(item)

    def before_step(self, update: Update, described: Item) -> None:
        # Gradients that were seen before they were clipped or unscaled are measured again.
        norm = update.gradient_norm() if self._gradients is None else None
        self.see_gradients()
        if not self._has_room("steps", _MAX_STEPS):
            return
        members = [[self._tree.keys.get(id(each), "") for each in group.parameters] for group in update.groups]
        item = {"is": "step", "line": sources.user_line(), "norm": norm, **described}
        item["members"] = members
        item |= {} if update.loss_scale is None else {"loss_scale": update.loss_scale}
        own = (
            {key: self._tree.parameters[key] for keys in members for key in keys if key} if self._each_parameter else {}
        )
        samples = {key: sample.clone() for key, each in own.items() if (sample := _sample(each)) is not None}
        self.items.append(item)
        self._stepping = item, samples

    def after_step(self, update: Update) -> None:
        if self._stepping is None:
            return
        (item, samples), self._stepping = self._stepping, None
        parameters = self._tree.parameters
        moves = {key: now - before for key, before in samples.items() if (now := _sample(parameters[key])) is not None}
        item["moves"] = {key: self.summaries.add(each, private=True) for key, each in moves.items()}
        weights = (plain(each) for group in update.groups for each in group.parameters)
        item["weights"] = sum(int(tensors.checksum(each)) for each in weights if each is not None)

    def called(self) -> list[Any]:
        """The outermost modules that have run."""
        return list(self._called.values())

    def read(self, trained: set[int]) -> dict[str, Any]:
        """Waits for the device. `trained` has the ids of the parameters that optimizers hold."""
        items = []
        for item in (dict(each) for each in self.items if not any(each is unused for unused in self._unused)):
            if item["is"] == "call":
                # A model that runs without gradients and is also trained is being evaluated.
                if item.get("untrained") and any(id(each) in trained for each in item["module"].parameters()):
                    continue
                item["module"] = self._tree.number_of(item["module"])
                if item["module"] is None:
                    continue
            for key in ("loss", "norm", "loss_scale"):
                if item.get(key) is not None:
                    item[key] = settings.plain_value(float(item[key]))
            items.append(item)
        return {"detail": self._each_module, "timeline": items, "tensors": self.summaries.read()}


def _sample(parameter: Any) -> Any:
    values = plain(parameter)
    if values is None or not values.is_floating_point():
        return None
    return tensors.sample(values, _SAMPLE).float()
