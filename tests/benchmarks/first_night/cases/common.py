"""Data, models and a launcher that the cases share. Each case keeps its own training loop.

A case's function is named for its task and not for its fault, so that a cause cannot score by quoting the name.
"""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

FAULT = os.environ.get("FAULT") == "1"
FEATURES, CLASSES = 16, 4
VOCABULARY, PAD, START = 24, 0, 1


def launch(cases):
    """Calls the function that the first argument names, with the other arguments."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cases[sys.argv[1]](*sys.argv[2:])


def log(step, loss=None, **others):
    values = others if loss is None else {"loss": loss, **others}
    if os.environ.get("RANK", "0") == "0":
        print(f"step {step}", *(f"{name} {value.item():.5f}" for name, value in values.items()))


def fixed(*shape):
    """The same normal values on every call and every rank, drawn apart from the global random state."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def clusters(count):
    labels = torch.randint(CLASSES, (count,))
    return fixed(CLASSES, FEATURES)[labels] + 1.2 * torch.randn(count, FEATURES), labels


def cluster_set(count):
    return TensorDataset(*clusters(count))


def readings(count):
    inputs = torch.randn(count, FEATURES)
    return inputs, torch.tanh(inputs @ fixed(FEATURES, 1) / 4) + 0.05 * torch.randn(count, 1)


def sentences(count, length=13):
    """Token ids from a Markov chain, in which a word usually decides the next one."""
    words = VOCABULARY - 2
    columns = [torch.randint(words, (count,))]
    for _ in range(length - 1):
        usual = (5 * columns[-1] + 3) % words
        columns.append(torch.where(torch.rand(count) < 0.8, usual, torch.randint(words, (count,))))
    return torch.stack(columns, 1) + 2


def mlp(inputs=FEATURES, outputs=CLASSES, dropout=0.0, norm=None):
    layers = [nn.Linear(inputs, 32), *([norm(32)] if norm else []), nn.ReLU()]
    return nn.Sequential(*layers, *([nn.Dropout(dropout)] if dropout else []), nn.Linear(32, outputs))


def token_loss(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


class Block(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.causal = causal
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), mlp(32, 32))

    def attend(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)

    def forward(self, hidden):
        heads = self.qkv(self.norm(hidden)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        hidden = hidden + self.out(self.attend(*heads).transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Transformer(nn.Module):
    def __init__(self, *blocks, outputs=VOCABULARY):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 32), nn.Parameter(0.1 * torch.randn(32, 32))
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(32, outputs)

    def forward(self, input_ids):
        return self.head(self.blocks(self.tokens(input_ids) + self.positions[: input_ids.shape[1]]))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(FEATURES + 1, FEATURES)

    def forward(self, noisy, time):
        return self.net(torch.cat([noisy, time], 1))


def flow_loss(model, clean):
    noise, time = torch.randn_like(clean), torch.rand(len(clean), 1)
    return F.mse_loss(model(torch.lerp(noise, clean, time), time), clean - noise)
