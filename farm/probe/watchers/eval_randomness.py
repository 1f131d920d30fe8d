"""Follows each model's first pass in eval mode, and sees which of its modules draws random numbers."""

from __future__ import annotations

import atexit
import re
import sys
from types import FunctionType, MethodType
from typing import Any

import torch

from .. import functional_calls, loop_calls, mode_layers, module_calls, sources
from ..hooks import Hook, send
from ..training import tracker

HOOK = Hook("randomness in eval mode", "modules")
_MAX_MODELS, _SINGLE_DRAWS = 32, 4
# A module samples on purpose if its class, or a name in its code, has one of these.
_SAMPLING = re.compile(
    r"vae|variational|reparam|posterior|log_?(var|std|sigma|scale)|^(z_)?(mu|mean_head)$|_mu$|sampl|multinomial|gumbel"
    r"|categorical|^normal$|distribution|diffus|denois|ddpm|ddim|timestep|alpha_?bar|alphas|betas|sigmas|flow|generator"
    r"|latent|policy|actor|bayes|^mc|monte|negative|mask_(ratio|token|prob|id)|masking|channel$|noiseinjection"
    r"|randperm|kmeans|manual_seed|^vits|tacotron|prenet|^(z|loc|kld?|prior|temperature)$|^kl_",
    re.I,
)


class _Pass:
    def __init__(self, call: module_calls.Call) -> None:
        self.fields: dict[str, Any] = {"update": tracker.updates, "compiled": module_calls.state.compiled}
        self.repeats = mode_layers.RepeatedInput(call)
        self.key = id(call.module)
        self._stack = [call.module]
        self._start = self._generators = mode_layers.generator_states()
        self._noise: dict[str, Any] = {}

    def enter(self, call: module_calls.Call) -> None:
        self._look_for_noise()
        self._stack.append(call.module)

    def leave(self, _: Any) -> None:
        self._look_for_noise()
        self._stack.pop()

    def on_function(self, name: str, arguments: dict[str, Any]) -> None:
        if "random" in self.fields:
            return
        if name == "scaled_dot_product_attention" and arguments["dropout_p"]:
            kind = "attention dropout"
        elif "dropout" in name and arguments.get("training") and arguments.get("p"):
            kind = "dropout"
        else:
            return
        module = self._stack[-1]
        self.fields |= {"random": "train-mode layer" if module.training else kind, "source": sources.user_line()}
        self.fields["module"] = mode_layers.name_of(module, self._stack[0])

    def _look_for_noise(self) -> None:
        """Whatever was drawn since the last module began or ended was drawn by the innermost one."""
        before, self._generators = self._generators, mode_layers.generator_states()
        if self._noise or "random" in self.fields or not _drew_many(before, self._generators):
            return
        module = mode_layers.unwrapped(self._stack[-1])
        involved = module.modules() if self.fields["compiled"] else self._stack
        if not any(map(_samples_on_purpose, {type(each) for each in involved})):
            kind = "train-mode layer" if module.training and mode_layers.kind_of(module) else "noise"
            name, source = mode_layers.name_of(module, self._stack[0]), mode_layers.source_of(module)
            self._noise = {"random": kind, "module": name, "source": source}

    def finish(self) -> None:
        self._look_for_noise()
        # A pass that puts the generator back gives the same output each time.
        if "random" not in self.fields and mode_layers.has_drawn(self._start):
            self.fields |= self._noise
        self._stack = []


def _drew_many(before: list[Any], after: list[Any]) -> bool:
    """A few single numbers do not count, since layer drop draws one for each layer and ignores it in eval mode."""
    if not all(map(torch.equal, before[1:], after[1:])):
        return True
    if torch.equal(before[0], after[0]):
        return False
    replay = torch.Generator().set_state(before[0])
    for _ in range(_SINGLE_DRAWS):
        torch.rand((), generator=replay, device="cpu", dtype=torch.float32)
        if torch.equal(replay.get_state(), after[0]):
            return False
    return True


def _samples_on_purpose(kind: type) -> bool:
    code = mode_layers.forward_code(kind)
    if code is None or kind.__module__.startswith("torch."):
        return False
    scope = vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}
    named: list[Any] = [each for name in code.co_names for each in (getattr(kind, name, None), scope.get(name))]
    helpers = (each.__code__ for each in named if type(each) in (FunctionType, MethodType))
    names = [name for each in (code, *helpers) for name in (*each.co_names, *each.co_varnames)]
    return any(_SAMPLING.search(name) for name in (kind.__name__, *names) if "sample_rate" not in name)


class _Watcher:
    def __init__(self) -> None:
        self._seen: set[tuple[int, bool]] = set()
        self._running: _Pass | None = None
        self._random: list[_Pass] = []
        """Passes that drew, until the next calls have shown whether that is Monte Carlo sampling."""

    def on_call(self, call: module_calls.Call) -> None:
        module = call.module
        for each in self._random:
            if each.key == id(module):
                each.repeats.see(call)
                if not each.repeats.is_open:
                    self._send(each)
        key = id(module), torch.is_grad_enabled()
        if key in self._seen or mode_layers.unwrapped(module).training or len(self._seen) >= _MAX_MODELS:
            return
        inner = list(mode_layers.unwrapped(module).modules())
        # A lazy layer draws its weights in its first pass.
        if any("_initialize_hook" in vars(each) for each in inner):
            return
        self._seen.add(key)
        # A script may put a whole model in eval mode and then a part of it in train mode, to train that part.
        if not (key[1] and tracker.has_optimizer and any(each.training for each in inner)):
            self._begin(call)

    def _begin(self, call: module_calls.Call) -> None:
        running = self._running = _Pass(call)
        module_calls.look_inside()
        module_calls.ENTERED_INNER.subscribe(HOOK, running.enter)
        module_calls.LEFT_INNER.subscribe(HOOK, running.leave)
        module_calls.LEFT.subscribe(HOOK, self._end)
        functional_calls.listen(HOOK, running.on_function)

    def _end(self, _: Any) -> None:
        running, self._running = self._running, None
        assert running is not None
        module_calls.ENTERED_INNER.unsubscribe(running.enter)
        module_calls.LEFT_INNER.unsubscribe(running.leave)
        module_calls.LEFT.unsubscribe(self._end)
        functional_calls.stop_listening(running.on_function)
        running.finish()
        if "random" in running.fields:
            self._random = [*self._random, running]
            loop_calls.BACKWARD.subscribe(HOOK, self.flush)
        else:
            send("EvalPass", **running.fields)

    def _send(self, finished: _Pass) -> None:
        self._random = [each for each in self._random if each is not finished]
        send("EvalPass", **{"update": finished.fields["update"]} if finished.repeats.found else finished.fields)

    def flush(self, *_: Any) -> None:
        loop_calls.BACKWARD.unsubscribe(self.flush)
        for each in self._random:
            self._send(each)


def attach() -> None:
    watcher = _Watcher()
    module_calls.ENTERED.subscribe(HOOK, watcher.on_call)
    atexit.register(HOOK.run, watcher.flush)
