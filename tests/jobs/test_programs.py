import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.artifacts.inspecting import inspected

CASES = ["lm-ddp", "policy-zero1", "lm-zero2", "policy-zero3"]


def test_every_engine_resumes_exactly_converts_and_infers(tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [*launch, "--nproc-per-node=2", Path(__file__).with_name("matrix.py"), tmp_path, *CASES],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for folder in (tmp_path / case for case in CASES):
        whole, resumed = (load_file(folder / f"{run}.safetensors") for run in ("train", "resume"))
        assert all(np.array_equal(whole[name], resumed[name]) for name in whole)
        inferred, expected = (
            json.loads((folder / name).read_text())["predictions"]
            for name in ("inferred.json", "train/predictions.json")
        )
        assert np.allclose(inferred, expected, atol=1e-5)
        assert sorted(each.name for each in (folder / "train").iterdir()) == [
            "final",
            "predictions.json",
            "step-13",
            "step-20",
        ]
        # The farm's own reading of the shards agrees with DeepSpeed's.
        for source, status in (("final", "passed"), ("step-13", "regressed")):
            stage = {
                "kind": "convert",
                "checkpoint": str(folder / "train.safetensors"),
                "source_checkpoint": str(folder / "train" / source),
            }
            assert inspected((folder / "train.safetensors").touch, **stage).status == status


def test_a_last_step_that_is_a_periodic_save_is_saved_once_and_marked_final(tmp_path):
    words = [sys.executable, "-m", "farm.jobs.train", "--steps=4", "--save-every=2", f"--out={tmp_path}"]
    printed = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert printed.count("saved") == 2 and (tmp_path / "final").resolve() == tmp_path / "step-4"
