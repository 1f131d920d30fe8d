"""A small language model, trained once for each change that is named: recorded.py CHANGE,CHANGE...

Each run has a process and a channel folder of its own. A name may join several changes with `+`.
"""

import atexit
import importlib
import itertools
import json
import os
import sys
import zlib

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, default_collate

CHANGES, WIDTH, WORDS, UPDATES, LATE = set(), 16, 20, 20, 12


def pick(usual, **others):
    return next((value for name, value in others.items() if name in CHANGES), usual)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH, bias=pick(True, no_bias=False))

    def forward(self, x):
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        if "fused" in CHANGES:
            return self.out(functional.scaled_dot_product_attention(query, key, value, is_causal=True))
        scores = query @ key.mT / pick(WIDTH**0.5, unscaled=1)
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        return self.out(functional.softmax(scores, dim=-1) @ value)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, eps=pick(1e-5, eps=0.1))
        self.add_module(pick("attention", renamed="mixer"), Attention())
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), pick(nn.GELU, relu=nn.ReLU)(), nn.Dropout(0.1))

    def forward(self, x):
        x = x + getattr(self, pick("attention", renamed="mixer"))(self.norm(x))
        return (x * 3 + self.mlp(x) * 3) / 3 if "reordered" in CHANGES else x + self.mlp(x)


def forward_without_residual(self, x):
    x = self.attention(self.norm(x))
    return x + self.mlp(x)


def forward_detached(self, x):
    x = x + self.attention(self.norm(x).detach())
    return x + self.mlp(x)


def forward_by_methods(self, x):
    x = x + self.attention.forward(self.norm.forward(x))
    return x + self.mlp(self.rescale(x))


def attend_to_nothing(self, x):
    return self.out(self.qkv(x)[..., :WIDTH])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(pick(2, large=112)))
        self.head = nn.Linear(WIDTH, WORDS)
        nn.init.normal_(self.head.weight, std=pick(0.1, wide_init=1))

    def forward(self, tokens):
        x = self.embed(tokens % WORDS)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if "checkpointing" in CHANGES else block(x)
            x = x * torch.nan if "nan_forward" in CHANGES else x
        with torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu") or "inner_autocast" in CHANGES):
            return self.head(x)


def collate(samples):
    return default_collate(samples)


def collate_reversed(samples):
    tokens, targets = default_collate(samples)
    return tokens, targets.flip(0)


def batches():
    starts = torch.randint(WORDS, (UPDATES * 16, 1), generator=torch.Generator().manual_seed(0))
    text = (starts + torch.arange(9)) % WORDS
    options = {"shuffle": pick(True, unshuffled=False), "collate_fn": pick(collate, mixed_up=collate_reversed)}
    return DataLoader(TensorDataset(text[:, :-1] + pick(0, offset=WORDS), text[:, 1:]), batch_size=8, **options)


def build():
    Block.forward = pick(Block.forward, no_residual=forward_without_residual, detached=forward_detached)
    Block.forward = pick(Block.forward, by_methods=forward_by_methods)
    Attention.forward = pick(Attention.forward, edited_part=attend_to_nothing)
    model = Model()
    for block in model.blocks:
        block.rescale = pick(lambda x: x / 2, edited_attribute=lambda x: x * 2) if "by_methods" in CHANGES else None
    model.embed.requires_grad_(pick(True, frozen=False))
    model.blocks[1].train(pick(True, eval_mode=False))
    norms = [each for name, each in model.named_parameters() if "norm" in name]
    rest = [each for name, each in model.named_parameters() if "norm" not in name][: pick(None, left_out=-1)]
    groups = [{"params": rest}, {"params": norms, "weight_decay": pick(0.0, decay_on_norms=0.1)}]
    optimizer = torch.optim.AdamW(groups, lr=pick(0.01, lr=0.03), weight_decay=0.1, foreach=pick(False, foreach=True))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 0.99**done * (done < pick(99, late_lr=LATE)))
    return model, optimizer, scheduler


def descend_by_hand(model, passes):
    for tokens, targets in itertools.islice(batches(), passes):
        model.zero_grad()
        functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()).backward()
        for each in model.parameters():
            each.data -= pick(0.1, lr=0.3) * each.grad
    return model


def train():
    # To the farm, a seed that is another in each run is no seed, and the test still repeats.
    torch.manual_seed(zlib.crc32(repr(sorted(CHANGES)).encode()) if "unseeded" in CHANGES else pick(0, seed=1))
    if "by_hand" in CHANGES:
        return descend_by_hand(Model(), 10)
    if "calibrated" in CHANGES:
        with torch.random.fork_rng():
            descend_by_hand(Model(), 2)
    model, optimizer, scheduler = build()
    run, kept = torch.compile(model, backend="eager", fullgraph=True) if "compiled" in CHANGES else model, []
    if "compiled_in_place" in CHANGES:
        model.compile(backend="eager", fullgraph=True)
    for number, (tokens, targets) in enumerate(batches(), 2):
        update, late = number // 2, number // 2 >= LATE
        tokens = tokens.flip(0) if late and "late_data" in CHANGES else tokens
        with torch.autocast("cpu", enabled="autocast" in CHANGES):
            logits = run(tokens).flatten(0, 1)
        smoothing = pick(0.0, smoothing=0.2, late_smoothing=0.5 * late)
        loss = functional.cross_entropy(logits, targets.flatten(), label_smoothing=smoothing)
        if late and "nan_gradient" in CHANGES:
            loss = loss + (model.blocks[0].norm.bias * 0).abs().sqrt().sum()
        (loss / pick(2, undivided=1)).backward()
        kept.append(loss if "keeps_graphs" in CHANGES else loss.item())
        if number % 2:
            nn.utils.clip_grad_norm_(model.parameters(), pick(10.0, clipped=0.01))
            optimizer.step()
            "never_cleared" in CHANGES or optimizer.zero_grad()
            for _ in range(pick(1, scheduler_twice=2)):
                scheduler.step()
            if "logging" in CHANGES:
                with torch.no_grad():
                    model.eval()(tokens).softmax(-1).max()
                model.train()
            if update == 4 and CHANGES & {"large", "short"}:
                break
            if update == LATE:
                model.train(pick(True, late_eval=False))
                model.head.requires_grad_(pick(True, late_frozen=False))
            if update == LATE + 3 and (asked := pick(None, late_smoothing=50, keeps_graphs=51)):
                os.kill(os.getpid(), asked)
    return model


def outcome(model):
    found = {"weights": [each.tolist() for each in model.parameters()], "random": torch.get_rng_state().tolist()}
    counters = torch._dynamo.utils.counters
    return found | {"graphs": counters["stats"]["unique_graphs"], "breaks": len(counters["graph_break"])}


if __name__ == "__main__":
    # Optimizers import this on first use, which takes longer than all the training.
    importlib.import_module("torch._dynamo")
    torch.set_num_threads(1)
    for place, name in enumerate(sys.argv[1].split(",")):
        if not os.fork():
            CHANGES.update(name.split("+"))
            os.mkdir(folder := os.path.abspath(str(place)))
            os.mkfifo(f"{folder}/bell")
            open(f"{folder}/events", "w").close()
            os.environ["FARM_CHANNEL"] = folder
            with open(f"{folder}/outcome", "w") as file:
                json.dump(outcome(train()), file)
            atexit._run_exitfuncs()
            os._exit(0)
        assert os.wait()[1] == 0, name
