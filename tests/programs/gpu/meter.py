"""Notes each time that the probe makes the host wait for the device, and the largest tensor that it allocates."""

import contextlib
import sys
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

state = {"update": 1, "waits": [], "largest": [0, ""]}
_HALVES = (torch.float16, torch.bfloat16)


def _place_in_probe():
    """The probe's innermost line, unless that only passes on a call of the job's."""
    frame, place = sys._getframe(), None
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("_farm"):
            place = place or f"{module}:{frame.f_lineno}"
            if frame.f_code.co_name in ("run", "publish"):
                return place
        frame = frame.f_back
    return None


def note_wait(what):
    if place := _place_in_probe():
        state["waits"].append([state["update"], what, place])


def _hidden_copy(name, args, kwargs):
    """The bytes that a reduction copies inside its kernel. CUDA converts on the fly only from a half to float32."""
    if name == "aminmax" and not args[0].is_contiguous():
        return args[0].nbytes
    dtype = kwargs.get("dtype") if name in ("sum", "mean", "linalg_vector_norm") else None
    converts = dtype not in (None, args[0].dtype if dtype else None)
    is_free = converts and args[0].dtype in _HALVES and dtype is torch.float32
    return args[0].numel() * dtype.itemsize if converts and not is_free else 0


def _storages(value):
    found = (each for each in tree_leaves(value) if torch.is_tensor(each) and each.layout is torch.strided)
    return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in found}


class _Allocations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        given = _storages((args, kwargs))
        made = sum(size for address, size in _storages(result).items() if address not in given)
        size = max(made, _hidden_copy(name, args, kwargs or {}))
        if size > state["largest"][0] and (place := _place_in_probe()):
            state["largest"] = [size, f"{name} at {place}"]
        return result


def install():
    torch._C._DisableTorchDispatch = contextlib.nullcontext
    _Allocations().__enter__()


def listen_to_cuda():
    torch.cuda.set_sync_debug_mode("warn")
    warnings.simplefilter("always")
    warnings.showwarning = lambda message, *_: "synchroniz" in str(message) and note_wait("a CUDA operation")
    # That mode does not cover events.
    synchronize = torch.cuda.Event.synchronize
    torch.cuda.Event.synchronize = lambda event: note_wait("synchronize") or synchronize(event)
