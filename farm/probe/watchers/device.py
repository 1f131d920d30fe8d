"""Reports whether torch uses a GPU, in a stage that holds some."""

import atexit
import os
from typing import Any

import torch

from .. import loop_calls, module_calls
from ..hooks import Hook, send
from ..stage import STAGE

_HOOK = Hook("device")
_has_model = _has_reported = False


def _note_model(*_: Any) -> None:
    global _has_model
    if not torch.compiler.is_compiling():
        _has_model = True


def _note_call(call: module_calls.Call) -> None:
    """A model that was unpickled or exported registers no parameter. A JAX job's image transforms have none."""
    if _has_model or next(torch.nn.Module.parameters(call.module), None) is not None:
        _note_model()
        module_calls.ENTERED.unsubscribe(_note_call)


def _problem(backends: list[Any]) -> str:
    if any(backend.is_available() for backend in backends):
        return ""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "the job has emptied CUDA_VISIBLE_DEVICES"
    return f"torch.cuda.is_available() is False in torch {torch.__version__} (is the driver too old for its CUDA?)"


def _report(update: Any = None) -> None:
    """Asking torch for a GPU breaks later forks, so this waits for the exit, or until a backward pass has asked."""
    global _has_reported
    loop_calls.STEP_DONE.unsubscribe(_report)
    if (_has_model or update) and not _has_reported:
        _has_reported = True
        backends = [getattr(torch, name) for name in ("cuda", "xpu") if hasattr(torch, name)]
        on_gpu = any(backend.is_initialized() for backend in backends)
        send("Device", on_gpu=on_gpu, problem="" if on_gpu else _problem(backends), trains=update is not None)


def attach() -> None:
    if STAGE["devices"]:
        torch.nn.modules.module.register_module_parameter_registration_hook(_note_model)
        module_calls.ENTERED.subscribe(_HOOK, _note_call)
        # A process that only generates, as a vLLM worker does, takes no step and is killed before its exit handlers.
        torch.cuda._lazy_call(lambda: _HOOK.run(send, "Device", on_gpu=True))
        loop_calls.STEP_DONE.subscribe(_HOOK, _report)
        atexit.register(_HOOK.run, _report)
