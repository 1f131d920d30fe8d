"""Sees passes that train nothing and yet run in train mode, with what shows whether they are evaluations."""

from __future__ import annotations

import atexit
import linecache
import re
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from .. import functional_calls, loop_calls, mode_layers, module_calls, sources
from ..hooks import Hook, send
from ..training import tracker
from .training_mode import EVAL_CALLED

HOOK = Hook("evaluation mode", "modules")
_MAX_SITES, _FIRST_BACKWARDS, _NEAR_LINES, _MAX_FUNCTIONS = 32, 4, 3, 2000
_LOSS = re.compile(r"_loss$|cross_entropy|kl_div")
_EVALUATING_FUNCTION = re.compile(r"(?!.*train)(.*_)?(eval\w*|val|valid\w*|test\w*|estimate_loss|accuracy)(_|$)")
_ACCURACY = re.compile(r"(?<![a-z])(acc|accuracy|correct)(?![a-z]).*(==|\.eq\()|accuracy\w*\(", re.I)
_DATA = r"loss(es)?|acc\w*|err\w*|\w*loader|dl|ds|\w*set|data|batch\w*|[xy]s?|inputs?|images|labels|targets|tokens|idx"
_HELD_OUT = re.compile(
    rf"\b((val|valid|validation|test|eval)_?({_DATA})|({_DATA})_(val|valid|test|eval)|(held|hold)_?out\w*)\b", re.I
)


@dataclass
class _Site:
    """The first calls that one line of the user's code made to one module."""

    module: Any
    moment: tuple[int, int]
    fields: dict[str, Any]
    functions: set[Any]
    """The code of the calling functions whose names speak of evaluation."""
    repeats: mode_layers.RepeatedInput
    generators: list[Any]
    with_gradients: bool
    counts_hits: bool
    """True if the lines at the call compute an accuracy."""


class _Watcher:
    def __init__(self) -> None:
        self._layers: dict[int, tuple[Any, list[Any]]] = {}
        self._known: set[tuple[int, str]] = set()
        self._open: dict[tuple[int, str], _Site] = {}
        self._running: tuple[int, str] | None = None
        self._scoring: _Site | None = None
        self._training_functions: set[Any] = set()
        self._backwards = self._passes = self._usual_passes = self._functions = 0
        self._latest: Any = None
        self._used_eval_mode = self._sent_extra_passes = False

    def _active_layers(self, module: Any) -> list[Any]:
        key = id(module)
        if key not in self._layers:
            layers = [weakref.ref(each) for each in module.modules() if mode_layers.kind_of(each)]
            self._layers[key] = weakref.ref(module, lambda _: self._layers.pop(key, None)), layers
        return [layer for each in self._layers[key][1] if (layer := each()) is not None and layer.training]

    def on_call(self, call: module_calls.Call) -> None:
        module, with_gradients = call.module, torch.is_grad_enabled()
        if with_gradients and self._scoring:
            self._stop_scoring()
        if not mode_layers.unwrapped(module).training:
            self._on_eval_pass(module)
        elif with_gradients and self._backwards:
            if module._modules:
                self._passes, self._latest = self._passes + 1, weakref.ref(module)
        elif layers := self._active_layers(module):
            key = id(module), sources.user_line()
            if site := self._open.get(key):
                site.fields["recurring"] |= site.moment != (tracker.updates, self._backwards)
                site.repeats.see(call)
            elif key not in self._known and len(self._known) < _MAX_SITES:
                self._known.add(key)
                self._open[key], self._running = self._new_site(call, layers, key[1]), key
                module_calls.LEFT.subscribe(HOOK, self._on_return)

    def _new_site(self, call: module_calls.Call, layers: list[Any], source: str) -> _Site:
        frames = list(sources.user_frames())
        fields = {"update": tracker.updates, "module": mode_layers.name_of(call.module), "source": source}
        fields |= {"layers": mode_layers.describe(layers), "scored": False, "recurring": False}
        lines = [line for frame in frames[:2] for line in _block_around(frame)]
        fields["named"] = any(map(_HELD_OUT.search, lines))
        functions = {frame.f_code for frame in frames if _EVALUATING_FUNCTION.match(frame.f_code.co_name)}
        return _Site(
            weakref.ref(call.module),
            (tracker.updates, self._backwards),
            fields,
            functions,
            mode_layers.RepeatedInput(call),
            mode_layers.generator_states(),
            torch.is_grad_enabled(),
            any(map(_ACCURACY.search, lines)) and not torch.is_grad_enabled(),
        )

    def _on_return(self, _: Any) -> None:
        module_calls.LEFT.unsubscribe(self._on_return)
        key, self._running = self._running, None
        if key is None or key not in self._open:
            return
        site = self._open[key]
        if not mode_layers.has_drawn(site.generators):
            if mode_layers.BATCH_NORM not in site.fields["layers"]:
                del self._open[key]
                return
            site.fields["layers"] = mode_layers.BATCH_NORM
        if not site.with_gradients:
            self._scoring, self._functions = site, 0
            functional_calls.listen(HOOK, self._on_function)

    def _on_function(self, name: str, arguments: dict[str, Any]) -> None:
        self._functions += 1
        # A loss for each sample is how hard examples are mined.
        is_score = _LOSS.search(name) and arguments.get("reduction") != "none"
        if is_score and self._scoring and not getattr(arguments.get("input"), "requires_grad", True):
            self._scoring.fields["scored"] = True
        if is_score or self._functions > _MAX_FUNCTIONS:
            self._stop_scoring()

    def _stop_scoring(self) -> None:
        self._scoring = None
        functional_calls.stop_listening(self._on_function)

    def _on_eval_pass(self, module: Any) -> None:
        if self._scoring:
            self._stop_scoring()
        if not self._used_eval_mode and not torch.is_grad_enabled():
            self._note_eval_mode()
        for key, site in list(self._open.items()):
            # Passes in train mode just before those in eval mode renew the batch norms' statistics.
            if site.moment[1] == self._backwards and not site.fields["scored"] and _overlap(site.module(), module):
                del self._open[key]

    def on_eval(self) -> None:
        if self._backwards and not self._used_eval_mode:
            self._note_eval_mode()

    def _note_eval_mode(self) -> None:
        self._used_eval_mode = True
        send("EvalModeUsed", update=tracker.updates)

    def on_backward(self, *_: Any) -> None:
        self._backwards += 1
        if self._backwards <= _FIRST_BACKWARDS:
            self._training_functions |= {frame.f_code for frame in sources.user_frames()}
            self._usual_passes = max(self._usual_passes, self._passes)
        elif self._passes > self._usual_passes:
            self._send_extra_passes()
        self._passes = 0
        if self._scoring:
            self._stop_scoring()
        for key, site in list(self._open.items()):
            site.repeats.close()
            if site.with_gradients:
                del self._open[key]
                self._known.discard(key)
            elif tracker.updates >= site.moment[0] + 2:
                self._send(self._open.pop(key))

    def _send_extra_passes(self) -> None:
        """An evaluation that forgets `eval()` may forget `no_grad` too."""
        module = self._latest and self._latest()
        if module is None or self._sent_extra_passes or self._used_eval_mode:
            return
        self._sent_extra_passes = True
        if layers := self._active_layers(module):
            name = mode_layers.name_of(module)
            send("TrainModePass", update=tracker.updates, module=name, layers=mode_layers.describe(layers))

    def _send(self, site: _Site) -> None:
        site.fields["named"] |= bool(site.functions - self._training_functions)
        site.fields["scored"] |= site.counts_hits
        if not site.repeats.found:
            send("TrainModePass", trains=bool(self._backwards), **site.fields)

    def at_exit(self) -> None:
        for site in self._open.values():
            # A pass that only builds or calibrates a model is followed by `eval()`.
            if getattr(site.module(), "training", True) or site.fields["scored"]:
                self._send(site)
        if self._passes:
            self._send_extra_passes()


def _overlap(one: Any, other: Any) -> bool:
    pairs = ((one, other), (other, one)) if one is not None else ()
    return any(each is inner for outer, inner in pairs for each in outer.modules())


def _block_around(frame: Any) -> list[str]:
    """The frame's line, the loops that hold it, and the next lines of its block, all without comments."""
    lines = [line.partition("#")[0].rstrip() for line in linecache.getlines(frame.f_code.co_filename)]
    at = (frame.f_lineno or 0) - 1
    if not 0 <= at < len(lines):
        return []
    block, depth = [lines[at]], _indent(lines[at])
    for line in lines[at + 1 : at + 1 + _NEAR_LINES]:
        if _indent(line) != depth or line.lstrip().startswith(("if ", "for ", "with ")):
            break
        block.append(line)
    for line in reversed(lines[max(at - 2 * _NEAR_LINES, 0) : at]):
        if line and _indent(line) < depth:
            depth = _indent(line)
            block += [line] * line.lstrip().startswith("for ")
    return block


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def attach() -> None:
    watcher = _Watcher()
    module_calls.ENTERED.subscribe(HOOK, watcher.on_call)
    loop_calls.BACKWARD.subscribe(HOOK, watcher.on_backward)
    EVAL_CALLED.subscribe(HOOK, watcher.on_eval)
    atexit.register(HOOK.run, watcher.at_exit)
