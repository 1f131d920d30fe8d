"""Sees calls of `torch.nn.functional`, with all their arguments, while any part of the probe listens.

Each of its Python functions begins by asking whether its tensors override it. Standing in for that question shows
every call, however the function was imported, and leaves the functions themselves as they are.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from . import module_calls
from .hooks import Hook
from .topics import Topic

_CALLED = Topic()
_ATTENTION = "scaled_dot_product_attention"
_ATTENTION_ARGUMENTS = {"query": None, "key": None, "value": None, "attn_mask": None, "dropout_p": 0.0}
_ATTENTION_ARGUMENTS |= {"is_causal": False, "scale": None}
_QUESTIONS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_functional = torch.nn.functional
_publishing = False


def _publish(name: str, arguments: dict[str, Any]) -> None:
    global _publishing
    if _publishing or not module_calls.is_plain_call():
        return
    _publishing = True
    try:
        _CALLED.publish(name, arguments)
    finally:
        _publishing = False


def _stand_in_for_question(original: Any) -> Any:
    def question(*tensors: Any) -> Any:
        if not module_calls.is_in_compiled_code():
            caller = sys._getframe(1)
            if caller.f_globals is vars(_functional):
                _publish(caller.f_code.co_name, caller.f_locals)
        return original(*tensors)

    return question


def _stand_in_for_attention(original: Any) -> Any:
    def attention(*args: Any, **kwargs: Any) -> Any:
        if not module_calls.is_in_compiled_code():
            _publish(_ATTENTION, {**_ATTENTION_ARGUMENTS, **dict(zip(_ATTENTION_ARGUMENTS, args)), **kwargs})
        return original(*args, **kwargs)

    return attention


_originals = {name: getattr(_functional, name) for name in (*_QUESTIONS, _ATTENTION)}
_stand_ins = {name: _stand_in_for_question(_originals[name]) for name in _QUESTIONS}
_stand_ins[_ATTENTION] = _stand_in_for_attention(_originals[_ATTENTION])


def _patch() -> None:
    listening = _CALLED.listeners and not module_calls.state.compiled
    wanted, other = (_stand_ins, _originals) if listening else (_originals, _stand_ins)
    for name, function in wanted.items():
        # The job may have put in an attention function of its own.
        if getattr(_functional, name) is other[name]:
            # TorchScript must take the stand-in for the operator, as it does the original.
            torch.jit._builtins._register_builtin(function, torch.jit._builtins._find_builtin(_originals[name]))
            setattr(_functional, name, function)


def listen(hook: Hook, listener: Callable[[str, dict[str, Any]], None]) -> None:
    """The listener gets each function's name and its arguments by name, before it runs. Listen for few passes only."""
    _CALLED.subscribe(hook, listener)
    _patch()


def stop_listening(listener: Callable[[str, dict[str, Any]], None]) -> None:
    _CALLED.unsubscribe(listener)
    _patch()


module_calls.COMPILING.subscribe(module_calls.HOOK, _patch)
