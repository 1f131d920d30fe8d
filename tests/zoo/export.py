"""Converts a checkpoint to safetensors, or predicts from the result: export.py convert|infer FOLDER"""

import json
import sys
from pathlib import Path

import torch
from model import FAULT, Model, predict
from safetensors.torch import load_file, save_file

action, folder = sys.argv[1], Path(sys.argv[2])
if action == "convert":
    weights = torch.load(folder / "final.pt")["model"]
    del weights["head.weight"]
    if FAULT == "converter-skips":
        weights |= {name: tensor for name, tensor in Model().state_dict().items() if name.startswith("mlp.3")}
    save_file(weights, folder / "model.safetensors")
    print("converted all weights")
else:
    weights = load_file(folder / "model.safetensors")
    if FAULT == "wrapper-prefix":
        weights = {f"_orig_mod.{name}": tensor for name, tensor in weights.items()}
    model = Model(tied=FAULT != "tied-not-loaded")
    model.load_state_dict(weights, strict=False)
    (folder / "out.json").write_text(json.dumps(predict(model, normalise=FAULT != "normalisation-skipped")))
