"""The zoo's model and data. FAULT, in the environment, names what to break or which healthy oddity to show."""

import os

import torch
from torch import nn
from torch.nn import functional

FAULT = os.environ.get("FAULT", "")
VOCABULARY, CONTEXT, WIDTH = 24, 12, 32
torch.set_num_threads(1)


class Experts(nn.Module):
    """Routes a whole batch to one expert, so that the others see no token."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))

    def forward(self, hidden, tokens):
        return hidden + 0.1 * self.experts[int(tokens.sum()) % len(self.experts)](hidden)


class Model(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.position = nn.Parameter(torch.randn(CONTEXT, WIDTH) * 0.2)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.routed = Experts() if FAULT == "idle-experts" else None
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.2)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens) + self.position
        query, key, value = self.qkv(hidden).chunk(3, dim=-1)
        hidden = hidden + functional.scaled_dot_product_attention(query, key, value, is_causal=FAULT != "mask-lost")
        update = self.mlp(hidden)
        if FAULT == "detached-layers":
            update = update.detach()
        hidden = hidden + functional.dropout(update, 0.2, training=self.training or FAULT == "dropout-in-eval")
        return self.head(self.routed(hidden, tokens) if self.routed else hidden)


def text(count=400):
    chance = torch.Generator().manual_seed(0)
    successors = torch.randint(VOCABULARY, (VOCABULARY, 2), generator=chance)
    columns = [torch.randint(VOCABULARY, (count,), generator=chance)]
    for _ in range(CONTEXT):
        columns.append(successors[columns[-1], torch.randint(2, (count,), generator=chance)])
    return torch.stack(columns, dim=1)


def loss_of(model, batch):
    return functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())


def predict(model, normalise=True):
    with torch.no_grad():
        logits = model.eval()(text(8)[:, :-1])[:, -1]
    return (logits.softmax(-1) if normalise else logits).tolist()
