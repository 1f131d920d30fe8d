"""ZeRO-3 training, which saves both DeepSpeed's folder and a gathered state dict: zero.py OUT"""

import os
import sys

import deepspeed
import torch
from model import FAULT, Model, loss_of, text

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
out, rank = sys.argv[1], int(os.environ["RANK"])
torch.manual_seed(0)
model = Model()
config = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100_000},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
for step, batch in enumerate(text().view(-1, 2, 8, 13)[:, rank], 1):
    loss = loss_of(engine, batch)
    engine.backward(loss)
    engine.step()
    if rank == 0:
        print(f"step={step} loss={loss.item():.5f} grad_norm={engine.get_global_grad_norm():.4f}")
engine.save_checkpoint(f"{out}/shards{'-elsewhere' * (FAULT == 'shard-elsewhere' and rank == 1)}", "last")
with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=FAULT != "saved-ungathered"):
    if rank == 0:
        torch.save(model.state_dict(), f"{out}/weights.pt")
