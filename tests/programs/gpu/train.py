"""Trains on `cuda` or on a `stand-in` for it: train.py DEVICE CASE...

Each case runs in a fork that reports as a rank of its own, and writes what the meter saw to CASE.json. The recorder
runs only in the first.
"""

import atexit
import copy
import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import meter
import stand_in
import torch
from _farm.channel import report
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

KIND = sys.argv[1]
DEVICE = stand_in.DEVICE if KIND == "stand-in" else torch.device(KIND)
# Both are odd, so that the values of a half-precision matrix fill no whole number of words.
WORDS, WIDTH = 8191, 33


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.norm = nn.Embedding(WORDS, WIDTH), nn.Dropout(0.1), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        # Like a convolution's in `channels_last`, these weights are not contiguous.
        self.head.weight = nn.Parameter(self.head.weight.detach().T.contiguous().T)
        self.register_buffer("center", torch.zeros(WIDTH))

    def forward(self, tokens):
        x = self.drop(self.embed(tokens))[:, None]
        return self.head(self.norm(functional.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0]))


def place(module, dtype=torch.float32):
    for each in (*module.parameters(), *module.buffers()):
        each.data = each.data.to(DEVICE, dtype)
    return module


def updates(count):
    for step in range(1, count + 1):
        meter.state["update"] = step
        yield step
        stand_in.end_update()
    meter.state["update"] = 0


def batches():
    loader = DataLoader(torch.randint(WORDS, (18, 6)), batch_size=2, shuffle=True)
    while True:
        yield from (each.to(DEVICE, non_blocking=True) for each in loader)


def loss_of(model, tokens):
    return functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())


def evaluate(model):
    model.eval()
    with torch.no_grad():
        loss_of(model, torch.randint(WORDS, (2, 6)).to(DEVICE))
    model.train()


def language_model():
    """It has what wakes each watcher: epochs, evaluations, clipping, a schedule, a save and an average in bfloat16."""
    model, data = place(LanguageModel(), torch.bfloat16), batches()
    average = place(LanguageModel(), torch.bfloat16).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    for step in updates(40):
        (loss := loss_of(model, next(data))).backward()
        meter.state.setdefault("losses", []).append(loss.item())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        torch._foreach_lerp_([each.data for each in average.parameters()], [x.data for x in model.parameters()], 0.5)
        if step % 8 == 7:
            evaluate(model)
        if step == 5:
            torch.save({"step": step}, "step_5.pt")


def master_weights():
    model, data = place(LanguageModel(), torch.bfloat16), batches()
    masters = [each.detach().float() for each in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=1e-4)
    for _ in updates(17):
        loss_of(model, next(data)).backward()
        for master, each in zip(masters, model.parameters(), strict=True):
            master.grad, each.grad = each.grad.float(), None
        optimizer.step()
        for master, each in zip(masters, model.parameters(), strict=True):
            each.data.copy_(master)


def small(outputs=4):
    return place(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs)))


def inputs():
    return torch.randn(8, 4).to(DEVICE)


def regress(model):
    x = inputs()
    return (model(x) - x).square().mean()


def dead_layer():
    model = small()
    model.register_parameter("dead", nn.Parameter(torch.ones(4).to(DEVICE)))
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), new_scaler()
    for _ in updates(33):
        optimizer.zero_grad()
        scaler.scale(regress(model)).backward()
        scaler.step(optimizer)
        scaler.update()


def not_cleared_later():
    model = small()
    optimizer = torch.optim.Adam(model.parameters())
    for step in updates(40):
        if step < 20:
            optimizer.zero_grad()
        regress(model).backward()
        optimizer.step()


def teacher():
    model = small(3)
    frozen, optimizer = copy.deepcopy(model).eval().requires_grad_(False), torch.optim.Adam(model.parameters())
    place(frozen)
    data = DataLoader(torch.randn(112, 4), batch_size=8)
    stream = (x.to(DEVICE) for _ in range(3) for x in data)
    for _ in updates(33):
        x = next(stream)
        with torch.no_grad():
            frozen(-x)
        optimizer.zero_grad()
        functional.cross_entropy(model(x), (x[:, 0] > 1).long()).backward()
        optimizer.step()


def gan():
    generator, critic = small(), small(1)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, generator)]
    for step in updates(30):
        optimizers[0].zero_grad()
        (critic(generator(inputs()).detach()) - critic(inputs())).mean().backward()
        optimizers[0].step()
        if step % 14 == 0:
            optimizers[1].zero_grad()
            (-critic(generator(inputs()))).mean().backward()
            optimizers[1].step()


def many_micro_batches():
    model = place(nn.Linear(4, 4, bias=False))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-4), inputs()
    for step in updates(14):
        for _ in range(64 if step in (1, 13, 14) else 1):
            model.weight.mul(x[0]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def new_scaler():
    return torch.amp.GradScaler(DEVICE.type)


def overflow_at_once():
    model, scaler = small(), new_scaler()
    optimizer = torch.optim.Adam(model.parameters())
    for step in updates(4):
        optimizer.zero_grad()
        scaler.scale(regress(model)).backward()
        model[0].bias.grad *= torch.nan if step == 1 else 1
        scaler.unscale_(optimizer)
        report(step, grad_norm=nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        scaler.step(optimizer)
        scaler.update()


def peak():
    model = small()
    optimizer = torch.optim.Adam(model.parameters())
    for step in updates(6):
        activations = torch.ones((8 if step == 2 else 1) << 18, device=DEVICE)
        regress(model).backward()
        del activations
        optimizer.step()
        optimizer.zero_grad()
        meter.state.setdefault("peaks", []).append(torch.cuda.max_memory_allocated())
        if step == 4:
            torch.cuda.reset_peak_memory_stats()


def nan_in_the_last_update():
    model = small()
    optimizer = torch.optim.Adam(model.parameters())
    for step in updates(14):
        (regress(model) * (torch.nan if step == 14 else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()


def exits_at_once():
    nan_in_the_last_update()
    os._exit(0)


def is_killed():
    """As Ray kills a worker that has finished its task."""
    nan_in_the_last_update()
    deadline = time.monotonic() + 20
    while '"loss":NaN' not in _own_events() and time.monotonic() < deadline:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def _own_events():
    lines = Path(os.environ["FARM_CHANNEL"], "events").read_text().splitlines()
    return "".join(line for line in lines if f'"rank":{os.environ["RANK"]},' in line)


def run(case):
    torch.manual_seed(0)
    if KIND == "stand-in":
        stand_in.on_wait = meter.note_wait
        stand_in.install()
    else:
        meter.listen_to_cuda()
    if case in ("language_model", "master_weights"):
        meter.install()
    globals()[case]()
    atexit._run_exitfuncs()
    Path(f"{case}.json").write_text(json.dumps(meter.state))


# Optimizers import this on first use, which takes longer than all the training. It may begin CUDA, which no fork survives.
if KIND != "cuda":
    importlib.import_module("torch._dynamo")
for rank, case in enumerate(sys.argv[2:]):
    if not (child := os.fork()):
        os.environ["RANK"] = str(rank)
        run(case)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == (signal.SIGKILL if case == "is_killed" else 0), case
