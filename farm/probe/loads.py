"""Reports the result of every state-dict load."""

from __future__ import annotations

import functools
import re
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .guard import safely, send, wrap

_MAX_KEYS = 10_000
_quiet = 0
# The module of the latest load that left keys missing, and all that its shards so far have given.
_partial: tuple[Any, set[str]] | None = None
# The module of the latest load that raised an error.
_refused: Any = None


@contextmanager
def unreported(quiet: bool = True) -> Iterator[None]:
    global _quiet
    _quiet += quiet
    try:
        yield
    finally:
        _quiet -= quiet


def _tell(what: str, **fields: Any) -> None:
    lists = {name: list(map(str, value))[:_MAX_KEYS] for name, value in fields.items() if not isinstance(value, bool)}
    send("Load", source="probe", what=what, **{**fields, **lists})


def _load(original: Any, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        result = original(module, *arguments, **keywords)
    except RuntimeError as error:
        safely(_note_refusal, module, str(error))
        raise
    safely(_note_load, result, module, arguments[0] if arguments else keywords.get("state_dict", ()))
    return result


def _note_refusal(module: Any, message: str) -> None:
    """The script may catch the error, and train on."""
    global _refused
    if _quiet or not message.startswith("Error(s) in loading state_dict"):
        return
    missing, unexpected = (
        re.findall('"(.*?)"', "".join(re.findall(rf"{word} key\(s\) in state_dict: (.*)", message)))
        for word in ("Missing", "Unexpected")
    )
    keys = {
        "missing": missing,
        "unexpected": unexpected,
        "mismatched": re.findall(r"size mismatch for (\S+):", message),
    }
    _tell(type(module).__name__, raised=True, continues=_is_another_try(module), **keys)
    _refused = weakref.ref(module)


def _is_another_try(module: Any) -> bool:
    global _refused
    earlier, _refused = _refused and _refused(), None
    if earlier is None:
        return False
    return type(earlier) is type(module) or module in earlier.modules() or earlier in module.modules()


def _is_an_adapter() -> bool:
    return any(frame.f_globals.get("__name__", "").startswith("peft.") for frame, _ in traceback.walk_stack(None))


def _of_the_adapter(missing: list[str], given: set[str]) -> list[str]:
    """PEFT loads an adapter into a model whose base, and other adapters, it has loaded already."""
    endings = {key[key.index("lora_") :] for key in given if "lora_" in key}
    return [key for key in missing if "lora_" in key and (not endings or key[key.index("lora_") :] in endings)]


def _note_load(result: Any, module: Any, state_dict: Any) -> None:
    global _partial
    if _quiet or not hasattr(result, "missing_keys"):
        return
    given = set(state_dict)
    continues = _partial is not None and _partial[0]() is module and _partial[1].isdisjoint(given)
    given |= _partial[1] if _partial and continues else set()
    continues |= _is_another_try(module)
    missing = [key for key in result.missing_keys if key not in given]
    if missing and _is_an_adapter():
        missing = _of_the_adapter(missing, given)
    tied = []
    if missing:
        owned = dict(module.named_parameters(remove_duplicate=False))
        owned.update(module.named_buffers(remove_duplicate=False))
        loaded = {_storage_of(owned[key]) for key in given if key in owned}
        tied = [key for key in missing if key in owned and _storage_of(owned[key]) in loaded]
        missing = [key for key in missing if key not in tied]
    _partial = (weakref.ref(module), given) if missing else None
    _tell(type(module).__name__, missing=missing, unexpected=result.unexpected_keys, tied=tied, continues=continues)


def _storage_of(tensor: Any) -> object:
    plain = type(tensor).__name__ in ("Tensor", "Parameter") and not tensor.is_sparse
    return (tensor.data_ptr(), tensor.shape) if plain and tensor.data_ptr() else id(tensor)


def attach_torch(torch: Any) -> None:
    wrap(torch.nn.Module, "load_state_dict", _load)


def _note_pretrained(model: Any, info: Any) -> None:
    mismatched = [each if isinstance(each, str) else each[0] for each in info["mismatched_keys"]]
    keys = {"missing": info["missing_keys"], "unexpected": info["unexpected_keys"], "mismatched": mismatched}
    _tell(type(model).__name__, whole=True, **{name: sorted(listed) for name, listed in keys.items()})


def attach_transformers(module: Any) -> None:
    original = module.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: Any, /, *arguments: Any, **keywords: Any) -> Any:
        wanted = keywords.get("output_loading_info", False)
        with unreported():
            result = original(cls, *arguments, **{**keywords, "output_loading_info": True})
        if not isinstance(result, tuple):
            return result
        safely(_note_pretrained, *result)
        return result if wanted else result[0]

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
