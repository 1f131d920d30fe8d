"""A script with many kinds of state. `first` is the original, and each other case resumes it and forgets something."""

import copy
import sys

import torch
from forking import run_each
from torch import nn

import farm

SAVED_AT, STEPS = 6, 12


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("constant", torch.ones(4))

    def forward(self, x):
        self.centre.lerp_(x.mean(0), 0.1)
        self.seen = x.detach()
        return x - self.centre


class Smoother:
    """Keeps a list of tensors and a count, as diffusers' EMAModel and torch_ema do."""

    def __init__(self, model):
        self.shadow_params, self.num_updates = [each.detach().clone() for each in model.parameters()], 0

    def update(self, model):
        self.num_updates += 1
        for mean, each in zip(self.shadow_params, model.parameters(), strict=True):
            mean.lerp_(each.detach(), 0.1)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def integers(name):
    return nn.ParameterDict({name: nn.Parameter(torch.zeros(2, dtype=torch.int8), requires_grad=False)})


def save(path, temp, **parts):
    torch.save(
        {"rng": torch.get_rng_state(), "temp": temp.detach()}
        | {name: each.state_dict() for name, each in parts.items()},
        path,
    )


def train(forgets=None, kind="ema", half=False, steps=STEPS):
    model = nn.Sequential(Normaliser(), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    critic, temp = nn.Linear(1, 1), nn.Parameter(torch.ones(()))
    temp_optimizer = torch.optim.SGD([temp], lr=0.01)
    optimizer, critic_optimizer = (torch.optim.Adam(each.parameters(), lr=0.05) for each in (model, critic))
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(critic_optimizer, patience=99)
    unusual = [torch.jit.trace(nn.BatchNorm1d(4).eval(), torch.ones(2, 4)), nn.LazyLinear(2), torch.eye(4).to_sparse()]
    target, best_model = copy.deepcopy(critic), copy.deepcopy(critic)
    # Keras keeps a dropout layer's seed in this way, and no checkpoint has it.
    quantised, dropout = integers("weight"), integers("seed_generator_1/seed_generator_state")
    # The original never changes this, so that its other values in a resumed run show nothing.
    ema_of_nothing = nn.Linear(2, 2).apply(lambda x: x.bias.data.fill_(forgets is None))
    smooth = {"ema": copy.deepcopy, "list": Smoother, "swa": torch.optim.swa_utils.AveragedModel}[kind](model)
    ema, smooth = (smooth, None) if kind == "ema" else (None, smooth)
    parts = {"model": model, "critic": critic, "optimizer": optimizer, "critic_optimizer": critic_optimizer}
    parts |= {"scaler": scaler, "plateau": plateau, "target": target, "average": ema or smooth, "quantised": quantised}
    if forgets is not None:
        saved = torch.load(f"{kind}.pt")
        for name, key in (each.split("/") for each in forgets if "/" in each):
            saved[name][key] = parts[name].state_dict()[key]
        if half:
            saved["average"] = {key: value.half() for key, value in saved["average"].items()}
        for name in parts.keys() - set(forgets):
            parts[name].load_state_dict(saved[name])
        temp.data = temp.data if "temp" in forgets else saved["temp"]
        model[1].requires_grad_("unfrozen" not in forgets)
        if "statistics" in forgets:
            model[2].reset_running_stats()
        if "rng" not in forgets:
            torch.set_rng_state(saved["rng"])
    for step in range(1 if forgets is None else SAVED_AT + 1, steps + 1):
        x = torch.randn(16, 4) + 1
        if kind == "list":
            model[3].requires_grad_(step > 3)
        loss = (temp * critic(model(x)) - x[:, :1]).square().mean()
        scaler.scale(loss).backward()
        for each in (optimizer, critic_optimizer, temp_optimizer):
            scaler.step(each)
            each.zero_grad()
        scaler.update()
        plateau.step(1.0)
        with torch.no_grad():
            target.weight.lerp_(critic.weight, 0.1)
            for each in (*quantised.parameters(), *dropout.parameters()):
                each.add_(1)
            for mean, each in zip(ema.parameters(), model.parameters(), strict=True) if ema else ():
                mean.lerp_(each, 0.1)
        if smooth:
            (smooth.update if kind == "list" else smooth.update_parameters)(model)
        best_model = copy.deepcopy(critic)
        farm.report(step=step, loss=loss.item())
        if step == SAVED_AT:
            save(f"{kind}.pt", temp, **parts)
    return best_model, ema_of_nothing, unusual


ORIGINALS = {
    "ema": train,
    "list": lambda: train(kind="list"),
    "swa": lambda: train(kind="swa"),
    "ended": lambda: train(steps=SAVED_AT),
}
RESUMES = {
    "whole": lambda: train([]),
    "whole-list": lambda: train([], "list"),
    "whole-swa": lambda: train([], "swa"),
    "half": lambda: train([], half=True),
    "other-batches": lambda: train(["rng"]),
    "ema": lambda: train(["average"]),
    "ema-and-rng": lambda: train(["average", "rng"]),
    "list": lambda: train(["average"], "list"),
    "swa": lambda: train(["average"], "swa"),
    "count": lambda: train(["average/num_updates"], "list"),
    "buffer": lambda: train(["model/0.centre"]),
    "buffer-and-rng": lambda: train(["model/0.centre", "rng"]),
    "batch-norm": lambda: train(["model/2.running_mean"]),
    "reset": lambda: train(["statistics", "rng"]),
    "frozen": lambda: train(["unfrozen"]),
    "temp": lambda: train(["temp"]),
    "target": lambda: train(["target"]),
    "quantised": lambda: train(["quantised"]),
    "scaler": lambda: train(["scaler"]),
    "plateau": lambda: train(["plateau"]),
    "critic": lambda: train(["critic"]),
    "critic-optimizer": lambda: train(["critic_optimizer"]),
}

if __name__ == "__main__":
    run_each(RESUMES if sys.argv[2:] else ORIGINALS)
