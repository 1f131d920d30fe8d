"""Each file here listens to the job's calls for one purpose. Its `attach` runs once the job has imported torch."""

import importlib
import os

from ..hooks import Hook


def attach() -> None:
    for file in sorted(os.listdir(os.path.dirname(__file__))):
        if not file.startswith("_"):
            name = file.removesuffix(".py")
            Hook(name).run(_attach, name)


def _attach(name: str) -> None:
    importlib.import_module(f".{name}", __package__).attach()
