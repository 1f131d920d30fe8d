"""Reads the user's training loop, once batches have repeated, to tell whether it meant to draw new ones.

A generator that is seeded again leaves no trace in its state, and torch's and NumPy's seeding cannot be wrapped safely.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType, GeneratorType
from typing import Any

from ... import sources

_GLOBAL_SEEDS = {"manual_seed", "manual_seed_all", "set_seed", "seed_everything"}
_SEEDS = _GLOBAL_SEEDS | {"seed", "default_rng", "RandomState", "Random", "Generator"}
_SHUFFLES = {"randperm", "permutation", "shuffle"}
_PICKS = {"randint", "integers", "choice", "choices", "sample", "multinomial", "randrange"}
_DRAWS = _SHUFFLES | _PICKS | {"rand", "randn", "random", "normal", "uniform", "standard_normal"}
_NOISE = {"rand", "randn", "rand_like", "randn_like", "bernoulli"}
_LOOPS = (ast.For, ast.While)
_MAX_DEPTH = 3


@dataclass(frozen=True)
class _Call:
    name: str
    source: str
    scope: ast.AST | None
    """The innermost loop or function around it."""
    guarded: bool
    """True if it is under a condition whose value is not known."""
    is_global: bool
    """True if it is one of torch's own functions, and is given no generator."""


@functools.lru_cache(maxsize=8)
def _parse(file: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.parse("")


def _enclosing(file: str, line: int) -> list[Any]:
    """The statements around a line, outermost first, from its function on."""
    found = [each for each in ast.walk(_parse(file)) if isinstance(each, ast.stmt)]
    found = [each for each in found if each.lineno <= line <= (each.end_lineno or 0)]
    functions = [index for index, each in enumerate(found) if isinstance(each, ast.FunctionDef)]
    return found[functions[-1] if functions else 0 :]


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _called(node: ast.Call) -> str:
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


def _value(node: ast.AST, variables: dict[str, Any]) -> Any:
    """What a constant, a name or an attribute stands for, without running any code. None if that is not known."""
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(node.value, variables), node.attr, None)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        flag = _value(node.operand, variables)
        return not flag if isinstance(flag, bool) else None
    return node.value if isinstance(node, ast.Constant) else variables.get(getattr(node, "id", ""))


def _definition(code: Any) -> Any:
    if not sources.is_users(code.co_filename):
        return None
    functions = (each for each in ast.walk(_parse(code.co_filename)) if isinstance(each, ast.FunctionDef))
    later = [each for each in functions if each.name == code.co_name and each.lineno >= code.co_firstlineno]
    return min(later, key=lambda each: each.lineno, default=None)


@dataclass
class _Code:
    """A part of the user's code, with what is known of its variables."""

    file: str
    variables: dict[str, Any]
    depth: int = 0

    def walk(self, node: Any, scope: Any, guarded: bool = False) -> Iterator[tuple[Any, Any, bool]]:
        """Yields each node that may run, with its scope and whether it is guarded."""
        yield node, scope, guarded
        children: Iterable[Any] = ast.iter_child_nodes(node)
        if isinstance(node, (ast.If, ast.IfExp)):
            flag = _value(node.test, self.variables)
            if isinstance(flag, bool):
                branch = node.body if flag else node.orelse
                children = branch if isinstance(branch, list) else [branch]
            else:
                guarded = True
        for child in children:
            if not isinstance(child, (ast.FunctionDef, ast.ClassDef)):
                yield from self.walk(child, node if isinstance(node, _LOOPS) else scope, guarded)

    def calls(self, root: Any, scope: Any, guarded: bool = False) -> Iterator[_Call]:
        """The calls in a node, and in the user's functions that it calls."""
        for node, inner_scope, is_guarded in self.walk(root, scope, guarded):
            if isinstance(node, ast.Call):
                function = _value(node.func, self.variables)
                if type(function) is FunctionType and sources.is_users(inspect.unwrap(function).__code__.co_filename):
                    yield from self._inside(inspect.unwrap(function), node, is_guarded)
                elif node.args or node.keywords or _called(node) not in _SEEDS:
                    is_torchs = getattr(getattr(node.func, "value", None), "id", "") == "torch"
                    is_global = is_torchs and not any(each.arg == "generator" for each in node.keywords)
                    source = f"{sources.short_path(self.file)}:{node.lineno}"
                    yield _Call(_called(node), source, inner_scope, is_guarded, is_global)

    def _inside(self, function: Any, call: ast.Call, guarded: bool) -> Iterator[_Call]:
        definition = _definition(function.__code__)
        if definition is None or self.depth >= _MAX_DEPTH:
            return
        names = [each.arg for each in definition.args.args]
        given = [getattr(call.func, "value", call), *call.args] if names[:1] == ["self"] else call.args
        variables = {**function.__globals__, **dict.fromkeys(function.__code__.co_varnames)}
        variables |= {**dict(zip(names[::-1], (function.__defaults__ or ())[::-1])), **(function.__kwdefaults__ or {})}
        for name, node in [*zip(names, given), *((each.arg, each.value) for each in call.keywords)]:
            variables[name] = _value(node, self.variables)
        inner = _Code(function.__code__.co_filename, variables, self.depth + 1)
        for statement in definition.body:
            yield from inner.calls(statement, definition, guarded)

    def feeding(self, body: list[Any], scope: Any, names: set[str]) -> list[_Call]:
        """The calls in a body that the named variables are computed from. Adds the variables between to `names`."""
        flows = []
        for node, inner_scope, guarded in (each for statement in body for each in self.walk(statement, scope)):
            if isinstance(node, ast.Assign):
                flows.append((set().union(*map(_names, node.targets)), node.value, inner_scope, guarded))
            elif isinstance(node, ast.For):
                flows.append((_names(node.target), node.iter, inner_scope, guarded))
            elif isinstance(node, ast.Call) and _called(node) == "shuffle" and node.args:
                flows.append((_names(node.args[0]), node, inner_scope, guarded))
        found: list[_Call] = []
        while reached := [each for each in flows if each[0] & names]:
            flows = [each for each in flows if each not in reached]
            for _, value, inner_scope, guarded in reached:
                names |= _names(value)
                found += self.calls(value, inner_scope, guarded)
        return found


def _code_of(frame: FrameType) -> _Code:
    variables = frame.f_locals
    code = _Code(frame.f_code.co_filename, {**frame.f_globals, **variables})
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict:
        # Before Python 3.13 this is a copy that the frame keeps, which would keep a batch's tensors alive.
        variables.clear()
    return code


def _calls_in_loops(count: int) -> tuple[list[_Call], list[_Call]]:
    """The calls in the innermost loops around the current line: all of them, and those that the line's values need."""
    everything: list[_Call] = []
    feeding: list[_Call] = []
    for frame in sources.user_frames():
        code, statements = _code_of(frame), _enclosing(frame.f_code.co_filename, frame.f_lineno)
        loops = [each for each in statements if isinstance(each, _LOOPS)][-count:]
        if not statements or not (loops or isinstance(statements[0], ast.FunctionDef)):
            continue
        # A function with no loop of its own runs once for each turn of its caller's loop.
        scope = loops[0] if loops else statements[0]
        names = _names(getattr(statements[-1], "value", None) or statements[-1])
        all_here = [call for statement in scope.body for call in code.calls(statement, scope)]
        feeding_here = code.feeding(scope.body, scope, names)
        if isinstance(scope, ast.For) and names & _names(scope.target):
            names |= _names(scope.iter)
        for name in names:
            in_generator = _calls_in_generator(code.variables.get(name), count)
            all_here, feeding_here = all_here + in_generator, feeding_here + in_generator
        everything, feeding = everything + all_here, feeding + feeding_here
        count -= len(loops)
        if not count:
            break
    return everything, feeding


def _calls_in_generator(value: Any, count: int) -> list[_Call]:
    """The calls in the innermost loops around a generator's `yield`."""
    if type(value) is GeneratorType and value.gi_frame is not None:
        code, scope = value.gi_code, value.gi_frame.f_globals
    elif type(value) is FunctionType and inspect.isgeneratorfunction(value):
        code, scope = value.__code__, value.__globals__
    else:
        return []
    definition = _definition(code)
    line = definition and next((each.lineno for each in ast.walk(definition) if isinstance(each, ast.Yield)), None)
    loops = [each for each in _enclosing(code.co_filename, line) if isinstance(each, _LOOPS)][-count:] if line else []
    inner = _Code(code.co_filename, {**scope, **dict.fromkeys(code.co_varnames)}, 1)
    return [call for loop in loops[:1] for statement in loop.body for call in inner.calls(statement, loop)]


def find_reseeding(every_step: bool) -> str:
    """The line that seeds a generator inside the loop that also draws the batch. Empty if there is none."""
    everything, feeding = _calls_in_loops(1 if every_step else 2)
    seeds = [each for each in [*feeding, *everything] if each.name in _SEEDS]
    for draw in (each for each in feeding if each.name in _DRAWS):
        has_own_seed = any(seed.scope is draw.scope and not seed.guarded for seed in seeds)
        for seed in seeds:
            if draw.guarded and not (draw.name in _SHUFFLES and seed.guarded and seed.scope is draw.scope):
                continue
            # A seed for each batch, or for a stream of made-up values, is a way to define a fixed dataset.
            if every_step or draw.name in _SHUFFLES or (draw.name in _PICKS and not has_own_seed):
                return seed.source
    return ""


def find_reseeded_noise() -> str:
    """The line that seeds torch at every step of a loop that draws a part of the model's input from it, if any does."""
    everything, feeding = _calls_in_loops(1)
    draws = any(each.name in _NOISE and each.is_global and not each.guarded for each in feeding)
    if not draws or any(each.name in ("fork_rng", "set_rng_state") for each in everything):
        return ""
    return next((each.source for each in everything if _seeds_torch(each) and not each.guarded), "")


def find_noise() -> str:
    """The line that draws a part of the model's input from torch's global generator, if any does."""
    draws = (each for each in _calls_in_loops(1)[1] if each.name in _NOISE | _PICKS and each.is_global)
    return next((each.source for each in draws), "")


def _seeds_torch(call: _Call) -> bool:
    return call.name in _GLOBAL_SEEDS and (call.is_global or not call.name.startswith("manual_seed"))


def find_seeding() -> str:
    """The first line in the loops around the current one that seeds torch, or else one of its generators."""
    seeds = [each for each in _calls_in_loops(2)[0] if each.name in _GLOBAL_SEEDS]
    return next((each.source for each in [*filter(_seeds_torch, seeds), *seeds]), "")


def shuffles(iterable: Any) -> bool:
    """True if the user's own `__iter__` is sure to shuffle."""
    method = inspect.getattr_static(type(iterable), "__iter__", None)
    if type(method) is not FunctionType or (definition := _definition(method.__code__)) is None:
        return False
    code = _Code(method.__code__.co_filename, {**method.__globals__, "self": iterable})
    calls = (call for statement in definition.body for call in code.calls(statement, definition))
    return any(call.name in _SHUFFLES and not call.guarded for call in calls)
