"""The tasks that can be trained. Each is a model with its data and its loss."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from farm.jobs import language, policy

Batch = tuple[Tensor, Tensor]
"""Inputs and targets."""

TRAINING_EXAMPLES, EVAL_EXAMPLES = 1024, 16


@dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    generate: Callable[[int, torch.Generator], Batch]
    loss: Callable[[Tensor, Tensor], Tensor]

    def data(self) -> tuple[Batch, Batch]:
        """Returns the training examples and the evaluation examples, which are the same in every process."""
        inputs, targets = self.generate(EVAL_EXAMPLES + TRAINING_EXAMPLES, torch.Generator().manual_seed(0))
        cut = EVAL_EXAMPLES
        return (inputs[cut:], targets[cut:]), (inputs[:cut], targets[:cut])


TASKS = {
    "lm": Task(language.LanguageModel, language.sentences, language.next_token_loss),
    "policy": Task(policy.Policy, policy.demonstrations, nn.functional.mse_loss),
}


@dataclass
class Batches:
    """Serves one rank's share of the data, reshuffled each epoch. A resume needs to restore only `position`."""

    examples: Batch
    size: int
    seed: int
    rank: int
    world_size: int
    position: int = 0
    """How many micro-batches have been taken."""

    def take(self) -> Batch:
        inputs, targets = self.examples
        epoch, index = divmod(self.position, len(inputs) // (self.size * self.world_size))
        order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(self.seed * 1_000_003 + epoch))
        start = (index * self.world_size + self.rank) * self.size
        chosen = order[start : start + self.size]
        self.position += 1
        return inputs[chosen], targets[chosen]
