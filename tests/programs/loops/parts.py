"""What the loops have in common."""

from collections import OrderedDict

import torch
from _farm.channel import report
from torch import nn
from torch.utils.data import DataLoader


def network(outputs=4):
    return nn.Sequential(OrderedDict(body=nn.Linear(4, 8), norm=nn.LayerNorm(8), head=nn.Linear(8, outputs)))


def setup(lr=0.01, kind=torch.optim.Adam, outputs=4, **options):
    model = network(outputs)
    return model, kind(model.parameters(), lr=lr, **options)


def loss_of(model, x=None):
    x = torch.randn(8, 4, dtype=next(model.parameters()).dtype) if x is None else x
    return (model(x) - x).square().mean()


def loader(batches=6):
    return DataLoader(torch.randn(8 * batches, 4), batch_size=8, shuffle=True)


def steps(count=8):
    """Counts from 1, and logs each step once the loop has taken it."""
    for step in range(1, count + 1):
        yield step
        report(step, loss=1 / step)


def update(model, optimizer, x=None):
    optimizer.zero_grad()
    loss_of(model, x).backward()
    optimizer.step()


def clip(model, limit=0.1):
    return nn.utils.clip_grad_norm_(model.parameters(), limit)


def scaler(**options):
    return torch.amp.GradScaler("cpu", **options)


class Gan:
    def __init__(self):
        (self.generator, self.g_optimizer), (self.critic, self.d_optimizer) = setup(), setup(outputs=1)

    def d_loss(self, detach=True):
        fake = self.generator(torch.randn(8, 4))
        scores = self.critic(fake.detach() if detach else fake), -self.critic(torch.randn(8, 4) + 1)
        return nn.functional.softplus(torch.cat(scores)).mean()

    def g_loss(self):
        return nn.functional.softplus(-self.critic(self.generator(torch.randn(8, 4)))).mean()
