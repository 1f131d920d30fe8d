"""A model of a training script under the probe, which gives the events of a run and of its resume."""

import math
import random
from dataclasses import dataclass, replace

from farm.events import Metrics
from farm.events.probe import Fingerprint
from tests.helpers.judging import judge


@dataclass(frozen=True)
class Script:
    updates: int = 60
    saves: tuple = (20, 40, 60)
    """The updates after which it saves."""
    label: object = staticmethod(lambda update: [update])
    printed: object = staticmethod(lambda update: update)
    """The step that it prints for an update, or None if it prints no line."""
    numbered: bool = True
    accumulation: int = 1
    probe: bool = True
    seed: int = 0
    """Another seed means other batches."""
    loss_factor: float = 1.0
    eval_factor: float = 1.0
    lr: object = staticmethod(lambda update: 0.01 * 0.5 ** ((update - 1) // 25))
    adaptive_lr: bool = False

    def loss(self, update):
        noise = random.Random(f"{self.seed} {update}").gauss(0, 0.03)
        return round((1 + 3 * math.exp(-update / 12) + noise) * self.loss_factor, 5)

    def fingerprint(self, update, **changes):
        fields = {"step": update, "weights": 1000 + update, "magnitude": 50.0 + update, "lr": self.lr(update + 1)}
        fields |= {"optimizer": {"step": update, "exp_avg": 1 / update} if update else {}}
        fields |= {"rng": {"torch": hash((self.seed, update))}, "inputs": hash((self.seed, update))}
        fields |= {"backwards": update * self.accumulation, "adaptive_lr": self.adaptive_lr}
        return Fingerprint(**fields | changes)

    def step(self, update, count):
        """The events of one update, which is this process's `count`th."""
        measured = {"loss": self.loss(update), "lr": self.lr(update)}
        events = [Metrics(source="probe", step=count, values=measured)] if self.probe else []
        if (step := self.printed(update)) is not None:
            events.append(Metrics(step=step if self.numbered else None, values={"loss": self.loss(update)}))
            if self.numbered and update % 10 == 0:
                events.append(
                    Metrics(step=step, values={"val_loss": (1 + 3 * math.exp(-update / 12)) * self.eval_factor})
                )
        return events

    def train(self):
        events = [self.fingerprint(0)] if self.probe else []
        for update in range(1, self.updates + 1):
            events += self.step(update, update)
            if self.probe and update in self.saves:
                events.append(self.fingerprint(update, labels=self.label(update)))
        return judge(events).trace

    def resume(self, from_step, loads=20, *, state=None, first_lines=(), checks=None, stage=None, **changes):
        """Judges a resume from the state after update `loads`. `changes` apply only to the resumed script."""
        script, events = replace(self, **changes), list(first_lines)
        if script.probe:
            events.append(script.fingerprint(loads, step=from_step or 0, **state or {}))
        for count, update in enumerate(range(loads + 1, script.updates + 1), 1):
            events += script.step(update, count)
        return judge(events, checks, original=self.train(), kind="resume", from_step=from_step, **stage or {})
