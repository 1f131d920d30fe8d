"""Learning rate schedules, wrong and right. A run has 24 updates, which may be 4 epochs of 6."""

from functools import partial

import torch
from parts import Gan, loader, loss_of, setup, steps, update
from torch.optim import lr_scheduler as schedulers


def linear(optimizer, warm_up, total):
    """As transformers makes it."""

    def factor(step, *, num_warmup_steps, num_training_steps):
        if step < num_warmup_steps:
            return step / num_warmup_steps
        return max(0.0, (num_training_steps - step) / max(1, num_training_steps - num_warmup_steps))

    return schedulers.LambdaLR(optimizer, partial(factor, num_warmup_steps=warm_up, num_training_steps=total))


def by_epochs(make, per_batch, epochs=4, *arguments):
    model, optimizer = setup()
    scheduler, batches = make(optimizer), loader()
    for _ in range(epochs):
        for x in batches:
            update(model, optimizer, x)
            if per_batch:
                scheduler.step(*arguments)
        if not per_batch:
            scheduler.step(*arguments)


def by_updates(make, micro_batches=1, times=1):
    model, optimizer = setup()
    scheduler = make(optimizer)
    for _ in steps(24):
        optimizer.zero_grad()
        calls = times
        for left in reversed(range(micro_batches)):
            loss_of(model).backward()
            if left and calls > 1:
                scheduler.step()
                calls -= 1
        optimizer.step()
        for _ in range(calls):
            scheduler.step()


cosine = schedulers.CosineAnnealingLR


def warm_cosine(optimizer, warm_up, total):
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=warm_up), cosine(optimizer, total - warm_up)]
    return schedulers.SequentialLR(optimizer, parts, [warm_up])


cosine_per_batch = partial(by_epochs, partial(cosine, T_max=4), True)
warm_cosine_per_batch = partial(by_epochs, partial(warm_cosine, warm_up=1, total=4), True)
milestones_per_batch = partial(by_epochs, partial(schedulers.MultiStepLR, milestones=[2, 3]), True)
steps_per_batch = partial(by_epochs, partial(schedulers.StepLR, step_size=2), True)
plateau_per_batch = partial(by_epochs, partial(schedulers.ReduceLROnPlateau, patience=2), True, 4, 1.0)
cosine_too_short = partial(by_updates, partial(cosine, T_max=10))
per_micro_batch = partial(by_updates, partial(linear, warm_up=2, total=24), 3, 3)
twice = partial(by_updates, partial(schedulers.LambdaLR, lr_lambda=lambda step: 0.99**step), 1, 2)
linear_per_epoch = partial(by_epochs, partial(linear, warm_up=2, total=24), False)
one_cycle_per_epoch = partial(by_epochs, partial(schedulers.OneCycleLR, max_lr=0.1, total_steps=60), False)
sized_in_micro_batches = partial(by_updates, partial(cosine, T_max=72), 3)
warm_up_too_long = partial(by_updates, partial(linear, warm_up=100, total=1000))
own_warm_up_too_long = partial(by_updates, partial(schedulers.LambdaLR, lr_lambda=lambda step: (step + 1) / 500))
zero_early = partial(by_updates, partial(schedulers.LambdaLR, lr_lambda=lambda step: max(0, 1 - step / 10)))

own_decay = partial(schedulers.LambdaLR, lr_lambda=lambda step: max(0.05, 1 - step / 24))
own_per_micro_batch = partial(by_updates, own_decay, 3, 3)
own_per_epoch = partial(by_epochs, own_decay, False)
own_in_epochs = partial(schedulers.LambdaLR, lr_lambda=lambda epoch, epochs=4: max(0.05, 1 - epoch / epochs))
own_per_batch = partial(by_epochs, own_in_epochs, True)

own_per_update = partial(by_epochs, own_decay, True)
own_converting = partial(by_updates, partial(schedulers.LambdaLR, lr_lambda=lambda step: 1 - step // 3 / 24), 3, 3)
own_warm_up = partial(by_epochs, partial(schedulers.LambdaLR, lr_lambda=lambda step: min(1, (step + 1) / 4)), True)
cosine_per_epoch = partial(by_epochs, partial(cosine, T_max=4), False)
cosine_per_update = partial(by_epochs, partial(cosine, T_max=24), True)
warm_cosine_per_update = partial(by_epochs, partial(warm_cosine, warm_up=4, total=24), True)
linear_in_epochs = partial(by_epochs, partial(linear, warm_up=0, total=4), False)
start_of_a_long_schedule = partial(by_epochs, partial(cosine, T_max=200), False)
plateau_per_epoch = partial(by_epochs, partial(schedulers.ReduceLROnPlateau, patience=1), False, 4, 1.0)
restarts = partial(by_epochs, partial(schedulers.CosineAnnealingWarmRestarts, T_0=4), True)
cycles = partial(by_epochs, partial(schedulers.CyclicLR, base_lr=0, max_lr=0.1, step_size_up=4), True)
cosine_each_epoch = partial(by_epochs, partial(cosine, T_max=6), True)
slow_decay_per_batch = partial(by_epochs, partial(schedulers.StepLR, step_size=1, gamma=0.95), True)
sized_and_stepped_in_micro_batches = partial(by_updates, partial(linear, warm_up=6, total=72), 3, 3)
one_short = partial(by_updates, partial(linear, warm_up=2, total=23))


def before_optimizer():
    model, optimizer = setup()
    scheduler = cosine(optimizer, 24)
    for _ in steps(24):
        scheduler.step()
        update(model, optimizer)


def made_each_epoch():
    (model, optimizer), batches = setup(), loader()
    for _ in range(4):
        scheduler = schedulers.StepLR(optimizer, 2)
        for x in batches:
            update(model, optimizer, x)
        scheduler.step()


def given_the_loss():
    (model, optimizer), batches = setup(), loader()
    scheduler = schedulers.StepLR(optimizer, 2)
    for epoch in range(4):
        for x in batches:
            update(model, optimizer, x)
        scheduler.step(0.9 / (epoch + 1))


def optimizer_replaced():
    model, optimizer = setup()
    scheduler = cosine(optimizer, 24)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in steps(24):
        update(model, optimizer)
        scheduler.step()


def own_warm_up_by_epochs(length):
    by_epochs(lambda own: schedulers.LambdaLR(own, lambda n: min((n + 1) / length, 1, (90 - n) / 60)), False, 6)


own_warm_up_per_epoch = partial(own_warm_up_by_epochs, 30)
own_warm_up_of_five_epochs = partial(own_warm_up_by_epochs, 5)


def train_gan(second):
    gan = Gan()
    both = [cosine(getattr(gan, name), 24) for name in ("d_optimizer", second) if name]
    for _ in steps(24):
        for optimizer, loss in ((gan.d_optimizer, gan.d_loss), (gan.g_optimizer, gan.g_loss)):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        for scheduler in both:
            scheduler.step()


both_on_the_critic = partial(train_gan, "d_optimizer")
one_for_each = partial(train_gan, "g_optimizer")
only_the_critic = partial(train_gan, None)


def set_by_hand(until):
    model, optimizer = setup()
    scheduler = cosine(optimizer, 24)
    for step in steps(24):
        if step <= until:
            optimizer.param_groups[0]["lr"] = 0.01 * min(1, step / 4)
        update(model, optimizer)
        if step >= 4:
            scheduler.step()


overwritten = partial(set_by_hand, 24)
warm_up_by_hand = partial(set_by_hand, 4)


def two_phases():
    model, optimizer = setup()
    for step in steps(24):
        if step in (1, 9):
            optimizer = torch.optim.Adam(model.parameters())
            scheduler = cosine(optimizer, 8 if step == 1 else 16)
        update(model, optimizer)
        scheduler.step()


def full_batches(epochs=24):
    model, optimizer = setup()
    scheduler = cosine(optimizer, epochs)
    for epoch in steps(epochs):
        update(model, optimizer, torch.full((8, 4), epoch / 24))
        scheduler.step()


def fractional_epochs(epochs=4):
    model, optimizer = setup()
    scheduler, batches = cosine(optimizer, epochs), loader()
    for epoch in range(epochs):
        for index, x in enumerate(batches):
            scheduler.step(epoch + index / 6)
            update(model, optimizer, x)


def lr_finder():
    model, optimizer = setup(lr=1e-6)
    scheduler = schedulers.ExponentialLR(optimizer, 3)
    for step in steps(24):
        if step == 11:
            optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["initial_lr"] = 0.01
            scheduler = cosine(optimizer, 14)
        update(model, optimizer)
        scheduler.step()


def fast_forwarded():
    model, optimizer = setup()
    scheduler = cosine(optimizer, 30)
    for _ in range(6):
        scheduler.step()
    for _ in steps(24):
        update(model, optimizer)
        scheduler.step()
