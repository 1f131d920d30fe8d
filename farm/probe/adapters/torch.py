"""Attaches the probe to plain torch, and so to all that is built on it. The `_torch_*` files beside it do the work."""

from typing import Any

import torch

from .. import loader_calls, loads, models, module_calls, saves, watchers
from ..hooks import Hook
from ..imports import when_imported
from ..training import MODEL, call_engine, tracker
from . import (
    _megatron,
    _torch_backward,
    _torch_clipping,
    _torch_compile,
    _torch_loop,
    _torch_saves,
    _torch_scaling,
    _torch_steps,
)

_PLATEAU = Hook("ReduceLROnPlateau", "fingerprints")


def _attach_to_fsdp(module: Any) -> None:
    MODEL.after(module, "FullyShardedDataParallel.__init__", lambda _, model, *__, **___: models.note_module(model))


def _attach_to_checkpoints(module: Any) -> None:
    # Its dummy step is otherwise known only if no backward pass, not even a trial one, has come since the last step.
    Hook("distributed checkpoints").wrap(module, "_init_optim_state", call_engine)


def _note_plateau(*_: Any, **__: Any) -> None:
    tracker.fingerprints.adaptive_lr = True


def attach(_: Any) -> None:
    _torch_steps.attach()
    _torch_backward.attach()
    _torch_steps.SCALING.run(_torch_scaling.attach)
    _megatron.attach()
    _torch_clipping.attach()
    _torch_compile.attach()
    saves.HOOK.run(_torch_saves.attach)
    MODEL.run(models.track_modules)
    _PLATEAU.after(torch, "optim.lr_scheduler.ReduceLROnPlateau.__init__", _note_plateau)
    _torch_compile.LOOP.run(_torch_loop.attach)
    module_calls.HOOK.run(module_calls.attach)
    loader_calls.HOOK.run(loader_calls.attach)
    watchers.attach()
    loads.HOOK.wrap(torch, "nn.Module.load_state_dict", loads.load_state_dict)
    when_imported("torch.distributed.checkpoint.state_dict", _attach_to_checkpoints)
    when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", _attach_to_fsdp)
