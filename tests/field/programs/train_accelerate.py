"""An Accelerate loop with gradient accumulation. The fault: the gradients are never cleared."""

from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from common import FAULT, noisy_patterns, parse_args
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 4

args = parse_args()
accelerator = Accelerator(gradient_accumulation_steps=2, project_dir=args.output_dir)
set_seed(42)
train_loader = DataLoader(TensorDataset(*noisy_patterns(1280, (1, 12, 12), seed=1)), batch_size=32, shuffle=True)
eval_loader = DataLoader(TensorDataset(*noisy_patterns(256, (1, 12, 12), seed=2)), batch_size=64)
model = nn.Sequential(nn.Flatten(), nn.Linear(144, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=EPOCHS * len(train_loader) // 2)
model, optimizer, train_loader, eval_loader, scheduler = accelerator.prepare(
    model, optimizer, train_loader, eval_loader, scheduler
)

starting_epoch = 0
if args.resume:
    accelerator.print(f"Resumed from checkpoint: {args.resume}")
    accelerator.load_state(args.resume)
    starting_epoch = int(Path(args.resume).name.removeprefix("step_")) // len(train_loader)
overall_step = starting_epoch * len(train_loader)

for epoch in range(starting_epoch, EPOCHS):
    model.train()
    total_loss = 0
    for images, labels in train_loader:
        with accelerator.accumulate(model):
            loss = nn.functional.cross_entropy(model(images), labels)
            total_loss += loss.detach().float()
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            if not FAULT:
                optimizer.zero_grad()
        overall_step += 1

    model.eval()
    correct = 0
    for images, labels in eval_loader:
        with torch.no_grad():
            predictions, references = accelerator.gather_for_metrics((model(images).argmax(dim=-1), labels))
        correct += (predictions == references).sum().item()
    metrics = {"accuracy": correct / len(eval_loader.dataset), "train_loss": total_loss.item() / len(train_loader)}
    accelerator.print(f"epoch {epoch}:", metrics)
    accelerator.save_state(args.output_dir / f"step_{overall_step}")

accelerator.end_training()
