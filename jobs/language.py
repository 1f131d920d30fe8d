"""A small causal transformer, and text from a made-up language for it to learn."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, CONTEXT = 32, 16
SUCCESSORS = 3


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.projection = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.dropout(self.projection(attended.transpose(1, 2).flatten(2)))
        return torch.add(hidden, self.dropout(self.mlp(hidden)))


class LanguageModel(nn.Module):
    def __init__(self, width: int = 32, heads: int = 4, layers: int = 2, dropout: float = 0.1) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        logits: Tensor = self.head(self.norm(self.blocks(hidden)))
        return logits


def sentences(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Returns tokens and their next tokens. Each has three possible successors, so the best loss is about 1.1."""
    grammar = torch.randint(VOCABULARY, (VOCABULARY, SUCCESSORS), generator=generator)
    columns = [torch.randint(VOCABULARY, (count,), generator=generator)]
    for _ in range(CONTEXT):
        columns.append(grammar[columns[-1], torch.randint(SUCCESSORS, (count,), generator=generator)])
    text = torch.stack(columns, dim=1)
    return text[:, :-1], text[:, 1:]


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
