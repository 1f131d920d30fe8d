"""Trains a transformer that never waits for its device, and adds what that took to a file: cost.py DEVICE WIDTH OUT"""

import json
import sys
import time

import torch
from torch import nn

DEVICE, WIDTH, OUT = torch.device(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
WARM_UP, STEPS = 40, 240


def now():
    getattr(torch, DEVICE.type).synchronize()
    return time.perf_counter()


torch.manual_seed(0)
words = 32 * WIDTH
blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True) for _ in range(6)]
model = nn.Sequential(nn.Embedding(words, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, words)).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
data, times = torch.randint(words, (STEPS, 8, WIDTH // 4), device=DEVICE), [now()]
for step, tokens in enumerate(data, 1):
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten() % 7)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % WARM_UP == 0:
        times.append(now())
        print(f"step={step} loss={loss.item():.4f}")
figures = {"start": times[1] - times[0], "step": (times[-1] - times[1]) / (STEPS - WARM_UP)}
figures["peak"] = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else 0
with open(OUT, "a") as file:
    print(json.dumps(figures | {"parameter": model[0].weight.nbytes}), file=file)
