"""Turns a training checkpoint into one safetensors file: `python -m farm.jobs.convert CHECKPOINT OUT`."""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file

from farm.jobs.checkpoints import read_progress
from farm.jobs.engine import STATE_FILE
from farm.jobs.outputs import atomic_write
from farm.jobs.ranks import limit_threads


def convert(checkpoint: Path, out: Path) -> None:
    if read_progress(checkpoint)["recipe"]["engine"] == "ddp":
        state = torch.load(checkpoint / STATE_FILE, map_location="cpu", weights_only=True)["model"]
    else:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        state = get_fp32_state_dict_from_zero_checkpoint(str(checkpoint))
    # ZeRO's tensors are views of one flat buffer, and safetensors refuses tensors that share memory.
    weights = {name: tensor.detach().clone() for name, tensor in state.items()}
    with atomic_write(out) as partial:
        save_file(weights, partial, metadata={"format": "pt"})
    print(f"wrote {len(weights)} tensors to {out}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Turns a training checkpoint into one safetensors file.")
    parser.add_argument("checkpoint", type=Path, help="a folder that farm.jobs.train wrote")
    parser.add_argument("out", type=Path, help="the safetensors file to write")
    arguments = parser.parse_args()
    limit_threads()
    convert(arguments.checkpoint, arguments.out)


if __name__ == "__main__":
    main()
