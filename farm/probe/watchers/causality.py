"""Sees a model that is trained to predict the next token, and whether it can see that token."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import functional_calls, loop_calls, mode_layers, module_calls, sensitivity, sources, time_mixing
from ..hooks import Hook, send
from ..time_mixing import Mixer
from ..training import tracker

HOOK = Hook("causality", "modules")
_MAX_CALLS, _MAX_RECORDS, _MIN_POSITIONS = 256, 20_000, 8
# Padding on the left lets a few positions see everything, and a prefix that the loss masks lets many.
_SOME, _ALL = 0.3, 0.9
_NOT_SELF_ATTENTION = re.compile(r"cross|multihead_attn|enc|memory|src|source", re.I)
_ROUTED = re.compile(r"expert|moe|router", re.I)
_LATENT = re.compile(r"log_?v|posterior|(^|[._])mu$")
_sequence_number = torch._C._autograd._get_sequence_nr


class _Pass:
    """All calls up to the first backward pass. It is examined when a loss is computed."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self.calls = 0
        self._generators = mode_layers.generator_states()
        self._stack: list[Any] = []
        self._roots: list[Any] = []
        self._given: list[Any] = []
        self._lookups: list[tuple[int, Any]] = []
        self._mixers: list[Mixer] = []
        self._places: list[tuple[int, Any, str]] = []
        """Which module was running from each of autograd's sequence numbers on, and the line if it is known."""
        self._losses = self._order = 0

    def begin(self, call: module_calls.Call) -> None:
        self.calls += 1
        self._roots.append(call.module)
        if next(call.module.parameters(), None) is not None:
            self._given += [each for each in _leaves([call.args, call.kwargs]) if _is_input(each)]
        module_calls.look_inside()
        self.enter(call)

    def enter(self, call: module_calls.Call) -> None:
        self._stack.append(call.module)
        self._note_place()

    def leave(self, call: module_calls.Call) -> None:
        if self._stack and self._stack[-1] is call.module:
            if self._lookups:
                self._add(time_mixing.of_module(call.module, call.args[0] if call.args else None, call.output))
            self._stack.pop()
            self._note_place()

    def _note_place(self, source: str = "") -> None:
        if self._lookups and len(self._places) < _MAX_RECORDS:
            self._places.append((_sequence_number(), self._stack[-1] if self._stack else None, source))

    def _add(self, mixer: Mixer | None) -> None:
        if mixer and len(self._mixers) < _MAX_RECORDS:
            mixer.order, mixer.source = _sequence_number(), sources.user_line()
            mixer.module = self._stack[-1] if self._stack else None
            self._mixers.append(mixer)

    def on_function(self, name: str, arguments: dict[str, Any]) -> None:
        if name == "embedding" and type(arguments["input"]) is torch.Tensor and not arguments["input"].is_meta:
            if len(self._lookups) < _MAX_CALLS and not arguments["input"].is_nested:
                self._lookups.append((_sequence_number(), arguments["input"]))
        elif not self._lookups:
            return
        elif name == "scaled_dot_product_attention":
            self._add(time_mixing.of_attention(arguments))
        elif name == "softmax":
            self._note_place(sources.user_line())
        elif name in ("cross_entropy", "nll_loss") and arguments["input"].requires_grad:
            self._losses += 1
            if not self.fields:
                self._examine(arguments)
            elif self.fields.get("leak") == "bidirectional":
                # A second loss may train the backward direction to predict the previous token, as ELMo's does.
                self.fields = {"layers": self.fields["layers"]}

    def _examine(self, loss: dict[str, Any]) -> None:
        pairs = (
            (order, tokens, _align(tokens, loss["target"], loss["ignore_index"])) for order, tokens in self._lookups
        )
        matches = [(order, tokens, *found) for order, tokens, found in pairs if found]
        if not matches:
            return
        order, tokens, counted, time_first = matches[-1]
        length = counted.shape[1] + 1
        for mixer in time_mixing.of_softmaxes(loss["input"], length):
            mixer.module, mixer.source = self._place_of(mixer.order)
            self._mixers.append(mixer)
        mixers = sorted(
            (m for m in self._mixers if m.order >= order and m.length in (0, length)), key=lambda m: m.order
        )
        # Another sequence, or an image, may be read in both directions by an encoder or by cross-attention.
        others = [each for _, each in self._lookups if not _is_same(each, tokens) and _varies(each, time_first)]
        others += [each for each in self._given if not _belongs_to(each, tokens)]
        masks_itself = loss["reduction"] == "none"
        self.fields = {"layers": len(mixers)}
        self._judge_mixers(mixers, counted, _ALL if masks_itself else _SOME, bool(others) or len(matches) > 1)
        inner = [each for root in self._roots for each in root.named_modules()]
        has_encoder = any("enc" in path for path, _ in inner) and any("dec" in path for path, _ in inner)
        if self.fields.get("leak") or others or masks_itself or matches[1:] or (has_encoder and self._mixers[1:]):
            return
        # A variational autoencoder reads the whole text on purpose.
        is_excused = any(_LATENT.search(path) for path, _ in inner) or any(m.share(counted) >= _SOME for m in mixers)
        if not is_excused:
            found = sensitivity.find_leak(loss["input"], loss["target"], counted, time_first, order)
            self.fields["traced"] = found is not None
            if found is not None and found >= 0:
                self._report("gradients", *self._place_of(found), False)
                return
        # An expert that is full drops the tokens of later samples.
        is_routed = any(_ROUTED.search(path + type(each).__name__) for path, each in inner)
        if not (is_routed or mode_layers.has_drawn(self._generators)):
            self._compare_samples(loss["input"], loss["target"], tokens, counted, time_first)

    def _place_of(self, order: int) -> tuple[Any, str]:
        _, module, source = next((each for each in reversed(self._places) if each[0] <= order), (0, None, ""))
        return module, source or mode_layers.source_of(module)

    def _judge_mixers(self, mixers: list[Mixer], counted: Any, limit: float, is_conditioned: bool) -> None:
        paths = {
            id(each): path for root in self._roots for path, each in root.named_modules(prefix=type(root).__name__)
        }
        shares = [(mixer, paths.get(id(mixer.module), ""), mixer.share(counted)) for mixer in mixers]
        causal = [path for _, path, share in shares if share < limit]
        siblings = {re.sub(r"\d+", "", path) for path in causal}
        has_decoder = any("dec" in path.lower() for _, path, _ in shares)
        for mixer, path, share in shares:
            if share < limit:
                continue
            is_elsewhere = bool(_NOT_SELF_ATTENTION.search(path.partition(".")[2] or path))
            if causal and is_conditioned:
                # A decoder's list of layers may hold its self-attention and its cross-attention in turn.
                is_leak = mixer.leak == "wrong mask" and re.sub(r"\d+", "", path) in siblings and not is_elsewhere
            elif causal:
                is_leak = re.sub(r"\d+", "", path) in siblings or not (is_elsewhere or has_decoder)
            else:
                is_leak = not is_conditioned or ("dec" in path.lower() and not is_elsewhere)
            if is_leak:
                certain = not (causal or is_conditioned) and share >= _ALL and mixer.leak != "convolution"
                certain &= mixer.leak != "bidirectional" or self._losses == 1
                self._report(mixer.leak, mixer.module, mixer.source, certain)
                return

    def _report(self, leak: str, module: Any, source: str, certain: bool) -> None:
        module = self._roots[0] if module is None else module
        root = next((root for root in self._roots if any(each is module for each in root.modules())), module)
        self.fields |= {"leak": leak, "module": mode_layers.name_of(module, root), "source": source, "certain": certain}

    def _compare_samples(self, logits: Any, target: Any, tokens: Any, counted: Any, time_first: bool) -> None:
        """Samples that begin with the same token must get the same output there, however the model mixes positions."""
        logits, rows = logits.detach().movedim(1, -1), len(counted)
        if type(logits) is not torch.Tensor:
            return
        if logits.dim() == 3:
            first = logits[0] if time_first else logits[:, 0]
        else:
            first = logits[:rows] if time_first else logits[:: target.numel() // rows]
        earlier: dict[int, int] = {}
        starts = zip((tokens[0] if time_first else tokens[:, 0]).tolist(), counted[:, 0].tolist())
        pairs = [(earlier.setdefault(token, row), row) for row, (token, counts) in enumerate(starts) if counts]
        pairs = [pair for pair in pairs if pair[0] != pair[1]][:_MIN_POSITIONS]
        if pairs and len(first) == rows:
            exact = first.dtype in (torch.float32, torch.float64) and not first.is_cuda
            spread = [(first[a].float() - first[b].float()).norm() / first[a].float().std() for a, b in pairs]
            self.fields["compared"] = True
            if all(float(each) > (1e-3 if exact else 5e-2) * first.shape[-1] ** 0.5 for each in spread):
                self._report("outputs", None, mode_layers.source_of(mode_layers.unwrapped(self._roots[0])), False)


def _align(tokens: Any, target: Any, ignored: int) -> tuple[Any, bool] | None:
    """If each target is the next token, the positions that show it, by sample, and whether time comes first."""
    if tokens.dim() != 2 or type(target) is not torch.Tensor or target.is_floating_point():
        return None
    for time_first in (False, True):
        rows, length = tokens.shape[::-1] if time_first else tokens.shape
        if length < 2 or target.numel() not in (rows * length, rows * (length - 1)):
            continue
        inputs = (tokens.T if time_first else tokens).to(target.device)
        wanted = (target.reshape(-1, rows).T if time_first else target.reshape(rows, -1))[:, : length - 1]
        # A token that repeats the one before it, as padding does, shows nothing.
        counted = (wanted != ignored) & (inputs[:, 1:] != inputs[:, :-1])
        if int(counted.sum()) >= _MIN_POSITIONS and bool((wanted == inputs[:, 1:])[counted].all()):
            return counted, time_first
    return None


def _leaves(value: Any, depth: int = 4) -> Iterator[Any]:
    if isinstance(value, (Mapping, list, tuple)) and depth:
        for each in list(value.values() if isinstance(value, Mapping) else value)[:_MAX_CALLS]:
            yield from _leaves(each, depth - 1)
    else:
        yield value


def _is_input(value: Any) -> bool:
    """False for a setting, and for what an earlier module computed."""
    if torch.is_tensor(value):
        return value.dim() > 0 and value.grad_fn is None
    return not (value is None or isinstance(value, (bool, int, float, str)))


def _belongs_to(value: Any, tokens: Any) -> bool:
    """True for the tokens, their labels, their positions, a mask and an empty initial state."""
    if type(value) is not torch.Tensor or value.is_nested or value.layout is not torch.strided:
        return False
    if not value.is_floating_point():
        is_table = value.dim() == 2 and sum(abs(a - b) for a, b in zip(value.shape, tokens.shape)) <= 1
        return is_table or value.dtype is torch.bool or not _varies(value, False)
    return bool(((value == 0) | (value == 1) | (value < -1e3)).all())


def _is_same(one: Any, other: Any) -> bool:
    return one.shape == other.shape and one.device == other.device and bool((one == other).all())


def _varies(indices: Any, time_first: bool) -> bool:
    """False for positions, which every sample shares."""
    if indices.dim() == 0 or not indices.numel():
        return False
    if indices.dim() == 1:
        return not bool((indices.diff() == 1).all())
    is_relative = bool((indices[1:, 1:] == indices[:-1, :-1]).all())
    return not (is_relative or bool((indices == (indices[:, :1] if time_first else indices[:1])).all()))


class _Watcher:
    def __init__(self) -> None:
        self._pass: _Pass | None = None

    def on_call(self, call: module_calls.Call) -> None:
        if self._pass is None and torch.is_grad_enabled() and tracker.has_optimizer:
            self._pass = _Pass()
            module_calls.ENTERED_INNER.subscribe(HOOK, self._pass.enter)
            for topic in (module_calls.LEFT, module_calls.LEFT_INNER):
                topic.subscribe(HOOK, self._pass.leave)
            functional_calls.listen(HOOK, self._pass.on_function)
        if self._pass and self._pass.calls >= _MAX_CALLS:
            self.finish()
        elif self._pass:
            self._pass.begin(call)

    def finish(self, *_: Any) -> None:
        module_calls.ENTERED.unsubscribe(self.on_call)
        loop_calls.BACKWARD.unsubscribe(self.finish)
        finished, self._pass = self._pass, None
        if finished:
            module_calls.ENTERED_INNER.unsubscribe(finished.enter)
            for topic in (module_calls.LEFT, module_calls.LEFT_INNER):
                topic.unsubscribe(finished.leave)
            functional_calls.stop_listening(finished.on_function)
            if finished.fields:
                send("NextTokenPass", update=tracker.updates, **finished.fields)


def attach() -> None:
    watcher = _Watcher()
    module_calls.ENTERED.subscribe(HOOK, watcher.on_call)
    loop_calls.BACKWARD.subscribe(HOOK, watcher.finish)
