"""Trains a healthy model while something that only the probe touches raises an error: odd.py CASE [nan]

torch is imported once, and each of several comma-separated cases runs in a fork that reports as a rank of its own.
"""

import atexit
import importlib
import os
import sys

import torch
from torch import nn


def in_probe(function):
    frame = sys._getframe()
    while frame and not (frame.f_code.co_name == function and frame.f_globals["__name__"].startswith("_farm")):
        frame = frame.f_back
    return frame is not None


def refusing(tensor, *functions):
    """Returns the tensor as a subclass that raises an error when one of the probe's functions detaches it."""

    class Refusing(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def detach(self):
            if any(map(in_probe, functions)):
                raise RuntimeError("not\nfor you")
            return super().detach()

    return tensor.as_subclass(Refusing)


def train(case):
    torch.manual_seed(0)
    step = 0

    class Model(nn.ModuleDict):
        def named_parameters(self, *args, **kwargs):
            if case == "model" and in_probe("find_model"):
                raise RuntimeError("no names")
            return super().named_parameters(*args, **kwargs)

    class Optimizer(torch.optim.SGD):
        def __getattribute__(self, name):
            if (case, name) == ("steps", "found_inf") and step == 4 and in_probe("_begin_update"):
                raise RuntimeError("no such flag")
            if name == "state" and (case, step) in (("parameters", 4), ("early", 1)) and in_probe("send_report"):
                raise RuntimeError("no state")
            if (case, name) == ("fingerprints", "state") and in_probe("before_update"):
                raise RuntimeError("no state")
            return super().__getattribute__(name)

    class Shards(dict):
        def __iter__(self):
            return 1 / 0 if in_probe("_note_load") else super().__iter__()

    model = Model({"body": nn.Linear(2, 1), "late": nn.Linear(2, 1)})
    if case == "loads":
        first, *rest = model.state_dict().items()
        model.load_state_dict(dict([first]), strict=False)
        model.load_state_dict(Shards(rest), strict=False)
    optimizer = Optimizer(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=case == "scaling")
    if case == "memory":
        os.pread = None
    for step in range(1, 41):
        for _ in range(2):
            loss = sum((model[name](torch.ones(2)) - 9).square().sum() for name in list(model)[: 1 + (step > 4)]) / 2
            loss = loss * torch.nan if "nan" in sys.argv and step == 20 else loss
            scaler.scale(refusing(loss, {"loss": "_loss_of", "scaling": "note_scaling"}.get(case))).backward()
        if case == "scaling" and step == 9:
            model["body"].bias.grad.fill_(torch.inf)
        scaler.unscale_(optimizer)
        if case in ("clip", "norm"):
            model["body"].bias.grad = refusing(model["body"].bias.grad, "norm")
        if case == "clip":
            nn.utils.clip_grad_value_(model.parameters(), 5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print(f"step={step} loss={loss.item()}")
    # An epoch may end inside an accumulation window.
    model["body"](torch.ones(2)).sum().backward()
    try:
        optimizer.step(lambda: 1 / 0)
    except ZeroDivisionError:
        print("the job's own error reached it")


if __name__ == "__main__":
    # Optimizers import this on first use, which takes longer than all the training.
    importlib.import_module("torch._dynamo")
    for number, case in enumerate(sys.argv[1].split(",")):
        if not os.fork():
            os.environ["RANK"] = str(number)
            train(case)
            atexit._run_exitfuncs()
            os._exit(0)
        assert os.wait()[1] == 0, case
