"""Loops that look as if they misuse their gradients, and never read one."""

import copy

import torch
import torch.utils.checkpoint
from parts import Gan, clip, loss_of, network, scaler, setup, steps, update


def accumulation():
    model, optimizer = setup()
    for step in steps():
        for _ in range(3 if step % 4 else 1):
            loss_of(model).backward()
        clip(model)
        optimizer.step()
        model.zero_grad(set_to_none=False)


def gan():
    gan = Gan()
    for _ in steps():
        for _ in range(3):
            gan.d_optimizer.zero_grad()
            gan.d_loss(detach=False).backward()
            clip(gan.critic)
            gan.d_optimizer.step()
        gan.g_optimizer.zero_grad()
        gan.g_loss().backward()
        gan.g_optimizer.step()


def gan_that_freezes_its_critic():
    gan = Gan()
    for _ in steps(20):
        gan.critic.requires_grad_(False)
        gan.g_loss().backward()
        gan.g_optimizer.step()
        gan.g_optimizer.zero_grad()
        gan.critic.requires_grad_(True)
        gan.d_loss().backward()
        gan.d_optimizer.step()
        gan.d_optimizer.zero_grad()


def two_optimizers_one_clipped():
    model = network()
    optimizers = [torch.optim.Adam(part.parameters()) for part in (model[:2], model.head)]
    for _ in steps():
        model.zero_grad()
        loss_of(model).backward()
        clip(model.head)
        for each in optimizers:
            each.step()


def shared_trunk():
    trunk, optimizer = setup()
    heads = [setup(), setup()]
    for _ in steps():
        optimizer.zero_grad()
        for head, own in heads:
            update(torch.nn.Sequential(trunk, head), own)
        optimizer.step()


def lbfgs():
    model, optimizer = setup(lr=0.1, kind=torch.optim.LBFGS, max_iter=3)
    x = torch.randn(8, 4)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, x)
        loss.backward()
        return loss

    for _ in steps():
        optimizer.step(closure)


def adversarial_examples():
    model, optimizer = setup()
    for _ in steps():
        x = torch.randn(8, 4, requires_grad=True)
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model, x).backward()
        optimizer.step()


def reptile():
    model = network()
    for _ in steps(4):
        learner = copy.deepcopy(model)
        inner = torch.optim.Adam(learner.parameters())
        for _ in range(3):
            update(learner, inner)
        with torch.no_grad():
            for slow, fast in zip(model.parameters(), learner.parameters(), strict=True):
                slow.lerp_(fast, 0.5)


def unfrozen_teacher():
    (model, optimizer), teacher = setup(), network()
    for _ in steps():
        x = torch.randn(8, 4)
        optimizer.zero_grad()
        (model(x) - teacher(x)).square().mean().backward()
        optimizer.step()


def bad_batches_dropped():
    model, optimizer = setup()
    for batch in range(14):
        optimizer.zero_grad()
        (loss_of(model) * (torch.nan if batch in (6, 8, 10) else 1)).backward()
        if batch not in (1, 3, 6, 8, 10):
            optimizer.step()


def warm_up_passes():
    model, optimizer = setup()
    optimizer.step()
    for _ in range(5):
        loss_of(model).backward()
        optimizer.zero_grad()
    for _ in steps():
        update(model, optimizer)


def norm_logged_after_step():
    model, optimizer = setup()
    for _ in steps():
        update(model, optimizer)
        clip(model, torch.inf)


def rewards_that_tie():
    model, optimizer = setup()
    for step in steps():
        optimizer.zero_grad()
        (loss_of(model) * (step > 3)).backward()
        clip(model)
        optimizer.step()


def skipped_steps(fused=False):
    (model, optimizer), scaling = setup(fused=fused), scaler(init_scale=2.0**21)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 14)
    for _ in steps(14):
        for _ in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model)
            scaling.scale(loss).backward()
        if not fused:
            scaling.unscale_(optimizer)
            clip(model)
        scaling.step(optimizer)
        scaling.update()
        optimizer.zero_grad()
        schedule.step()


def fused_skipped_steps():
    skipped_steps(fused=True)


def limit_times_scale():
    (model, optimizer), scaling = setup(), scaler(init_scale=16)
    for _ in steps():
        optimizer.zero_grad()
        scaling.scale(loss_of(model)).backward()
        clip(model, 0.1 * scaling.get_scale())
        scaling.step(optimizer)
        scaling.update()


def scaler_disabled():
    (model, optimizer), scaling = setup(), scaler(enabled=False)
    for _ in steps():
        optimizer.zero_grad()
        scaling.scale(loss_of(model)).backward()
        clip(model)
        optimizer.step()


def checkpointed():
    model, optimizer = setup()
    for _ in steps():
        optimizer.zero_grad()
        hidden = model.body(torch.randn(8, 4))
        torch.utils.checkpoint.checkpoint(model[1:], hidden, use_reentrant=True).square().mean().backward()
        optimizer.step()
