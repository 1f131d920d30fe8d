"""Predicts the evaluation examples from converted weights: `python -m farm.jobs.infer WEIGHTS OUT`."""

import argparse
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from farm.jobs.outputs import predict, write_predictions
from farm.jobs.ranks import prepare_device
from farm.jobs.tasks import TASKS, Task


def infer(task: Task, weights: Path, out: Path, device: torch.device) -> None:
    model = task.model()
    try:
        model.load_state_dict(load_file(weights))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise SystemExit(f"error: cannot load {weights}: {error}") from None
    # The `state_keys` check reads this line when the probe is off.
    print("All keys loaded successfully!")
    _, (inputs, _) = task.data()
    write_predictions(predict(model.to(device), inputs.to(device)), out)
    print(f"wrote {len(inputs)} predictions to {out}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Predicts the evaluation examples from converted weights.")
    parser.add_argument("weights", type=Path, help="a safetensors file that farm.jobs.convert wrote")
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--model", choices=TASKS, default="lm", help="the model that the weights belong to")
    arguments = parser.parse_args()
    infer(TASKS[arguments.model], arguments.weights, arguments.out, prepare_device())


if __name__ == "__main__":
    main()
