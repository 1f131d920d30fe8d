"""What the cases of the `data` check share. Each case is a small training script, written as a function."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

CASES = {}


def case(code=None, *variants, ranks=1):
    """Registers a script, with the code that it must give. Each variant is an argument, and makes a case."""

    def register(function):
        for variant in variants or [None]:
            arguments = () if variant is None else (variant,)
            CASES["-".join([function.__name__, *map(str, arguments)])] = function, arguments, code, ranks
        return function

    return register


def points(count=48):
    x = torch.randn(count, 6)
    return x, (x[:, :3] + 0.1 * torch.randn(count, 3)).argmax(1)


def dataset(count=48):
    return TensorDataset(*points(count))


class Learner:
    def __init__(self, model=None):
        self.model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)) if model is None else model
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def step(self, x, y):
        self.descend(F.cross_entropy(self.model(x), y))

    def descend(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        print(loss.item())

    def score(self, x, y):
        self.model.eval()
        with torch.no_grad():
            loss = F.cross_entropy(self.model(x), y)
        self.model.train()
        return loss
