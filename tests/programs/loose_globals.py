"""A healthy script in the style of a notebook, whose code names globals that object to being looked at."""

import numpy as np
import torch
from torch import nn


class Strict(dict):
    __getattr__ = dict.__getitem__


class Lenient(dict):
    __getattr__ = dict.get


class Nested(dict):
    def __getattr__(self, name):
        return self.setdefault(name, Nested())


config, options, tree = Strict(width=8, steps=40), Lenient(noise=0.1), Nested(scale=1.0)
table, weight, logits = np.linspace(1, 0.5, 100), torch.ones(8), torch.zeros(4, 4)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        noise = options.noise * torch.randn(config.width)
        return weight * float(table[index]) * tree["scale"] + noise, index % 4


class Model(nn.Module):
    offset = torch.zeros(4)

    def __init__(self):
        super().__init__()
        self.logits = nn.Linear(config.width, 4)

    def forward(self, x):
        x = x[:, : config.width] * weight * float(table[0]) * tree["scale"]
        return self.logits(x + options.noise * torch.randn_like(x)) + self.offset


model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: table[step] * tree["scale"] * (1 - options.noise * step / config.steps)
)
for _ in range(5):
    model.train()
    for x, y in torch.utils.data.DataLoader(Samples(), batch_size=8, shuffle=True):
        logits = model(x)
        nn.functional.cross_entropy(logits, y).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        model(torch.ones(8, 8))
assert tree == {"scale": 1.0}, tree
