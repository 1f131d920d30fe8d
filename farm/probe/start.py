"""Runs as each of the job's Python processes starts. No adapter is read until the job imports its framework."""

import functools
import importlib
import os
import sys

from .. import channel
from . import stage
from .hooks import STEP_SIGNALS, Hook
from .imports import CallbackFinder, FarmFinder, when_imported


def start() -> None:
    stage.confine_gpus()
    stage.share_threads()
    stage.restore_home()
    if stage.STAGE["copy"]:
        from .isolation import prefer_copy

        prefer_copy(*stage.STAGE["copy"])
    sys.meta_path[:] = [CallbackFinder(), *sys.meta_path, FarmFinder()]
    if stage.STAGE.get("seed") is not None:
        from .seeding import seed_process

        seed_process(stage.STAGE["seed"])
    # The script may have set CUDA_VISIBLE_DEVICES itself by then.
    when_imported("torch", lambda _: stage.confine_gpus())
    # Ray's adapter measures nothing, and a job needs it even with the probe off.
    packages = ["ray"]
    if stage.STAGE["probe"] and channel.FOLDER_VARIABLE in os.environ:
        files = os.listdir(os.path.join(os.path.dirname(__file__), "adapters"))
        packages = [file.removesuffix(".py") for file in files if not file.startswith("_")]
        stage.enable_stack_dumps()
    for name in packages:
        # An adapter that cannot even be loaded has not said which signals it gives, so all are in doubt.
        hook = Hook(name, *STEP_SIGNALS, "loads", "script_metrics")
        when_imported(name, functools.partial(hook.run, _attach, name))


def _attach(name: str, package: object) -> None:
    importlib.import_module(f".adapters.{name}", __package__).attach(package)
