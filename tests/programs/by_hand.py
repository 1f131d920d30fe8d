"""Trains without torch.optim's step, once for each way named. Each case's events carry its number as their rank."""

import os
import sys

import torch
import torch._dynamo


def train(case):
    model = torch.nn.Sequential(torch.nn.Embedding(8, 4, max_norm=0.5), torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    plain = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1) if "optimizer" in case else None
    for step in range(1, 151):
        (optimizer or model).zero_grad()
        loss = (plain**2).sum() if case == "replaced" else (model(torch.tensor([step % 8])) - 1).pow(2).sum()
        loss.backward()
        if case == "replaced":
            plain = (plain - 0.01 * plain.grad).detach().requires_grad_()
        elif case == "optimizer first" and step <= 20:
            optimizer.step()
        elif "never" not in case and (case != "rarely" or step == 140):
            for parameter in model[2 * (case == "head only") :].parameters():
                parameter.data -= 0.01 * parameter.grad
        if case == "never":
            model[0].max_norm = None


for number, case in enumerate(sys.argv[1].split(",")):
    # Each case has a process, and so a probe, of its own.
    if not os.fork():
        os.environ["RANK"] = str(number)
        train(case)
        sys.exit()
    assert os.wait()[1] == 0
