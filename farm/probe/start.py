"""What happens when one of the job's Python processes starts. Nothing heavy is imported until the job does it."""

from __future__ import annotations

import faulthandler
import importlib
import os
import sys
from typing import Any

from .. import channel
from .imports import AfterImport, FarmAsLastResort
from .stage import STAGE, confine_gpus

_LIGHTNING = ".trainer.connectors.logger_connector.logger_connector"
_ATTACHMENTS = {
    "torch": "torch_hooks.attach",
    "torch.distributed.fsdp.fully_sharded_data_parallel": "torch_hooks.attach_fsdp",
    "deepspeed.runtime.engine": "deepspeed_hooks.attach",
    "transformers.modeling_utils": "loads.attach_transformers",
    "transformers.trainer_callback": "trackers.attach_trainer",
    "lightning.pytorch" + _LIGHTNING: "trackers.attach_lightning",
    "pytorch_lightning" + _LIGHTNING: "trackers.attach_lightning",
    "wandb": "trackers.attach_wandb",
}


def start() -> None:
    confine_gpus()
    if "FARM_REAL_HOME" in os.environ:
        _own("private_ray.restore_home")()
    if STAGE["copy"]:
        _own("isolation.prefer_copy")(*STAGE["copy"])
    probing = STAGE["probe"] and channel.FOLDER_VARIABLE in os.environ

    def imported(name: str, module: Any) -> None:
        if name == "ray":
            _own("private_ray.attach")(module)
        elif name == "torch":
            confine_gpus()
        if probing and name in _ATTACHMENTS:
            _own("guard.safely")(lambda: _own(_ATTACHMENTS[name])(module))

    sys.meta_path.insert(0, AfterImport({"ray", "torch", *(_ATTACHMENTS if probing else ())}, imported))
    sys.meta_path.append(FarmAsLastResort())
    if probing:
        offer_stacks()


def _own(name: str) -> Any:
    module, _, member = name.partition(".")
    return getattr(importlib.import_module(f".{module}", __package__), member)


def offer_stacks() -> None:
    """Lets the runner ask for this process's stacks. Called again once the rank is known, and after a fork."""
    try:
        path = os.path.join(os.environ[channel.FOLDER_VARIABLE], channel.STACKS, str(os.getpid()))
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.write(file, f"rank={channel.rank()}\n".encode())
        faulthandler.register(channel.STACKS_SIGNAL, file, all_threads=True)
    except (OSError, RuntimeError):
        return
