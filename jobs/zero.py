"""The DeepSpeed engine: ZeRO 1, 2 and 3."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from farm.jobs.engine import Loss, optimizer_and_scheduler
from farm.jobs.ranks import Ranks
from farm.jobs.settings import MAX_GRAD_NORM, Settings
from farm.jobs.tasks import Batch

BUCKET_ELEMENTS = 100_000


def deepspeed_config(settings: Settings) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": settings.batch_size,
        "gradient_accumulation_steps": settings.accumulate,
        "gradient_clipping": MAX_GRAD_NORM,
        "zero_optimization": {
            "stage": int(settings.engine.removeprefix("zero")),
            # The defaults would allocate gigabytes of buckets, and would not shard parameters as small as ours.
            "reduce_bucket_size": BUCKET_ELEMENTS,
            "allgather_bucket_size": BUCKET_ELEMENTS,
            "stage3_param_persistence_threshold": 0,
        },
    }


class ZeroEngine:
    def __init__(self, model: nn.Module, settings: Settings, ranks: Ranks) -> None:
        # DeepSpeed reads these even where the process group exists already.
        os.environ.setdefault("LOCAL_RANK", "0")
        os.environ.setdefault("DS_ACCELERATOR", ranks.device.type)
        import deepspeed

        # On a CPU, DeepSpeed would spend most of a minute compiling its own all-reduce. Gloo's is enough.
        getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
        # ZeRO-3 would repeat this warning at every step.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

        optimizer, self.scheduler = optimizer_and_scheduler(model, settings)
        self.engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, lr_scheduler=self.scheduler, config=deepspeed_config(settings)
        )

    def step(self, batches: Sequence[Batch], loss_fn: Loss) -> tuple[float, float]:
        losses = []
        for inputs, targets in batches:
            loss = loss_fn(self.engine(inputs), targets)
            losses.append(loss.detach().clone())
            # DeepSpeed divides the loss itself, and updates only on the last micro-batch.
            self.engine.backward(loss)
            self.engine.step()
        return torch.stack(losses).mean().item(), float(self.engine.get_global_grad_norm())

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(str(folder))

    def load(self, folder: Path) -> None:
        loaded, _ = self.engine.load_checkpoint(str(folder))
        # DeepSpeed only warns, and would train from scratch.
        if loaded is None:
            raise SystemExit(f"error: {folder} holds no DeepSpeed checkpoint")
