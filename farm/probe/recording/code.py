"""Fingerprints the code behind a module or a loader, so that a change to it shows even without git or a seed."""

from __future__ import annotations

import functools
import inspect
import zlib
from collections.abc import Iterator
from dis import findlinestarts
from types import CodeType, FunctionType
from typing import Any

from ..sources import is_users, short_path

_MAX_FUNCTIONS = 48


def is_torchs(kind: type) -> bool:
    return kind.__module__.startswith(("torch.nn.", "torch.utils.data."))


def span_of(code: CodeType) -> list[Any]:
    """Where a function begins, as `model.py:41`, and its last line."""

    last = max((line or 0 for each in _with_inner(code) for _, line in findlinestarts(each)), default=0)
    return [f"{short_path(code.co_filename)}:{code.co_firstlineno}", last]


def functions_of_loader(dataset: Any, collate: Any) -> dict[str, list[Any]]:
    """The code that makes a batch. A dataset may wrap another, as a Subset does."""
    while is_torchs(type(dataset)) and "dataset" in vars(dataset):
        dataset = dataset.dataset
    found = {}
    for name in ("__getitem__", "__iter__"):
        found.update(functions_of(type(dataset), name, getattr(type(dataset), name, None)))
    collate = collate.func if isinstance(collate, functools.partial) else collate
    # What is called may be a function, a method or an object.
    method = collate if inspect.isroutine(collate) else collate.__call__
    owner = getattr(method, "__self__", None)
    return functions_of(type(owner), "collate_fn", getattr(method, "__func__", method)) | found


def functions_of(kind: type, entry: str, first: Any, instance: Any = None) -> dict[str, list[Any]]:
    """The span and digest of a function, of the helpers that it calls by name, and of its class's `__init__`."""
    found: dict[str, list[Any]] = {}
    waiting = [(entry, first, kind, instance)]
    while waiting and len(found) < _MAX_FUNCTIONS:
        called, value, *owner = waiting.pop(0)
        if called in found or (function := _unwrapped(value)) is None:
            continue
        code = function.__code__
        found[called] = [*span_of(code), _digest(function)]
        for name, helper, its_kind, its_instance in _named_in(function, *owner):
            if helper and (helper.__code__.co_filename == code.co_filename or is_users(helper.__code__.co_filename)):
                waiting.append((name, helper, its_kind, its_instance))
    if constructor := _unwrapped(inspect.getattr_static(kind, "__init__")):
        found["__init__"] = [*span_of(constructor.__code__), _digest(constructor)]
    return found


def _named_in(function: FunctionType, kind: type, instance: Any) -> Iterator[tuple[str, Any, type, Any]]:
    """Yields each name that a function uses, the function of that name if there is one, and its class and object."""
    fields = {} if instance is None else vars(instance)
    names = dict.fromkeys(name for each in _with_inner(function.__code__) for name in each.co_names)
    for name in names:
        values = function.__globals__.get(name), fields.get(name), inspect.getattr_static(kind, name, None)
        yield name, next(filter(None, map(_unwrapped, values)), None), kind, instance
    # No hook sees a call such as `self.attention.forward(x)` or `self.vae.encode(x)`, so it is this module's own work.
    for part in (each for name, each in fields.get("_modules", {}).items() if name in names):
        for name in () if is_torchs(type(part)) else names:
            method = _unwrapped(inspect.getattr_static(type(part), name, None))
            yield f"{type(part).__name__}.{name}", method, type(part), part


def _unwrapped(value: Any) -> FunctionType | None:
    value = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    return value if isinstance(value, FunctionType) and not str(value.__module__).startswith("torch.") else None


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _digest(function: FunctionType) -> int:
    """Comments, docstrings, line numbers and the names of local variables leave it as it is."""
    parts: list[Any] = [each for each in function.__defaults__ or () if isinstance(each, (int, float, str))]
    for code in _with_inner(function.__code__):
        constants = [each for each in code.co_consts if not isinstance(each, (CodeType, frozenset))]
        parts += [code.co_code, code.co_names, [each for each in constants if each is not function.__doc__]]
    return zlib.crc32(repr(parts).encode(errors="replace"))
