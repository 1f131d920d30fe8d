"""Reports the result of every state-dict load."""

from __future__ import annotations

import re
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .hooks import Hook, failure_listeners, send

# Adapters attach their `unreported` wrappers through this hook too, because without one its reports would be wrong.
HOOK = Hook("state dict loading", "loads")
_MAX_KEYS = 10_000
_quiet = 0
# The module of the latest load that left keys missing, and the keys that its shards have given so far.
_partial: tuple[Any, set[str]] | None = None
# The module of the latest load that raised an error.
_refused: Any = None
# The module of the latest load that had keys left over, all of its keys, and those that no module has taken yet.
_left_over: tuple[Any, set[str], list[str]] | None = None
# The modules that a state dict was loaded into, by their ids.
loaded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@contextmanager
def unreported(quiet: bool = True) -> Iterator[None]:
    """Hides the partial loads that a framework makes inside a loader of its own."""
    global _quiet
    _quiet += quiet
    try:
        yield
    finally:
        _quiet -= quiet


def send_load(module: Any, keys: dict[str, Any], **flags: bool) -> None:
    lists = {name: list(map(str, listed))[:_MAX_KEYS] for name, listed in keys.items()}
    send("Load", source="probe", what=type(module).__name__, **lists, **flags)


def load_state_dict(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = original(module, *args, **kwargs)
    except RuntimeError as error:
        HOOK.run(_note_refusal, module, error)
        raise
    HOOK.run(loaded.setdefault, id(module), module)
    HOOK.run(_note_load, result, module, args[0] if args else kwargs.get("state_dict", ()))
    return result


def _withdraw_unfinished_load() -> None:
    """Once the hook is off, we would not see the next shard or the next try that completes the latest load."""
    global _partial, _refused, _left_over
    if not HOOK.on and (_partial or _refused or _left_over):
        _partial = _refused = _left_over = None
        send("Load", source="probe", continues=True)


failure_listeners.append(_withdraw_unfinished_load)


def _note_refusal(module: Any, error: RuntimeError) -> None:
    """Reports a load that raised an error, because the script may catch it and go on training."""
    global _refused
    message = str(error)
    if _quiet or not message.startswith("Error(s) in loading state_dict"):
        return
    missing, unexpected = (
        re.findall('"(.*?)"', "".join(re.findall(rf"{word} key\(s\) in state_dict: (.*)", message)))
        for word in ("Missing", "Unexpected")
    )
    mismatched = re.findall(r"size mismatch for (\S+):", message)
    keys = {"missing": missing, "unexpected": unexpected, "mismatched": mismatched}
    send_load(module, keys, raised=True, continues=_is_another_try(module))
    _refused = weakref.ref(module)


def _is_another_try(module: Any) -> bool:
    earlier = _refused and _refused()
    if earlier is None:
        return False
    return type(earlier) is type(module) or module in earlier.modules() or earlier in module.modules()


def _called_by_peft() -> bool:
    return any(frame.f_globals.get("__name__", "").startswith("peft.") for frame, _ in traceback.walk_stack(None))


def _missing_from_lora(missing: list[str], given: set[str]) -> list[str]:
    """PEFT loads one LoRA adapter at a time, so the keys of the base model and of other adapters are not missing."""
    endings = {key[key.index("lora_") :] for key in given if "lora_" in key}
    return [key for key in missing if "lora_" in key and (not endings or key[key.index("lora_") :] in endings)]


def _unexpected_weights(keys: list[str], state_dict: Any) -> list[str]:
    """torchtitan passes the model a dict that also holds the optimizer, the scheduler and the data loader."""
    if len(keys) == len(state_dict):
        return keys
    return [
        key for key in keys if key not in state_dict or hasattr(state_dict[key], "shape") or "_extra_state" in str(key)
    ]


def _note_load(result: Any, module: Any, state_dict: Any) -> None:
    global _partial, _refused, _left_over
    if _quiet or not hasattr(result, "missing_keys"):
        return
    given = set(state_dict)
    continues = _partial is not None and _partial[0]() is module and _partial[1].isdisjoint(given)
    given |= _partial[1] if _partial and continues else set()
    continues |= _is_another_try(module)
    missing = [key for key in result.missing_keys if key not in given]
    if missing and _called_by_peft():
        missing = _missing_from_lora(missing, given)
    tied = []
    if missing:
        owned = dict(module.named_parameters(remove_duplicate=False))
        owned.update(module.named_buffers(remove_duplicate=False))
        loaded = {_storage_of(owned[key]) for key in given if key in owned}
        tied = [key for key in missing if key in owned and _storage_of(owned[key]) in loaded]
        missing = [key for key in missing if key not in tied]
    unexpected = _unexpected_weights(result.unexpected_keys, state_dict)
    if _left_over and _left_over[0]() is not module and _left_over[1] == given:
        # One dict is loaded into each part of a model in turn, as into the stages of a pipeline.
        untaken = set(unexpected)
        unexpected, continues = [key for key in _left_over[2] if key in untaken], True
    send_load(module, {"missing": missing, "unexpected": unexpected, "tied": tied}, continues=continues)
    _left_over = (weakref.ref(module), given, unexpected) if unexpected and not missing else None
    _partial, _refused = (weakref.ref(module), given) if missing else None, None


def _storage_of(tensor: Any) -> object:
    plain = type(tensor).__name__ in ("Tensor", "Parameter") and not tensor.is_sparse
    return (tensor.data_ptr(), tensor.shape) if plain and tensor.data_ptr() else id(tensor)
