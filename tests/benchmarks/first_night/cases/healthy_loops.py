"""Healthy scripts whose optimizers, gradients or schedules are unusual. None reads FAULT."""

import copy

import torch
import torch.nn.functional as F
from common import FEATURES, VOCABULARY, cluster_set, clusters, launch, log, mlp, readings, sentences, token_loss
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader


def sparse_and_dense():
    """Two optimizers share a backward pass. One steps half as often, and only the other's gradients are clipped."""
    model = nn.Sequential(nn.Embedding(VOCABULARY, FEATURES, sparse=True), mlp(outputs=VOCABULARY))
    sparse, dense = torch.optim.SparseAdam(model[0].parameters(), 2e-2), torch.optim.AdamW(model[1].parameters(), 1e-2)
    for step in range(1, 41):
        text = sentences(16)
        loss = token_loss(model(text[:, :-1]), text[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model[1].parameters(), 1.0)
        for optimizer in (dense, sparse) if step % 2 else (dense,):
            optimizer.step()
            optimizer.zero_grad()
        log(step, loss)


def line_search():
    """L-BFGS clears and fills the gradients several times in a step, always on the whole data."""

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(inputs), targets)
        loss.backward()
        return loss

    (inputs, targets), model = readings(512), mlp(outputs=1)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, history_size=5, line_search_fn="strong_wolfe")
    for step in range(1, 31):
        log(step, optimizer.step(closure))


def sharpness_aware():
    """SAM uses its first gradient only to move uphill, and then clears it without a step."""
    model = mlp(norm=nn.BatchNorm1d)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for step, (inputs, labels) in enumerate(DataLoader(cluster_set(1280), 32, shuffle=True), 1):
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        length = torch.stack([parameter.grad.norm() for parameter in model.parameters()]).norm()
        climbs = {parameter: 0.05 * parameter.grad / length for parameter in model.parameters()}
        with torch.no_grad():
            for parameter, climb in climbs.items():
                parameter.add_(climb)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        with torch.no_grad():
            for parameter, climb in climbs.items():
                parameter.sub_(climb)
        optimizer.step()
        optimizer.zero_grad()
        log(step, loss)


def adversarial_examples():
    """The attack runs backward in eval mode for the inputs' gradient, and the weights' share is thrown away."""
    model = mlp(dropout=0.1, norm=nn.BatchNorm1d)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for step, (inputs, labels) in enumerate(DataLoader(cluster_set(1280), 32, shuffle=True), 1):
        model.eval()
        delta = torch.zeros_like(inputs, requires_grad=True)
        for _ in range(2):
            F.cross_entropy(model(inputs + delta), labels).backward()
            delta.data.add_(0.05 * delta.grad.sign())
            delta.grad.zero_()
        model.train()
        loss = F.cross_entropy(model(inputs + delta.detach()), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)


def meta_learning():
    """First-order MAML trains a copy for each task, and writes the model's gradients by hand."""
    model = mlp(outputs=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(1, 41):
        (inputs, targets), learner = readings(64), copy.deepcopy(model)
        targets = targets + 0.2 * torch.randn(())
        inner = torch.optim.SGD(learner.parameters(), lr=0.02)
        for _ in range(2):
            inner.zero_grad()
            F.mse_loss(learner(inputs[:32]), targets[:32]).backward()
            inner.step()
        loss = F.mse_loss(learner(inputs[32:]), targets[32:])
        for parameter, gradient in zip(
            model.parameters(), torch.autograd.grad(loss, [*learner.parameters()]), strict=True
        ):
            parameter.grad = gradient
        optimizer.step()
        log(step, loss)


def gradual_unfreezing():
    """The head trains first. The layers below join one at a time, each with a smaller learning rate."""
    model = nn.Sequential(nn.Linear(FEATURES, FEATURES), mlp(outputs=FEATURES), nn.Linear(FEATURES, 4))
    model[:2].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[2].parameters(), lr=2e-2)
    for step in range(1, 46):
        if step in (16, 31):
            layer = model[2 - step // 15].requires_grad_(True)
            optimizer.add_param_group({"params": layer.parameters(), "lr": optimizer.param_groups[-1]["lr"] / 2.6})
        inputs, labels = clusters(32)
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)


def freeze_out():
    """FreezeOut anneals the first layer's learning rate to zero, and then freezes that layer for good."""
    model = mlp()
    optimizer = torch.optim.SGD([{"params": model[index].parameters()} for index in (0, -1)], lr=0.05, momentum=0.9)
    schedule = lr_scheduler.LambdaLR(optimizer, [lambda done: max(0, 1 - done / 25), lambda done: 1 - done / 50])
    for step, (inputs, labels) in enumerate(DataLoader(cluster_set(1600), 32, shuffle=True), 1):
        model[0].requires_grad_(step <= 25)
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        log(step, loss)


def warm_restarts():
    """The learning rate falls and jumps back in every epoch, and the gradient norm is measured after the step."""
    model, loader = mlp(), DataLoader(cluster_set(320), 32, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=1)
    for epoch in range(5):
        for index, (inputs, labels) in enumerate(loader, 1):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            schedule.step(epoch + index / len(loader))
            norm = nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
            log(epoch * len(loader) + index, loss, grad_norm=norm)


def weight_averaging():
    """SWA swaps schedules midway, and ends with a pass in train mode with no gradients to refresh batch norm."""
    model, loader, step = mlp(norm=nn.BatchNorm1d), DataLoader(cluster_set(256), 32, shuffle=True), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    cosine, flat = lr_scheduler.CosineAnnealingLR(optimizer, 6), swa_utils.SWALR(optimizer, 0.01, anneal_epochs=2)
    averaged = swa_utils.AveragedModel(model)
    for epoch in range(6):
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            log(step := step + 1, loss)
        if epoch >= 3:
            averaged.update_parameters(model)
        (flat if epoch >= 3 else cosine).step()
    swa_utils.update_bn(loader, averaged)
    inputs, labels = clusters(64)
    with torch.no_grad():
        log(step, val_loss=F.cross_entropy(averaged.eval()(inputs), labels))


def master_copies():
    """The model is in bfloat16, and the optimizer steps float32 copies, so that small updates add up."""
    model = mlp(norm=nn.LayerNorm).bfloat16()
    masters = {parameter: parameter.detach().float().requires_grad_() for parameter in model.parameters()}
    optimizer = torch.optim.AdamW(masters.values(), lr=1.5e-3)
    for step in range(1, 51):
        inputs, labels = clusters(32)
        loss = F.cross_entropy(model(inputs.bfloat16()).float(), labels)
        model.zero_grad()
        loss.backward()
        for parameter, master in masters.items():
            master.grad = parameter.grad.float()
        optimizer.step()
        for parameter, master in masters.items():
            parameter.data.copy_(master.data)
        log(step, loss)


class CompensatedSGD(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                owed = self.state[parameter].setdefault("owed", torch.zeros_like(parameter))
                before = parameter.clone()
                parameter.add_(owed.add_(parameter.grad, alpha=-group["lr"]))
                owed.add_(before - parameter)


def kahan_summation():
    """All is in bfloat16, and the optimizer carries what rounding drops over to the next update."""
    model = mlp(norm=nn.LayerNorm).bfloat16()
    optimizer = CompensatedSGD(model.parameters(), lr=0.03)
    for step in range(1, 51):
        inputs, labels = clusters(32)
        loss = F.cross_entropy(model(inputs.bfloat16()).float(), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(step, loss)


def tasks_in_turn():
    model = nn.ModuleDict({"trunk": mlp(outputs=16), "heads": nn.ModuleList(nn.Linear(16, 4) for _ in range(3))})
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(1, 97):
        inputs, labels = clusters(32)
        loss = F.cross_entropy(model["heads"][(step - 1) // 16 % 3](model["trunk"](inputs)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)


if __name__ == "__main__":
    launch(globals())
