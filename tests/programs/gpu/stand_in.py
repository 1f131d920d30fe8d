"""A stand-in for a GPU. Its tensors live on the CPU, and only the probe is told that they are on a device.

An event completes one update late, and until then a copy that did not block holds garbage. Whatever would make the
host wait for a real device is reported to `on_wait`.
"""

import contextlib
import ctypes
import sys
import threading
import time
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The index tells it from the host, which has none.
DEVICE = torch.device("cpu", 1)
IDLE_SECONDS = 0.3
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive"}
_base, _lock = torch._C.TensorBase, threading.Lock()
_copies, _events = [], []
memory = {"now": 0, "peak": 0, "resets": 0}


def on_wait(what):
    """The meter replaces this."""


def is_on_device(tensor):
    return tensor.layout is torch.strided and hasattr(tensor.untyped_storage(), "on_device")


def _mark(tensor):
    if tensor.layout is torch.strided and not is_on_device(tensor):
        storage = tensor.untyped_storage()
        storage.on_device = True
        memory["now"] += storage.nbytes()
        memory["peak"] = max(memory["peak"], memory["now"])
        weakref.finalize(storage, _free, storage.nbytes())
    return tensor


def _free(size):
    memory["now"] -= size


def _unmarked_copy(tensor):
    with _no_dispatch():
        return tensor.detach().clone()


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        given = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each) and is_on_device(each)]
        if asks_for_device := kwargs.get("device") == DEVICE:
            kwargs["device"] = torch.device("cpu")
        is_masked = name == "index" and any(each.dtype is torch.bool for each in given[1:])
        if given and (name in _WAITING or is_masked):
            on_wait(name)
        result = func(*args, **kwargs)
        # An operator that writes to its arguments leaves each where it is.
        for each in tree_leaves(result) if (given or asks_for_device) and not func._schema.is_mutable else ():
            if torch.is_tensor(each):
                _mark(each)
        # A loss scaler keeps its scale and its flag of overflow beside the gradients.
        for each in tree_leaves(args) if name.startswith("_amp_") else ():
            if torch.is_tensor(each):
                _mark(each)
        return result


def _to(tensor, *args, **kwargs):
    if sys._getframe(1).f_globals["__name__"].startswith("torch."):
        return _base.to(tensor, *args, **kwargs)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if args and torch.is_tensor(args[0]):
        device = DEVICE if is_on_device(args[0]) else device
    tensor = _base.to(tensor, dtype or tensor.dtype)
    if device is None or (device == DEVICE) == is_on_device(tensor):
        return tensor
    if not non_blocking:
        on_wait("a blocking copy")
    copy = _unmarked_copy(tensor)
    if device == DEVICE:
        return _mark(copy)
    if non_blocking:
        _copies.append((copy, ctypes.string_at(copy.data_ptr(), copy.nbytes)))
        ctypes.memset(copy.data_ptr(), 0x7F, copy.nbytes)
    return copy


def _tolist(tensor):
    if is_on_device(tensor):
        on_wait("tolist")
    with _no_dispatch():
        return _base.tolist(tensor)


class Event:
    def record(self, _=None):
        self._copies, _copies[:] = _copies[:], []
        self.age, self._recorded_at = 0, time.monotonic()
        _events.append(self)

    def query(self):
        with _lock:
            if self.age < 2 and time.monotonic() < self._recorded_at + IDLE_SECONDS:
                return False
            for copy, data in self._copies:
                ctypes.memmove(copy.data_ptr(), data, len(data))
            self._copies = []
            return True

    def synchronize(self):
        on_wait("synchronize")
        self.age = 2
        self.query()


def end_update():
    for event in _events:
        event.age += 1
    _events[:] = [each for each in _events if each.age < 2]


def _for_the_probe(name, value):
    """torch itself must go on choosing the CPU's kernels."""

    def get(tensor):
        asker = sys._getframe(1).f_globals["__name__"]
        return value if asker.startswith("_farm") and is_on_device(tensor) else getattr(_base, name).__get__(tensor)

    setattr(torch.Tensor, name, property(get))


def _reset_peak(_=None):
    memory.update(peak=memory["now"], resets=memory["resets"] + 1)


_no_dispatch = torch._C._DisableTorchDispatch


def install():
    for name, value in (("is_cuda", True), ("is_cpu", False), ("device", DEVICE)):
        _for_the_probe(name, value)
    torch.Tensor.to, torch.Tensor.cpu, torch.Tensor.tolist = _to, lambda tensor: _to(tensor, "cpu"), _tolist
    cuda = torch.cuda
    cuda.is_initialized = lambda: sys._getframe(1).f_globals["__name__"].startswith("_farm")
    cuda.Event, cuda.current_stream, cuda.is_current_stream_capturing = Event, lambda _=None: None, lambda: False
    cuda.memory_allocated, cuda.max_memory_allocated = lambda _=None: memory["now"], lambda _=None: memory["peak"]
    cuda.reset_peak_memory_stats, cuda.synchronize = _reset_peak, lambda _=None: on_wait("synchronize")
    cuda.get_rng_state, cuda.get_device_name = torch.get_rng_state, lambda: "a stand-in"
    # The recorder hides its operators from modes, and they must be seen here.
    torch._C._DisableTorchDispatch = contextlib.nullcontext
    _Operators().__enter__()
