"""Sound loops that read, clear or set gradients themselves."""

import torch
from parts import Gan, clip, loss_of, network, scaler, setup, steps


def cleared_by_hand():
    model, optimizer = setup()
    for _ in steps():
        model.body.weight.grad = None
        for each in model.parameters():
            if each.grad is not None:
                each.grad.data.zero_()
        loss_of(model).backward()
        optimizer.step()


def sam():
    model, optimizer = setup()
    for _ in steps():
        shifts = None
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(model).backward()
            shifts = [-each for each in shifts] if shifts else [0.05 * each.grad for each in model.parameters()]
            for each, shift in zip(model.parameters(), shifts, strict=True):
                each.data.add_(shift)
        optimizer.step()


def pcgrad():
    model, optimizer = setup()
    for _ in steps():
        tasks = []
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(model).backward()
            tasks.append([each.grad.clone() for each in model.parameters()])
        for each, one, other in zip(model.parameters(), *tasks, strict=True):
            each.grad = one + other - (one * other).sum().clamp(max=0) * other
        optimizer.step()


def gradient_measured():
    model, optimizer = setup()
    for _ in steps():
        optimizer.zero_grad()
        loss_of(model).backward()
        weight = 1 / model.head.weight.grad.norm()
        optimizer.zero_grad()
        (weight * loss_of(model)).backward()
        optimizer.step()


def per_sample_clipping():
    model, optimizer = setup()
    for _ in steps():
        sums = [torch.zeros_like(each) for each in model.parameters()]
        for _ in range(24):
            optimizer.zero_grad()
            loss_of(model).backward()
            clip(model)
            for total, each in zip(sums, model.parameters(), strict=True):
                total += each.grad
        for total, each in zip(sums, model.parameters(), strict=True):
            each.grad.copy_(total)
        optimizer.step()


def gradient_penalty():
    gan, scaling = Gan(), scaler()
    for _ in steps():
        gan.d_optimizer.zero_grad()
        x = torch.randn(8, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(scaling.scale(gan.critic(x).sum()), x, create_graph=True)
        scaling.scale(gan.d_loss() + (slope / scaling.get_scale()).square().mean()).backward()
        scaling.step(gan.d_optimizer)
        gan.g_optimizer.zero_grad()
        scaling.scale(gan.g_loss()).backward()
        scaling.step(gan.g_optimizer)
        scaling.update()


def gradients_assigned():
    model, optimizer = setup()
    for _ in steps():
        gradients = torch.autograd.grad(loss_of(model), list(model.parameters()))
        for each, gradient in zip(model.parameters(), gradients, strict=True):
            each.grad = gradient.sign()
        clip(model)
        optimizer.step()


def head_held_back():
    model = network()
    optimizers = [torch.optim.Adam(part.parameters()) for part in (model.head, model[:2])]
    for step in steps():
        model.zero_grad()
        loss_of(model).backward()
        for each in model.head.parameters() if step < 4 else ():
            each.grad = None
        for optimizer in optimizers:
            optimizer.step()


def master_weights():
    model = network().bfloat16()
    masters = [each.detach().float().requires_grad_() for each in model.parameters()]
    optimizer = torch.optim.Adam(masters, lr=1e-4)
    for _ in steps():
        model.zero_grad()
        loss_of(model).backward()
        clip(model)
        for master, each in zip(masters, model.parameters(), strict=True):
            master.grad = each.grad.float()
        optimizer.step()
        for master, each in zip(masters, model.parameters(), strict=True):
            each.data.copy_(master)


def optimizer_in_backward():
    model = network()
    optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}

    def apply(parameter):
        optimizers[parameter].step()
        parameter.grad = None

    for each in optimizers:
        each.register_post_accumulate_grad_hook(apply)
    for _ in steps():
        loss_of(model).backward()
