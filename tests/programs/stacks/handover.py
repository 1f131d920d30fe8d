"""Loops that hand a bfloat16 model's gradients to master weights, soundly or not: handover.py OPTION[-OPTION]..."""

import functools
import sys

import torch
from parts import MICRO_BATCHES, STEPS, batch, loss_of, network, run


def train(*options):
    model = network().bfloat16()
    parameters = list(model.parameters())
    masters = [each.detach().float() for each in parameters]
    if "twin" in options:
        (twin := network()).load_state_dict(model.state_dict())
        masters = list(twin.parameters())
    if "hooks" in options:
        for each, master in zip(parameters, masters, strict=True):
            each.register_hook(lambda gradient, master=master: setattr(master, "grad", gradient.float()))
    optimizer = torch.optim.AdamW(masters, lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled="scaler" in options)
    for step in range(STEPS):
        sums = [torch.zeros_like(each) for each in masters]
        if "stale" not in options:
            optimizer.zero_grad()
        for micro in range(MICRO_BATCHES):
            if {"wiped", "summed"} & set(options) or not (micro or "not_cleared" in options):
                model.zero_grad()
            scaler.scale(loss_of(model, batch(MICRO_BATCHES * step + micro, dtype=torch.bfloat16))).backward()
            sums = [total + each.grad for total, each in zip(sums, parameters, strict=True)]
        if "clips_model_first" in options:
            torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        for each, master, total in zip(parameters, masters, sums, strict=True) if "hooks" not in options else ():
            master.grad = total if "summed" in options else each.grad.float() / (1 + ("averaged" in options))
        if "freed" in options:
            model.zero_grad()
        if "scaler" in options and "clips_scaled" not in options:
            scaler.unscale_(optimizer)
        if not {"clips_model_first", "clips_late"} & set(options):
            torch.nn.utils.clip_grad_norm_(parameters if "clips_model" in options else masters, 0.1)
        scaler.step(optimizer)
        scaler.update()
        if "clips_late" in options:
            torch.nn.utils.clip_grad_norm_(masters, 0.1)
        for each, master in list(zip(parameters, masters, strict=True))["not_copied" in options :]:
            each.data.copy_(master.detach())


run({case: functools.partial(train, *case.split("-")) for case in sys.argv[1:]}, lambda _: 1)
