"""Faults that lose state on resume: restarts.py CASE FOLDER [CHECKPOINT]"""

from pathlib import Path

import torch
import torch.nn.functional as F
from common import FAULT, FEATURES, clusters, launch, log, mlp, readings


def steps(folder, checkpoint, **parts):
    """Yields the step numbers. It first restores the parts from the checkpoint, and saves them every 20 steps."""
    done = 0
    if checkpoint:
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["rng"])
        done = saved["step"]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for step in range(done + 1, 41):
        yield step
        if step % 20 == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**state, "step": step, "rng": torch.get_rng_state()}, Path(folder, f"step-{step}.pt"))


def half_precision(folder, checkpoint=None):
    model, amp = mlp(), torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for step in steps(folder, checkpoint, model=model, optimizer=optimizer, **({} if FAULT else {"amp": amp})):
        inputs, labels = clusters(32)
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        amp.scale(loss).backward()
        amp.step(optimizer)
        amp.update()
        log(step, loss)


def editing(folder, checkpoint=None):
    encoder, judge = mlp(outputs=FEATURES), mlp(outputs=1)
    opt_e, opt_d = torch.optim.Adam(encoder.parameters(), 1e-2), torch.optim.Adam(judge.parameters(), 1e-3)
    others = {} if FAULT else {"judge": judge, "opt_d": opt_d}
    for step in steps(folder, checkpoint, model=encoder, optimizer=opt_e, **others):
        real, _ = clusters(32)
        rebuilt = encoder(real)
        loss = F.mse_loss(rebuilt, real) + 0.01 * F.softplus(-judge(rebuilt)).mean()
        opt_e.zero_grad()
        loss.backward()
        opt_e.step()
        opt_d.zero_grad()
        (F.softplus(-judge(real)).mean() + F.softplus(judge(rebuilt.detach())).mean()).backward()
        opt_d.step()
        log(step, loss)


class Standardizer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(FEATURES))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, observations):
        self.total += observations.sum(0)
        self.seen += len(observations)
        return observations - self.total / self.seen


def imitation(folder, checkpoint=None):
    policy, standardizer = mlp(outputs=1), Standardizer()
    optimizer = torch.optim.Adam(policy.parameters(), lr=5e-3)
    others = {} if FAULT else {"standardizer": standardizer}
    for step in steps(folder, checkpoint, model=policy, optimizer=optimizer, **others):
        observations, torques = readings(32)
        loss = F.smooth_l1_loss(policy(standardizer(observations + 3)), torques)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)


if __name__ == "__main__":
    launch(globals())
