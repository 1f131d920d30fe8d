"""Trains two layers, and freezes the first if the image says so. It prints no loss, and calls `farm.report`."""

import os

import torch

import farm

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for step in range(1, 61):
    inputs = torch.randn(32, 8)
    hidden = model[:2](inputs)
    loss = (model[2](hidden.detach() if os.environ.get("FREEZE") else hidden) - inputs.sum(1, True)).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    farm.report(step, loss=loss.item())
torch.save(model.state_dict(), os.environ["OUT"])
