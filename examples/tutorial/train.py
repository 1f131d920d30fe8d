"""Fits a small network to a noisy function. It knows nothing of the farm."""

import torch
from torch import nn

torch.manual_seed(0)
inputs = torch.randn(2048, 8)
targets = inputs.sin().sum(dim=1, keepdim=True) + 0.1 * torch.randn(2048, 1)
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(1, 41):
    batch = torch.randint(len(inputs), (128,))
    loss = nn.functional.mse_loss(model(inputs[batch]), targets[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step={step} loss={loss.item():.4f}")
