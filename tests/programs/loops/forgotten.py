"""Loops in whose source nothing steps the learning rate's schedule."""

from parts import loader, setup, steps, update
from torch.optim.lr_scheduler import StepLR


def never_stepped(epochs=4):
    model, optimizer = setup()
    decay, batches = StepLR(optimizer, 1), loader()
    for _ in range(epochs):
        for x in batches:
            update(model, optimizer, x)
    return decay


def rate_of_zero():
    model, optimizer = setup(lr=0)
    for _ in steps(24):
        update(model, optimizer)
