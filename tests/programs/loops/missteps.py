"""Loops that misuse their gradients."""

import contextlib

import torch
from parts import Gan, clip, loader, loss_of, network, scaler, setup, steps, update


def never_cleared():
    model, optimizer = setup()
    for _ in steps():
        loss_of(model).backward()
        optimizer.step()


def head_never_cleared():
    model, optimizer = setup()
    for _ in steps():
        model.body.zero_grad()
        model.norm.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def cleared_every_other_step():
    model, optimizer = setup()
    for step in steps():
        loss_of(model).backward()
        clip(model)
        optimizer.step()
        if step % 2 == 0:
            optimizer.zero_grad()


def not_cleared_in_second_phase():
    model, optimizer = setup()
    for step in steps(20):
        if step == 12:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        if step < 12:
            optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def not_cleared_later():
    model, optimizer = setup()
    for step in steps(40):
        if step < 25:
            optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def closure_never_clears():
    model, optimizer = setup(kind=torch.optim.LBFGS, max_iter=2)

    def closure():
        loss = loss_of(model)
        loss.backward()
        return loss

    for _ in steps():
        optimizer.step(closure)


def critic_never_cleared():
    gan = Gan()
    for _ in steps():
        gan.d_loss().backward()
        gan.d_optimizer.step()
        gan.g_optimizer.zero_grad()
        gan.g_loss().backward()
        gan.g_optimizer.step()


def generator_loss_trains_critic():
    gan = Gan()
    for _ in steps():
        gan.d_loss().backward()
        gan.d_optimizer.step()
        gan.d_optimizer.zero_grad()
        gan.g_loss().backward()
        gan.g_optimizer.step()
        gan.g_optimizer.zero_grad()


def generator_steps_first():
    gan = Gan()
    for _ in steps():
        gan.d_optimizer.zero_grad()
        gan.g_optimizer.zero_grad()
        gan.g_loss().backward()
        gan.g_optimizer.step()
        gan.d_loss().backward()
        gan.d_optimizer.step()


def critic_loss_trains_generator():
    gan = Gan()
    for _ in steps():
        gan.d_optimizer.zero_grad()
        gan.g_optimizer.zero_grad()
        gan.d_loss(detach=False).backward()
        gan.d_optimizer.step()
        gan.g_loss().backward()
        gan.g_optimizer.step()


def micro_batches_wiped():
    model, optimizer = setup()
    for _ in steps():
        for _ in range(3):
            model.zero_grad(set_to_none=False)
            loss_of(model).backward()
        optimizer.step()


def epoch_tail_wiped(keeps_tail=False):
    (model, optimizer), batches = setup(), loader(11)
    for _ in range(3):
        if not keeps_tail:
            optimizer.zero_grad()
        for count, x in enumerate(batches, 1):
            loss_of(model, x).backward()
            if count % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()


def epoch_tail_carried_over():
    epoch_tail_wiped(keeps_tail=True)


def first_loss_wiped():
    model, optimizer = setup()
    for _ in steps():
        loss_of(model).backward()
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def cleared_before_step():
    model, optimizer = setup()
    for _ in steps():
        loss_of(model).backward()
        optimizer.zero_grad()
        optimizer.step()


def cleared_before_second_optimizer():
    model = network()
    first, second = (torch.optim.Adam(part.parameters()) for part in (model[:2], model.head))
    for _ in steps(4):
        loss_of(model).backward()
        first.step()
        model.zero_grad()
        second.step()


def step_before_backward():
    model, optimizer = setup()
    for _ in steps():
        optimizer.zero_grad()
        optimizer.step()
        loss_of(model).backward()


def stepped_twice():
    (model, optimizer), scaling = setup(), scaler()
    for _ in steps():
        optimizer.zero_grad()
        scaling.scale(loss_of(model)).backward()
        scaling.step(optimizer)
        optimizer.step()
        scaling.update()


def in_two_optimizers():
    model, optimizer = setup()
    other = torch.optim.SGD(model.head.parameters(), lr=0.01)
    for _ in steps():
        update(model, optimizer)
        other.step()


def optimizer_made_each_step():
    model = network()
    for _ in steps():
        update(model, torch.optim.Adam(model.parameters()))


def clip_after_step():
    model, optimizer = setup()
    for _ in steps():
        update(model, optimizer)
        clip(model)


def clip_before_backward():
    model, optimizer = setup()
    for _ in steps():
        optimizer.zero_grad()
        loss = loss_of(model)
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.1)
        loss.backward()
        optimizer.step()


def clip_used_generator():
    model, optimizer = setup()
    parameters = model.parameters()
    for _ in steps():
        optimizer.zero_grad()
        loss_of(model).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()


def clip_other_model():
    gan = Gan()
    for _ in steps():
        gan.d_optimizer.zero_grad()
        gan.d_loss().backward()
        torch.nn.utils.clip_grad_norm_(gan.critic.parameters(), 0.1)
        gan.d_optimizer.step()
        gan.g_optimizer.zero_grad()
        gan.g_loss().backward()
        torch.nn.utils.clip_grad_norm_(gan.critic.parameters(), 0.1)
        gan.g_optimizer.step()


def clip_every_micro_batch():
    model, optimizer = setup()
    for _ in steps():
        for _ in range(3):
            loss_of(model).backward()
            clip(model)
        optimizer.step()
        optimizer.zero_grad()


def clip_before_unscale(fused=False):
    (model, optimizer), scaling = setup(fused=fused), scaler()
    for _ in steps():
        optimizer.zero_grad()
        scaling.scale(loss_of(model)).backward()
        clip(model, 1.0)
        scaling.step(optimizer)
        scaling.update()


def clip_before_fused_unscale():
    clip_before_unscale(fused=True)


def step_without_scaler():
    (model, optimizer), scaling = setup(), scaler()
    for _ in steps():
        optimizer.zero_grad()
        scaling.scale(loss_of(model)).backward()
        optimizer.step()


def one_loss_not_scaled():
    (model, optimizer), scaling = setup(), scaler()
    for _ in steps():
        optimizer.zero_grad()
        scaling.scale(loss_of(model)).backward()
        (1000 * loss_of(model)).backward()
        scaling.step(optimizer)
        scaling.update()


def scaler_never_updated():
    (model, optimizer), scaling = setup(), scaler()
    with contextlib.suppress(RuntimeError):
        for _ in steps():
            optimizer.zero_grad()
            scaling.scale(loss_of(model)).backward()
            scaling.step(optimizer)


def scaler_made_each_step():
    model, optimizer = setup()
    for _ in steps():
        scaling = scaler()
        optimizer.zero_grad()
        scaling.scale(loss_of(model)).backward()
        scaling.step(optimizer)
        scaling.update()
