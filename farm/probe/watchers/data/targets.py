"""Sees the targets of each cross-entropy loss in the first updates, beside the tokens that the model read."""

from __future__ import annotations

import math
import re
import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import functional_calls, loop_calls, module_calls, sources
from ...hooks import Hook, send
from ...training import Update, tracker
from . import hashes, positions, sequences

HOOK = Hook("targets", "batches")
_END = Hook("end of targets", "batches")
_UPDATES, _MAX_BACKWARDS, _MAX_LOSSES, _MAX_CALLS = 3, 48, 16, 512
_MAX_TOKENS, _MAX_TEXTS = 1 << 20, 8
_NOT_TOKENS = re.compile(r"label|target|mask|position|type|length")
_NEXT_TOKEN_MODEL = re.compile(r"ForCausalLM$|GPT\w*LMHeadModel$")


@dataclass
class _Text:
    tokens: Any
    table: int | None = None
    pad: int | None = None


@dataclass
class _Forward:
    """What was seen since the last backward pass."""

    embedded: list[_Text] = field(default_factory=list)
    given: list[_Text] = field(default_factory=list)
    hidden: list[Any] = field(default_factory=list)
    """Masks that are true at the positions that attention does not see."""
    recurrent: dict[Any, Any] = field(default_factory=dict)
    causal: bool = False
    pad: int | None = None
    losses: list[dict[str, Any]] = field(default_factory=list)


def _is_text(tensor: Any) -> bool:
    is_integer = hashes.is_readable(tensor) and tensor.dtype in (torch.int64, torch.int32)
    return is_integer and tensor.ndim == 2 and tensor.numel() <= _MAX_TOKENS


def _is_triangular(mask: Any) -> bool:
    """True for a mask or a table of scores that treats the second position otherwise in the first row alone."""
    if not hashes.is_readable(mask) or mask.ndim < 2 or not 2 < mask.shape[-1] == mask.shape[-2]:
        return False
    corner = mask.detach()[(0,) * (mask.ndim - 2)][:3, :3].float().clamp(-1e4, 1e4).tolist()
    above, below = {corner[0][1], corner[0][2], corner[1][2]}, {corner[1][0], corner[2][0], corner[2][2]}
    return len(above) == 1 and above.isdisjoint(below) and (len(below) == 1 or above == {-1e4})


class _Targets:
    def __init__(self) -> None:
        self._forward = _Forward()
        self._losses: list[dict[str, Any]] = []
        self._backwards = self._calls = 0

    def on_call(self, call: module_calls.Call) -> None:
        self._calls += 1
        if self._calls > _MAX_CALLS:
            self.stop()
        if not torch.is_grad_enabled() or self._calls > _MAX_CALLS:
            return
        functional_calls.listen(HOOK, self.on_functional)
        module_calls.look_inside()
        if type(call.module).__module__ == "torch.nn.modules.loss":
            return
        forward, named = self._forward, hashes.tensors_in((call.args, call.kwargs))
        texts = [_Text(each) for name, each in named if _is_text(each) and not _NOT_TOKENS.search(name)]
        forward.given = (forward.given + texts[:1])[-_MAX_TEXTS:]
        for name, each in named:
            if each.ndim == 2 and name.endswith(("attention_mask", "key_padding_mask")):
                self._note_mask(each == 0 if name.endswith("attention_mask") else each != 0)
        model = _unwrap(call.module)
        pad = getattr(vars(model).get("config"), "__dict__", {}).get("pad_token_id")
        forward.pad = pad if type(pad) is int else forward.pad
        if module_calls.state.compiled and _NEXT_TOKEN_MODEL.search(type(model).__name__):
            self._note_labels_of_compiled_model(call.kwargs)

    def _note_labels_of_compiled_model(self, arguments: dict[str, Any]) -> None:
        """Its loss cannot be seen, but such a model shifts the labels that it is given by one."""
        labels: Any = arguments.get("labels")
        if _is_text(labels) and arguments.get("shift_labels") is None and self._forward.given:
            targets = labels[:, 1:].cpu()
            found = self._compare(
                self._forward.given[-1], targets, targets != -100, positions.Origin(0, labels.shape[1])
            )
            self._forward.losses.append(
                {"source": sources.user_line(), "counted": int((targets != -100).sum()), **found}
            )

    def _note_mask(self, hidden: Any) -> None:
        self._forward.hidden = [*self._forward.hidden, hidden][-_MAX_TEXTS:]

    def on_return(self, call: module_calls.Call) -> None:
        module, forward = call.module, self._forward
        if isinstance(module, torch.nn.RNNBase) and not module.bidirectional and call.args and call.output:
            if hashes.is_readable(call.args[0]) and call.output[0].grad_fn and len(forward.recurrent) < _MAX_TEXTS:
                forward.recurrent[call.output[0].grad_fn] = call.args[0].grad_fn
                forward.causal = True
        elif not forward.causal and module._buffers:
            forward.causal = any(map(_is_triangular, module._buffers.values()))

    def on_functional(self, name: str, arguments: dict[str, Any]) -> None:
        forward = self._forward
        if not torch.is_grad_enabled():
            return
        if name == "embedding" and _is_text(arguments["input"]):
            text = _Text(arguments["input"], id(arguments["weight"]), arguments["padding_idx"])
            forward.embedded = [*forward.embedded, text][-_MAX_TEXTS:]
        elif name in ("scaled_dot_product_attention", "multi_head_attention_forward", "softmax"):
            mask = arguments.get("attn_mask", arguments.get("input"))
            forward.causal = forward.causal or bool(arguments.get("is_causal")) or _is_triangular(mask)
            padding: Any = arguments.get("key_padding_mask")
            if hashes.is_readable(padding) and padding.ndim == 2:
                self._note_mask(padding != 0)
        elif name in ("cross_entropy", "nll_loss") and len(forward.losses) + len(self._losses) < _MAX_LOSSES:
            self._note_loss(arguments)

    def _note_loss(self, arguments: dict[str, Any]) -> None:
        logits, targets, weight = arguments["input"], arguments["target"], arguments["weight"]
        if not (hashes.is_readable(logits) and logits.requires_grad and hashes.is_readable(targets)):
            return
        if targets.is_floating_point() or not 0 < targets.ndim < 3 or targets.numel() > _MAX_TOKENS:
            return
        targets = targets.cpu().long()
        counted = targets != arguments["ignore_index"]
        if hashes.is_readable(weight) and weight.ndim == 1:
            counted &= weight.detach().cpu()[targets.clamp(0, len(weight) - 1)] != 0
        readings = list(self._readings(logits, targets, counted))
        loss: dict[str, Any] = max(readings, key=_strength, default={})
        if arguments["reduction"] == "none" or arguments.get("reduce") is False:
            # The script may mask the losses itself.
            loss["padding"] = None
        loss |= {"source": sources.user_line(), "counted": int(counted.sum()), "shifts": _is_in_shifting_loss()}
        self._forward.losses.append(loss)

    def _readings(self, logits: Any, targets: Any, counted: Any) -> Any:
        """Yields a comparison for each text, and each way in which the targets could be laid over it."""
        forward = self._forward
        for text in forward.embedded or forward.given:
            for text_by_column, targets_by_column in ((False, False), (True, True), (False, True)):
                tokens = text.tokens.T if text_by_column else text.tokens
                rows, length = len(tokens), targets.numel() // len(tokens)
                shape = (length, rows) if targets_by_column else (rows, length)
                if (
                    min(length, tokens.shape[1]) < 3
                    or rows * length != targets.numel()
                    or (targets.ndim == 2 and targets.shape != shape)
                ):
                    continue
                laid = [
                    each.reshape(shape).T if targets_by_column else each.reshape(shape) for each in (targets, counted)
                ]
                origin = positions.trace(logits, length, forward.recurrent)
                if origin.length < tokens.shape[1] - 2 and text.table not in origin.tables:
                    continue
                found = self._compare(_Text(tokens, text.table, text.pad), laid[0], laid[1], origin)
                if found["offset"] is not None or not targets_by_column or text.pad is not None:
                    yield found

    def _compare(self, text: _Text, targets: Any, counted: Any, origin: positions.Origin) -> dict[str, Any]:
        forward, tokens = self._forward, text.tokens.cpu()
        direct = text.table in origin.tables
        found: dict[str, Any] = {"offset": None, "direct": direct, "causal": forward.causal, "padding": None}
        if origin.start is None:
            return found
        # Positions that the model has beyond its tokens, such as an image's, mostly come before them.
        start = origin.start - max(origin.length - tokens.shape[1], 0)
        offsets = sequences.offsets(tokens, targets, counted, start)
        if (
            start != origin.start
            and 1 not in offsets
            and 1 in sequences.offsets(tokens, targets, counted, origin.start)
        ):
            start, offsets = origin.start, [1]
        # Logits that are fewer than the tokens, for no reason that the graph shows, may begin at any of them.
        if offsets and (origin.length >= tokens.shape[1] or offsets[0] == 1):
            found["offset"] = offsets[0]
        if (padded := self._padding_of(text, tokens)) is not None:
            found["padding"] = sequences.counted_padding(padded, targets, counted, start)
        return found

    def _padding_of(self, text: _Text, tokens: Any) -> Any:
        forward = self._forward
        for hidden in (each.cpu() for each in reversed(forward.hidden)):
            if hidden.shape == tokens.shape and len(tokens[hidden].unique()) == 1:
                return hidden
        others = [each.tokens.cpu() for each in forward.embedded if each.table != text.table]
        return sequences.find_padding(tokens, forward.pad if text.pad is None else text.pad, others)

    def on_backward(self, _: Any, loss: Any) -> None:
        losses, self._forward = self._forward.losses, _Forward()
        self._losses += losses
        self._backwards += 1
        # The `finite` check stops the stage at this update, so the cause cannot wait for it to end.
        if loss is not None and not all(each["counted"] for each in losses) and math.isnan(float(loss)):
            source = next(each["source"] for each in losses if not each["counted"])
            send("NoTargets", update=tracker.updates + 1, source=source)
        if self._backwards >= _MAX_BACKWARDS * (tracker.updates + 1):
            self._send(tracker.updates + 1)
            self.stop()

    def on_step(self, update: Update) -> None:
        if update.leads:
            self._send(tracker.updates)
            if tracker.updates >= _UPDATES:
                self.stop()

    def _send(self, update: int) -> None:
        if self._losses:
            send("Targets", update=update, losses=self._losses)
        elif module_calls.state.compiled and update == 1:
            send("Targets", update=update, compiled=True)
        self._losses = []

    def stop(self) -> None:
        self._forward = _Forward()
        functional_calls.stop_listening(self.on_functional)
        module_calls.ENTERED.unsubscribe(self.on_call)
        module_calls.LEFT.unsubscribe(self.on_return)
        module_calls.LEFT_INNER.unsubscribe(self.on_return)
        loop_calls.BACKWARD.unsubscribe(self.on_backward)
        loop_calls.STEP_DONE.unsubscribe(self.on_step)

    def stop_if_failed(self, _: Update) -> None:
        if not HOOK.on or tracker.updates >= _UPDATES:
            self.stop()
            loop_calls.STEP_DONE.unsubscribe(self.stop_if_failed)


def _strength(reading: dict[str, Any]) -> tuple[Any, ...]:
    """The text that the logits come straight from is preferred, and then the reading that finds nothing wrong."""
    return reading["offset"] is not None, reading["direct"], reading["offset"] == 1, reading["padding"] is not None


def _unwrap(module: Any) -> Any:
    inner = module._modules.get("module", module._modules.get("_orig_mod"))
    return module if inner is None else _unwrap(inner)


def _is_in_shifting_loss() -> bool:
    """True inside the loss of a Hugging Face model that is known to predict the next token."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "ForCausalLMLoss":
        frame = frame.f_back
    return frame is not None


def attach() -> None:
    targets = _Targets()
    module_calls.ENTERED.subscribe(HOOK, targets.on_call)
    module_calls.LEFT.subscribe(HOOK, targets.on_return)
    module_calls.LEFT_INNER.subscribe(HOOK, targets.on_return)
    loop_calls.BACKWARD.subscribe(HOOK, targets.on_backward)
    loop_calls.STEP_DONE.subscribe(HOOK, targets.on_step)
    loop_calls.STEP_DONE.subscribe(_END, targets.stop_if_failed)
