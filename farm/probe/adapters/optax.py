"""Sees which parameters an optimizer is given, and which the script freezes on purpose with `set_to_zero`."""

import functools
from typing import Any

from ..hooks import Hook, send

_HOOK = Hook("optax", "parameters")
_sent: set[tuple[bool, tuple[str, ...]]] = set()


def _send_names(parameters: Any, frozen: bool) -> None:
    from jax import tree_util

    names = []
    # A mask has replaced the parameters that are not this transformation's with empty nodes.
    for path, _ in tree_util.tree_leaves_with_path(parameters):
        keys = [str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", key)))) for key in path]
        names.append(".".join(keys[:-1] if keys[1:] and keys[-1] in ("value", "raw_value") else keys))
    if (frozen, tuple(names)) not in _sent:
        _sent.add((frozen, tuple(names)))
        send("Optimized", names=names, frozen=frozen)


def _watch_init(frozen: bool, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    transformation = original(*args, **kwargs)

    def init(params: Any) -> Any:
        _HOOK.run(_send_names, params, frozen)
        return transformation.init(params)

    return _HOOK.run(lambda: transformation._replace(init=init)) or transformation


def attach(optax: Any) -> None:
    # Each of optax's own optimizers is made by this `chain`. The script's `optax.chain` may include frozen parts.
    _HOOK.wrap(optax, "_src.combine.chain", functools.partial(_watch_init, False))
    for name in ("set_to_zero", "_src.base.set_to_zero"):
        _HOOK.wrap(optax, name, functools.partial(_watch_init, True))
