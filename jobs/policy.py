"""A small policy that regresses a chunk of actions from an observation, and demonstrations for it to imitate."""

import torch
from torch import Tensor, nn

JOINTS, HORIZON = 4, 4
JOINT_RANGE = 3.0


class Policy(nn.Module):
    scale: Tensor

    def __init__(self, width: int = 64, dropout: float = 0.1) -> None:
        super().__init__()
        # A buffer is saved with the weights, so inference cannot normalise differently from training.
        self.register_buffer("scale", torch.full((2 * JOINTS,), JOINT_RANGE))
        self.trunk = nn.Sequential(
            nn.Linear(2 * JOINTS, width),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(width, width),
            nn.GELU(),
        )
        self.head = nn.Linear(width, HORIZON * JOINTS)

    def forward(self, observations: Tensor) -> Tensor:
        actions: Tensor = self.head(self.trunk(observations / self.scale))
        return actions.reshape(-1, HORIZON, JOINTS)


def demonstrations(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Returns joint angles with their goals, and the moves of a noisy controller that steers towards the goals."""
    observations = JOINT_RANGE * (2 * torch.rand(count, 2 * JOINTS, generator=generator) - 1)
    angles, goals = observations.chunk(2, dim=1)
    moves = []
    for _ in range(HORIZON):
        moves.append(torch.tanh(0.5 * (goals - angles)) + 0.1 * torch.randn(count, JOINTS, generator=generator))
        angles = angles + moves[-1]
    return observations, torch.stack(moves, dim=1)
