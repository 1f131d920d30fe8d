"""Trains, resumes, converts and infers with every engine in one launch, since DeepSpeed is slow to import."""

import sys
from pathlib import Path

from farm.jobs.convert import convert
from farm.jobs.infer import infer
from farm.jobs.ranks import process_group
from farm.jobs.settings import parse_settings
from farm.jobs.tasks import TASKS
from farm.jobs.train import train


def main(out, *cases):
    with process_group() as ranks:
        for case in cases:
            model, engine = case.split("-")
            folder = Path(out, case)
            # 64 examples a rank and step: the resume begins inside an epoch and goes on into the next.
            common = ["--model", model, "--engine", engine, "--steps", "20", "--batch-size", "32"]
            for arguments in (
                ["--out", f"{folder}/train", "--save-every", "13"],
                ["--out", f"{folder}/resume", "--resume", f"{folder}/train/step-13"],
            ):
                train(parse_settings(common + arguments), TASKS[model], ranks)
            if ranks.is_main:
                for run in ("train", "resume"):
                    convert(folder / run / "final", folder / f"{run}.safetensors")
                infer(TASKS[model], folder / "resume.safetensors", folder / "inferred.json", ranks.device)


if __name__ == "__main__":
    main(*sys.argv[1:])
