"""Finds the parameters that go without a gradient by design: experts that are not picked, and unused heads."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from .dataflow import Dataflow
from .loads import loaded
from .models import Model

_LIBRARIES = ("transformers", "transformers_modules", "timm", "torchvision", "diffusers", "open_clip")
_HEAD = re.compile(r"fc|cls|heads?|head_dist|\w+_head|classifier|aux\w*|AuxLogits|fc_norm|\w+_projection")
# These stand in for masked inputs during pretraining only.
_MASK_TOKENS = ("mask_token", "masked_spec_embed")
# Shared experts see every token.
_EXPERTS = re.compile(r"(?!.*shared).*experts?_?", re.IGNORECASE)
_ROUTER = re.compile(r"(?<![a-z])(gate|gating|rout)", re.IGNORECASE)
_PER_TASK = re.compile(r"head|task|classifier|adapter|readout|domain", re.IGNORECASE)
_MAX_PASSES = 4


def _ids(part: Any) -> list[int]:
    return [id(part)] if torch.is_tensor(part) else [id(each) for each in torch.nn.Module.parameters(part)]


def _parts(module: Any) -> dict[str, Any]:
    return {name: part for name, part in {**module._parameters, **module._modules}.items() if part is not None}


class IdleParts:
    """Parameters are given by their ids. The model is searched only while some parameter has had no gradient."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._names = {id(each): name for name, each in model.named.items()}
        self._passes: list[Dataflow] = []
        self._wants_a_pass = False
        self.other_tasks: list[str] = []
        """After `explain`, the idle parameters of the heads in a list of which another head trains."""
        self._explained: tuple[object, dict[str, str], list[str]] = None, {}, []

    def _modules(self) -> Iterator[tuple[Any, bool]]:
        """Yields each module, and whether it is an outermost one."""
        for root in [reference() for reference in self._model.roots]:
            for module in () if root is None else root.modules():
                yield module, module is root

    def see_backward(self, roots: Any) -> None:
        """Reads the graph of a few passes, and only while some idle parameter is in a list that may be of experts."""
        if self._wants_a_pass and len(self._passes) < _MAX_PASSES:
            self._passes.append(Dataflow(roots))

    def explain(self, idle: set[int], unreached: set[int], intermittent: set[int]) -> tuple[dict[str, str], list[str]]:
        """Returns the names of the unpicked experts' parameters, each with its expert's, and of the unused heads'.

        `unreached` are the idle parameters whose gradient was never even computed, as opposed to being 0.
        """
        state = idle, unreached, intermittent, len(self._passes)
        if state != self._explained[0]:
            trained = {id(each) for each in self._model.trainable.values()} - idle
            unpicked: dict[str, str] = {}
            heads: set[int] = set()
            doubtful: set[str] = set()
            self.other_tasks = []
            for module, is_root in self._modules() if idle else ():
                for name, members in _sibling_groups(module):
                    if _PER_TASK.search(name) and any(trained.intersection(_ids(each)) for each in members):
                        waiting = (keys for keys in map(_ids, members) if trained.isdisjoint(keys))
                        self.other_tasks += [self._names[key] for keys in waiting for key in keys if key in unreached]
                    if not (unused := self._unpicked(members, idle, unreached, trained)):
                        continue
                    if _EXPERTS.fullmatch(name):
                        unpicked.update(unused)
                        continue
                    doubtful.update(unused)
                    if self._are_routed(module, members, trained, intermittent):
                        unpicked.update(unused)
                heads.update(unreached.intersection(_heads(module, is_root, trained)))
            self._wants_a_pass = bool(doubtful)
            self._explained = state, unpicked, sorted(self._names[key] for key in heads)
        return self._explained[1:]

    def _are_routed(self, module: Any, members: list[Any], trained: set[int], intermittent: set[int]) -> bool:
        """Experts work side by side, whereas each layer of a stack feeds the next."""
        used = [keys for keys in (trained.intersection(_ids(member)) for member in members) if keys]
        if {each.are_stacked(used) for each in self._passes} - {None} == {True}:
            return False
        # All the layers within an expert get their gradients only now and then.
        within_expert = any(re.search(r"experts\.\d", self._names[min(keys)]) for keys in used)
        is_picked = not within_expert and any(keys <= intermittent for keys in used)
        return is_picked or self._has_router(module, len(members), used)

    def _has_router(self, module: Any, count: int, used: list[set[int]]) -> bool:
        """True if a layer beside the members has one output for each, and weighs their outputs or is named for that."""
        for name, part in _parts(module).items() if count > 1 else ():
            scores: Any
            if torch.is_tensor(part):
                scores, fits = part, part.dim() == 2 and count in part.shape
            else:
                scores = next((each for each in reversed(list(part.parameters())) if each.dim() == 2), None)
                fits = scores is not None and scores.shape[0] == count
            if fits and (_ROUTER.search(name) or any(each.weighs(id(scores), used) for each in self._passes)):
                return True
        return False

    def _unpicked(self, experts: list[Any], idle: set[int], unreached: set[int], trained: set[int]) -> dict[str, str]:
        """A parameter is excused only if the same one trains in another expert, so a dead layer never is."""
        named = [{"": each} if torch.is_tensor(each) else dict(each.named_parameters()) for each in experts]
        training = {name for expert in named for name, each in expert.items() if id(each) in trained}
        # With one expert on each rank, its fellows cannot be seen from here.
        alone = len(experts) == 1 and torch.distributed.is_available() and torch.distributed.is_initialized()
        # A member that has run was picked, so what it left out was skipped.
        skipped = {key for keys in map(_ids, experts) if not trained.isdisjoint(keys) for key in keys} & unreached
        return {
            self._names[id(each)]: self._names[id(each)].removesuffix(f".{name}")
            for expert in named
            for name, each in expert.items()
            if id(each) in idle and id(each) not in skipped and (name in training or alone)
        }


def _sibling_groups(module: Any) -> Iterator[tuple[str, list[Any]]]:
    """Yields the lists that a module holds, and its parts that are numbered by name, such as `expert_0`."""
    containers = torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.ParameterList, torch.nn.ParameterDict
    numbered: dict[str, list[Any]] = {}
    for name, part in _parts(module).items():
        if isinstance(part, containers) or (name.endswith("experts") and not torch.is_tensor(part)):
            yield name, list(_parts(part).values())
        if stem := re.fullmatch(r"(\D+)\d+", name):
            numbered.setdefault(stem[1], []).append(part)
    yield from ((stem, members) for stem, members in numbered.items() if len(members) > 1)


def _heads(module: Any, is_root: bool, trained: set[int]) -> Iterator[int]:
    """Yields the parameters of a pretrained model's heads. A stack of layers is never a head."""
    from_library = type(module).__module__.partition(".")[0] in _LIBRARIES
    is_transformer = from_library and any(each.__name__ == "PreTrainedModel" for each in type(module).__mro__)
    # Any script may load its whole model from a checkpoint, but only a backbone is loaded as a part of one.
    is_backbone = is_transformer or (id(module) in loaded and not is_root)
    comes_last = True
    for name, part in reversed(_parts(module).items()):
        keys = _ids(part)
        comes_last = comes_last and trained.isdisjoint(keys)
        if torch.is_tensor(part):
            is_head = from_library and name in _MASK_TOKENS
        elif any(isinstance(each, torch.nn.ModuleList) for each in part.modules()):
            is_head = comes_last = False
        else:
            is_head = name == "pooler" or (is_backbone and comes_last)
            is_head = is_head or bool((from_library or is_backbone) and _HEAD.fullmatch(name))
        if is_head and trained.isdisjoint(keys):
            yield from keys
