"""A fault under Accelerate, in a script with no functions."""

import torch
from accelerate import Accelerator
from common import FAULT, cluster_set, log, mlp
from torch.utils.data import DataLoader

torch.set_num_threads(1)
torch.manual_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
model = mlp()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: max(0.05, 1 - done / 40))
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(cluster_set(2560), 16, shuffle=True))

completed = 0
for inputs, labels in loader:
    with accelerator.accumulate(model):
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if FAULT or accelerator.sync_gradients:
            decay.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        completed += 1
        log(completed, loss)
