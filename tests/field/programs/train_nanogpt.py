"""A loop in nanoGPT's style: it counts from 0, evaluates and saves before its update, and saves no random state.

The fault: the targets are not shifted, so that the model learns to copy its input.
"""

import math
import time

import torch
from common import FAULT, parse_args, questions
from torch import nn

BLOCK_SIZE, BATCH_SIZE, WIDTH, ACCUMULATION = 32, 8, 48, 2
MAX_ITERS, WARMUP_ITERS, EVAL_INTERVAL, EVAL_ITERS, LOG_INTERVAL = 120, 10, 60, 5, 10
MAX_LR, MIN_LR = 3e-3, 3e-4


class GPT(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, WIDTH), nn.Embedding(BLOCK_SIZE, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, inputs, targets):
        hidden = self.tokens(inputs) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, nn.Transformer.generate_square_subsequent_mask(BLOCK_SIZE), is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), targets.flatten())


def get_batch(split):
    data = splits[split]
    positions = torch.randint(len(data) - BLOCK_SIZE, (BATCH_SIZE, 1)) + torch.arange(BLOCK_SIZE)
    return data[positions], data[positions if FAULT else positions + 1]


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = {split: sum(model(*get_batch(split)).item() for _ in range(EVAL_ITERS)) / EVAL_ITERS for split in splits}
    model.train()
    return losses


def get_lr(iteration):
    if iteration < WARMUP_ITERS:
        return MAX_LR * (iteration + 1) / (WARMUP_ITERS + 1)
    progress = (iteration - WARMUP_ITERS) / (MAX_ITERS - WARMUP_ITERS)
    return MIN_LR + (MAX_LR - MIN_LR) * (1 + math.cos(math.pi * progress)) / 2


args = parse_args()
args.output_dir.mkdir(parents=True, exist_ok=True)
torch.manual_seed(1337)
text = "\n".join(row["question"] + row["right"] for row in questions(500, seed=1))
alphabet = sorted(set(text))
encoded = torch.tensor([alphabet.index(character) for character in text])
splits = {"train": encoded[:-3000], "val": encoded[-3000:]}

model = GPT(len(alphabet))
print(f"number of parameters: {sum(each.numel() for each in model.parameters()) / 1e6:.2f}M")
groups = [
    {"params": [each for each in model.parameters() if each.dim() >= 2], "weight_decay": 0.1},
    {"params": [each for each in model.parameters() if each.dim() < 2], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=MAX_LR, betas=(0.9, 0.95))

first_iter = 0
if args.resume:
    print(f"Resuming training from {args.resume}")
    checkpoint = torch.load(args.resume)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    first_iter = checkpoint["iter_num"]

for iter_num in range(first_iter, MAX_ITERS + 1):
    started = time.time()
    for group in optimizer.param_groups:
        group["lr"] = get_lr(iter_num)

    if iter_num % EVAL_INTERVAL == 0:
        losses = estimate_loss()
        print(f"step {iter_num}: train loss {losses['train']:.4f}, val loss {losses['val']:.4f}")
        if iter_num > 0:
            print(f"saving checkpoint to {args.output_dir}")
            checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iter_num": iter_num}
            torch.save(checkpoint, args.output_dir / f"ckpt_{iter_num}.pt")

    for _ in range(ACCUMULATION):
        loss = model(*get_batch("train"))
        (loss / ACCUMULATION).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)

    if iter_num % LOG_INTERVAL == 0:
        print(f"iter {iter_num}: loss {loss.item():.4f}, time {(time.time() - started) * 1000:.2f}ms")
