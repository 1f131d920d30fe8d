"""Loops in which parameters stop training, by mistake or on purpose, or in which rounding undoes the updates."""

from functools import partial

import torch
from parts import loss_of, network, setup, steps, update
from torch import nn


def train(change, at=14, model=None, optimizer=None):
    """`change` may return a new optimizer."""
    if model is None:
        model, optimizer = setup()
    for step in steps(at + 10):
        if step == at:
            optimizer = change(model, optimizer) or optimizer
        model.zero_grad()
        update(model, optimizer)


def in_groups(change, body_lr=0.01, **options):
    model = network()
    groups = [{"params": model[1:].parameters()}, {"params": model.body.parameters(), "lr": body_lr}]
    train(change, model=model, optimizer=torch.optim.Adam(groups, lr=0.01), **options)


def _freeze(model, _):
    model.body.requires_grad_(False)


def _detach(model, _):
    model.body.register_forward_hook(lambda *call: call[2].detach())


def _replace(model, _):
    model.head = nn.Linear(8, 4)


def _rebuild_frozen(model, optimizer):
    _freeze(model, optimizer)
    return torch.optim.Adam(model[1:].parameters())


frozen, frozen_late = partial(train, _freeze), partial(train, _freeze, at=80)
detached, detached_early = partial(train, _detach), partial(train, _detach, at=5)
replaced = partial(train, _replace)
left_out = partial(train, lambda model, _: torch.optim.Adam(model[1:].parameters()))
group_dropped = partial(in_groups, lambda _, optimizer: optimizer.param_groups.__delitem__(1))
group_set_to_zero = partial(in_groups, lambda _, optimizer: optimizer.param_groups[1].update(lr=0))
group_at_zero = partial(in_groups, lambda *_: None, body_lr=0, at=1)
frozen_and_rebuilt = partial(train, _rebuild_frozen)
rebuilt = partial(train, lambda model, _: torch.optim.SGD(model.parameters(), lr=0.01))


def _anneal_and_freeze(model, optimizer):
    optimizer.param_groups[1]["lr"] = 0
    _freeze(model, optimizer)


def _recalibrate(model, _):
    model.norm.weight = nn.Parameter(torch.ones(8))


def _grow(model, _):
    model.extra = nn.Linear(4, 4)


def _grow_and_add(model, optimizer):
    _grow(model, optimizer)
    optimizer.add_param_group({"params": model.extra.parameters()})


annealed_and_frozen = partial(in_groups, _anneal_and_freeze)
recalibrated, grown, grown_and_added = (partial(train, each) for each in (_recalibrate, _grow, _grow_and_add))


def with_copy(dtype, share):
    model, optimizer = setup()
    average = network().to(dtype).requires_grad_(False)
    for _ in steps():
        update(model, optimizer)
        for kept, trained in zip(average.parameters(), model.parameters(), strict=True) if share else ():
            kept.lerp_(trained.detach().to(dtype), share)


bf16_average, fp32_average = partial(with_copy, torch.bfloat16, 1e-4), partial(with_copy, torch.float32, 1e-4)
bf16_reference, bf16_copy = partial(with_copy, torch.bfloat16, 0), partial(with_copy, torch.bfloat16, 1)


def gradual_freezing(freeze_after=13):
    train(_freeze, at=freeze_after + 1)


def unfrozen(add=False):
    def thaw(model, optimizer):
        model.body.requires_grad_(True)
        if add:
            optimizer.add_param_group({"params": model.body.parameters()})

    model = network()
    model.body.requires_grad_(False)
    train(thaw, model=model, optimizer=torch.optim.Adam(model[1:].parameters()))


unfrozen_and_added = partial(unfrozen, add=True)


def with_heads(choose, count=30):
    model = nn.ModuleList([network(), nn.Linear(4, 4), nn.Linear(4, 4)])
    optimizer = torch.optim.Adam(model.parameters())
    for step in steps(count):
        update(nn.Sequential(model[0], *(model[index] for index in choose(step))), optimizer)


tasks_in_turn = partial(with_heads, lambda step: [1 + (step - 1) // 5 % 2])
layer_drop = partial(with_heads, lambda _: [index for index in (1, 2) if torch.rand(()) < 0.6], 60)


def in_dtype(dtype, lr, kind=torch.optim.AdamW, warm_up=0):
    model = network().to(dtype)
    optimizer = kind(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / warm_up) ** 4 if warm_up else 1)
    for _ in steps(20):
        update(model, optimizer)
        scheduler.step()


class Compensated(torch.optim.SGD):
    """Stands for the optimizers that keep what rounding loses, and apply it once it is large enough."""


bf16_weights = partial(in_dtype, torch.bfloat16, 1e-6)
bf16_gains = partial(in_dtype, torch.bfloat16, 1e-3)
bf16_gains_in_warm_up = partial(in_dtype, torch.bfloat16, 3e-4, warm_up=15)
fp16_weights = partial(in_dtype, torch.float16, 1e-4, torch.optim.SGD)
bf16_large_steps = partial(in_dtype, torch.bfloat16, 3e-2)
bf16_warm_up = partial(in_dtype, torch.bfloat16, 3e-2, warm_up=12)
bf16_other_optimizer = partial(in_dtype, torch.bfloat16, 1e-4, Compensated)


def autocast():
    model, optimizer = setup(lr=1e-5)
    for _ in steps():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()


def heads_in_turn(used=(0, 1, 0, 1)):
    trunk, heads = network(), nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    model = nn.ModuleDict({"trunk": trunk, "heads": heads})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in steps(64):
        optimizer.zero_grad()
        heads[used[(step - 1) // 16]](trunk(torch.randn(8, 4))).square().mean().backward()
        optimizer.step()


head_never_used = partial(heads_in_turn, (0, 0, 0, 0))


class _Extended(nn.Module):
    def __init__(self, extras):
        super().__init__()
        self.base, self.extras = network(), extras

    def forward(self, x):
        for each in self.extras.values() if isinstance(self.extras, dict) else self.extras:
            x = x + (each(x) if callable(each) else each)
        return self.base(x)


def _train_with(extras, also_trained=()):
    model = _Extended(extras)
    optimizer = torch.optim.Adam([*model.parameters(), *also_trained], lr=0.01)
    for _ in steps():
        update(model, optimizer)


def layers_in_a_list():
    _train_with([nn.Linear(4, 4), nn.Linear(4, 4)])


def parameter_in_a_dict():
    _train_with({"shift": nn.Parameter(torch.zeros(4))})


def teacher_in_a_list():
    _train_with([nn.Linear(4, 4).eval(), nn.Linear(4, 4).requires_grad_(False)])


def list_given_to_the_optimizer():
    layer = nn.Linear(4, 4)
    _train_with([layer], layer.parameters())


def bias_that_cancels():
    """Its gradient is rounding noise, which half precision turns into zeros."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model[0].bias.register_hook(lambda gradient: (gradient / 100).half().float())
    train(lambda *_: None, model=model, optimizer=torch.optim.Adam(model.parameters(), lr=0.01))
