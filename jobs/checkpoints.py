"""Saves checkpoints atomically, with everything that an exact resume needs."""

import base64
import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from farm.jobs.engine import Engine
from farm.jobs.ranks import Ranks
from farm.jobs.settings import Settings
from farm.jobs.tasks import Batches

PROGRESS_FILE = "progress.json"
FINAL = "final"


def read_progress(folder: Path) -> dict[str, Any]:
    try:
        progress: dict[str, Any] = json.loads((folder / PROGRESS_FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: no checkpoint at {folder}: {error}") from None
    return progress


def rng_state(device: torch.device) -> str:
    """Returns the state of the random generator that dropout uses."""
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return base64.b64encode(state.numpy().tobytes()).decode()


def set_rng_state(text: str, device: torch.device) -> None:
    state = torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)


def _rename(partial: Path, folder: Path) -> None:
    replaced = folder.with_name(f".{folder.name}.replaced")
    if folder.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        folder.rename(replaced)
    partial.rename(folder)
    shutil.rmtree(replaced, ignore_errors=True)


@dataclass
class Checkpoints:
    """Manages the `step-N` folders under `--out`. Every rank must call every method."""

    settings: Settings
    ranks: Ranks
    engine: Engine
    batches: Batches
    saved_step: int | None = None

    def recipe(self) -> dict[str, Any]:
        """Returns the settings that a resume must not change."""
        names = ("model", "engine", "batch_size", "accumulate", "lr", "seed")
        fixed = {name: getattr(self.settings, name) for name in names}
        return fixed | {"world_size": self.ranks.world_size, "device": self.ranks.device.type}

    def folder(self, step: int) -> Path:
        return self.settings.out / f"step-{step}"

    def save(self, step: int) -> None:
        folder = self.folder(step)
        partial = folder.with_name(f".{folder.name}.partial")
        if self.ranks.is_main:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
        dist.barrier()
        self.engine.save(partial)
        # This is also a barrier: once it returns, every rank has written its shard.
        rng = self.ranks.gather(rng_state(self.ranks.device))
        if self.ranks.is_main:
            progress = {"step": step, "recipe": self.recipe(), "data_position": self.batches.position, "rng": rng}
            (partial / PROGRESS_FILE).write_text(json.dumps(progress))
            _rename(partial, folder)
        dist.barrier()
        # A node with a disk of its own still has its shards under the temporary name.
        if not self.ranks.is_main and partial.exists():
            with suppress(FileNotFoundError):
                partial.rename(folder)
        self.saved_step = step
        self.ranks.print_once(f"saved {folder}")

    def save_final(self, step: int) -> None:
        """Points the link `final` at this step's checkpoint, which a periodic save may have written already."""
        if self.saved_step != step:
            self.save(step)
        if self.ranks.is_main:
            link = self.settings.out / f".{FINAL}.partial"
            link.unlink(missing_ok=True)
            link.symlink_to(self.folder(step).name, target_is_directory=True)
            link.replace(self.settings.out / FINAL)
        self.ranks.print_once(f"marked {self.folder(step)} as final")

    def restore(self, folder: Path) -> int:
        """Loads a checkpoint, and returns the step at which it was saved."""
        progress = read_progress(folder)
        for name, value in self.recipe().items():
            if progress["recipe"][name] != value:
                raise SystemExit(f"error: {folder} was trained with {name} {progress['recipe'][name]}, not {value}")
        step: int = progress["step"]
        if step >= self.settings.steps:
            raise SystemExit(f"error: {folder} has done {step} steps, so --steps {self.settings.steps} leaves none")
        self.engine.load(folder)
        self.batches.position = progress["data_position"]
        set_rng_state(progress["rng"][self.ranks.rank], self.ranks.device)
        self.ranks.print_once(f"resumed from {folder}")
        return step
