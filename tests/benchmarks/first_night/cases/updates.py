"""Faults that keep parameters from learning, from the start or from midway."""

import copy

import torch
import torch.nn.functional as F
from common import (
    FAULT,
    FEATURES,
    Block,
    Transformer,
    cluster_set,
    clusters,
    launch,
    log,
    mlp,
    sentences,
    token_loss,
)
from torch import nn
from torch.utils.data import DataLoader


def draft_model():
    model = Transformer(Block()).to(torch.bfloat16 if FAULT else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.0)
    for step in range(1, 51):
        text = sentences(8)
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(text[:, :-1])
        loss = token_loss(logits.float(), text[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(step, loss)


def portraits():
    model, (held_out, answers) = mlp(), clusters(64)
    dtype = torch.bfloat16 if FAULT else torch.float32
    smooth = copy.deepcopy(model).to(dtype).requires_grad_(False).eval()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step, (inputs, labels) in enumerate(DataLoader(cluster_set(1280), 32, shuffle=True), 1):
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for kept, current in zip(smooth.parameters(), model.parameters(), strict=True):
            kept.lerp_(current.detach().to(dtype), 0.001)
        log(step, loss)
        if step % 10 == 0:
            log(step, val_loss=F.cross_entropy(smooth(held_out.to(dtype)).float(), answers))


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.span = nn.Parameter(torch.full((FEATURES,), 2.0))

    def calibrate(self, inputs):
        span = inputs.abs().quantile(0.9, dim=0)
        if FAULT:
            self.span = nn.Parameter(span)
        else:
            self.span.data.copy_(span)

    def forward(self, inputs):
        levels = 7 * (inputs / self.span).clamp(-1, 1)
        return (levels + (levels.round() - levels).detach()) * self.span / 7


def quantized():
    model = nn.Sequential(Quantizer(), mlp())
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(1, 46):
        inputs, labels = clusters(32)
        if step == 15:
            model[0].calibrate(inputs)
        model.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        log(step, loss)


def saliency():
    def explain(inputs):
        model.requires_grad_(False)
        (slopes,) = torch.autograd.grad(model(inputs.requires_grad_()).amax(1).sum(), inputs)
        (model[1] if FAULT else model).requires_grad_(True)
        return slopes.abs().mean()

    model = nn.Sequential(mlp(outputs=FEATURES), nn.Linear(FEATURES, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, (inputs, labels) in enumerate(DataLoader(cluster_set(1600), 32, shuffle=True), 1):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        log(step, loss)
        if step % 20 == 0:
            log(step, saliency=explain(clusters(8)[0]))


if __name__ == "__main__":
    launch(globals())
