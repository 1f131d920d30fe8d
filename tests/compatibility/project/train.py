"""Fits a line with no random numbers, so that any machine gives the same curve: train.py OUT [CHECKPOINT]"""

import os
import sys

import torch

FAULT = os.environ.get("FAULT")
inputs = torch.arange(32.0).reshape(8, 4).sin()
targets = inputs.sum(1, keepdim=True) + torch.arange(8.0).reshape(8, 1) % 2
model = torch.nn.Linear(4, 1)
for parameter in model.parameters():
    torch.nn.init.zeros_(parameter)
# Freezing this changes no value, so only the stored list of frozen parameters can show it.
model.unused = torch.nn.ParameterList([torch.ones(3)]).requires_grad_(FAULT != "planted")
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
hoard = torch.ones(int(os.environ.get("HOARD_BYTES", 0)), dtype=torch.uint8)

done = 0
if sys.argv[2:]:
    state = torch.load(sys.argv[2])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["rng"])
    done = state["step"]
for step in range(done + 1, 21):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    print(f"step={step} loss={loss.item():.5f} sync_gradients=True")
    if step % 10 == 0 and not done:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
        torch.save(state | {"step": step}, f"{sys.argv[1]}/step-{step}.pt")
