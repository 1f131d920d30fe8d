"""Tells the runner which Python can read the job's checkpoints, and where they are."""

import json
import os
import sys
from typing import Any

from .. import channel
from .hooks import Hook

HOOK = Hook("checkpoint finding", "saves")


def _note(**fields: str) -> None:
    with open(os.path.join(os.environ[channel.FOLDER_VARIABLE], channel.SAVES_FILE), "a") as file:
        file.write(json.dumps(fields) + "\n")


def note_python() -> None:
    HOOK.run(_note, python=sys.executable)


def note_save(path: Any) -> None:
    if isinstance(path, (str, os.PathLike)) and "://" not in os.fspath(path):
        _note(saved=os.path.abspath(path), python=sys.executable)
