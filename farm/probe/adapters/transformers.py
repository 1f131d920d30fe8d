"""Sees what transformers' Trainer logs, and which keys `from_pretrained` could not load."""

import functools
from typing import Any

from .. import loads
from ..hooks import Hook
from ..imports import when_imported
from ..script_metrics import send_logged

_LOG = Hook("Trainer.log", "script_metrics")
_PRETRAINED = Hook("from_pretrained", "loads")


def _on_log(_: Any, handler: Any, args: Any, state: Any, control: Any, logs: Any, **__: Any) -> None:
    if state.is_world_process_zero:
        send_logged(_LOG, "framework", state.global_step, logs)


def _on_pretrained(model: Any, info: Any) -> None:
    mismatched = [each if isinstance(each, str) else each[0] for each in info["mismatched_keys"]]
    keys = {"missing": info["missing_keys"], "unexpected": info["unexpected_keys"], "mismatched": mismatched}
    loads.send_load(model, {name: sorted(listed) for name, listed in keys.items()}, whole=True)


def _wrap_from_pretrained(module: Any) -> None:
    original = module.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        with loads.unreported():
            result = original(cls, *args, **{**kwargs, "output_loading_info": True})
        if not isinstance(result, tuple):
            return result
        _PRETRAINED.run(_on_pretrained, *result)
        return result if kwargs.get("output_loading_info") else result[0]

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def attach(_: Any) -> None:
    when_imported("transformers.modeling_utils", lambda module: loads.HOOK.run(_wrap_from_pretrained, module))
    when_imported("transformers.trainer_callback", lambda module: _LOG.after(module, "CallbackHandler.on_log", _on_log))
