"""Sees calls of modules: the outermost ones all through a run, and those inside them only when asked.

torch's own hooks would be pickled and copied with a model, and would make compiled code compile again. So
`_call_impl` is replaced: on Module at first, and after the first updates only on the classes that are called outermost.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .hooks import Hook
from .imports import when_imported
from .topics import Topic

HOOK = Hook("module calls", "modules")
ENTERED, LEFT = Topic(), Topic()
"""`(call)`, before an outermost module runs and after it has returned or raised. None is a loader's or a backward's."""
ENTERED_INNER, LEFT_INNER = Topic(), Topic()
"""`(call)`, for the modules inside an outermost call that `look_inside` was asked about."""
COMPILING = Topic()
"""`()`, before torch.compile first traces anything. Whatever is patched into torch must be put back, for good."""

_Module: Any = torch.nn.Module
_original = _Module._call_impl
_is_compiling, _graph_task = torch.compiler.is_compiling, torch._C._current_graph_task_id
_compiler_callback: Callable[[], Any] = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", bool)


@dataclass
class Call:
    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None


class _State:
    def __init__(self) -> None:
        self.thread: int | None = None
        """The thread that is inside an outermost call."""
        self.inside = self.compiled = False
        self.everywhere = True
        self.outermost_classes: set[Any] = set()
        self.patched: set[Any] = set()


class _ThreadState(threading.local):
    fetching = 0
    """Above 0 while a loader makes a batch, since its transforms may be modules."""


state, thread_state = _State(), _ThreadState()


def _watched_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    # In compiled code, calling any function of ours would have it compiled.
    if _is_compiling() or _compiler_callback():
        return _original(module, *args, **kwargs)
    return _watch(_original, module, args, kwargs)


def _watch(run: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_outermost = state.thread is None
    if not (is_outermost or (state.inside and state.thread == threading.get_ident())) or not is_plain_call():
        return run(module, *args, **kwargs)
    call = Call(module, args, kwargs)
    try:
        if is_outermost:
            state.thread = threading.get_ident()
            state.outermost_classes.add(type(module))
        (ENTERED if is_outermost else ENTERED_INNER).publish(call)
        call.output = run(module, *args, **kwargs)
        return call.output
    finally:
        (LEFT if is_outermost else LEFT_INNER).publish(call)
        if is_outermost:
            state.thread = None
            if state.inside:
                state.inside = False
                HOOK.run(_patch)


def is_in_compiled_code() -> bool:
    return _is_compiling() or bool(_compiler_callback())


def is_plain_call() -> bool:
    """False for a loader's or a backward's calls, and where no tensor can be read: under a tracer, vmap or capture."""
    if thread_state.fetching or _graph_task() != -1 or torch.utils.data.get_worker_info() is not None:
        return False
    if torch._C._get_tracing_state() or torch._C._functorch.peek_interpreter_stack() is not None:
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def look_inside() -> None:
    """Call this on `ENTERED` to hear of the modules inside that call. Compiled code stays closed."""
    state.inside = True
    _patch()


def watch_outermost_only() -> None:
    """From now on, the modules of a class that has not yet been called outermost cost nothing, and go unseen."""
    state.everywhere = False
    _patch()


def _patch() -> None:
    wanted: set[Any]
    if state.compiled:
        wanted = {torch._dynamo.OptimizedModule}
    else:
        wanted = {_Module} if state.everywhere or state.inside else state.outermost_classes
    for kind in state.patched - wanted:
        if kind is _Module:
            kind._call_impl = _original
        else:
            del kind._call_impl
    state.patched &= wanted
    for kind in wanted - state.patched:
        if vars(kind).get("_call_impl", _original) is _original:
            kind._call_impl = _watched_call
            state.patched.add(kind)


def _note_compiling(*_: Any) -> None:
    if not state.compiled:
        state.compiled = True
        HOOK.run(_patch)
        COMPILING.publish()


def _compile_in_place(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
    """`Module.compile` compiles the `_call_impl` that it finds, and calls the result in its place from then on."""
    import torch._dynamo

    _note_compiling()
    original(module, *args, **kwargs)
    compiled = module._compiled_call_impl

    def watched(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or _compiler_callback():
            return compiled(*args, **kwargs)
        return _watch(lambda _, /, *args, **kwargs: compiled(*args, **kwargs), module, args, kwargs)

    HOOK.run(torch._dynamo.eval_frame.skip_code, watched.__code__)
    module._compiled_call_impl = functools.wraps(compiled)(watched)


def _attach_to_dynamo(dynamo: Any) -> None:
    def register(*_: Any) -> None:
        dynamo.callback_handler.register_start_callback(_note_compiling)

    dynamo.eval_frame.skip_code(_watched_call.__code__)
    dynamo.eval_frame.skip_code(is_in_compiled_code.__code__)
    register()
    # `torch.compiler.reset` forgets the callbacks.
    HOOK.after(dynamo, "callback_handler.clear", register)


def _guard_dynamo(dynamo: Any) -> None:
    HOOK.run(_attach_to_dynamo, dynamo)
    if not HOOK.on:
        # With no word of when it compiles, nothing of ours may stay in its way.
        state.everywhere, state.outermost_classes = False, set()
        _patch()


def attach() -> None:
    _patch()
    # Dynamo takes a shortcut through modules whose `_call_impl` is the one that it saw when it was imported.
    when_imported("torch._dynamo.utils", lambda utils: setattr(utils, "unpatched_nn_module_call_impl", _original))
    when_imported("torch._dynamo", _guard_dynamo)
    HOOK.wrap(torch, "nn.Module.compile", _compile_in_place)
