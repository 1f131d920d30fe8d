"""What the runner says of the stage, and the GPUs that it may not leave."""

from __future__ import annotations

import json
import os
from typing import Any

STAGE: dict[str, Any] = json.loads(os.environ["FARM_STAGE"])


def confine_gpus() -> None:
    """A launcher such as `deepspeed --num_gpus 2` writes 0,1, and means the first two that it was given."""
    own: list[str] = STAGE["devices"]
    asked = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in (asked or "").split(",") if name.strip() not in ("", "-1")]
    if asked is None or not set(names) <= set(own):
        meant = [own[int(name)] for name in names if name.isdecimal() and int(name) < len(own)]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(meant or own)
