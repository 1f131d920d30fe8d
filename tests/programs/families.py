"""Small models of several families. Each case trains in a forked process, whose rank is its place in the arguments."""

import atexit
import os
import sys

import torch
from torch import nn
from transformers import BertConfig, BertModel

WIDTH, UPDATES = 8, 24


class Routed(nn.Module):
    """No name in it says that it is a mixture of experts. The last two branches are never picked."""

    def __init__(self, dead=""):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.pick, self.dead = nn.Linear(WIDTH, 4), dead

    def forward(self, x):
        odds = self.pick(x).softmax(-1)
        odds = odds.detach() if self.dead == "router" else odds
        mixed = sum(odds[:, [index]] * self.branches[index](x) for index in range(2))
        return x + (mixed.detach() if self.dead == "layer" else mixed)


class Stack(nn.Module):
    """It has as many classes as layers, so its head has a router's shape. Its last layer is left out."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = layer(x)
        return self.head(x)


class MeanPooled(nn.Module):
    def __init__(self, layer):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 1}
        self.bert, self.layer = BertModel(BertConfig(vocab_size=2, **sizes)), layer

    def forward(self, x):
        return self.bert((x > 0).long(), output_hidden_states=True).hidden_states[self.layer].mean(1)


class OnBackbone(nn.Module):
    def __init__(self, pretrained):
        super().__init__()
        self.backbone = nn.ModuleDict({"body": nn.Linear(WIDTH, WIDTH), "out": nn.Linear(WIDTH, 3)})
        if pretrained:
            self.backbone.load_state_dict(self.backbone.state_dict())

    def forward(self, x):
        return self.backbone["body"](x)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(UPDATES):
        step(optimizer, (model(torch.randn(16, WIDTH)) - 1).square().mean())


def train_two(how):
    maker, critic = nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
    first, second = (torch.optim.Adam(each.parameters(), lr=0.01) for each in (critic, maker))
    for _ in range(UPDATES):
        real, made = torch.randn(16, WIDTH) + 1, maker(torch.randn(16, WIDTH))
        if how == "one-loss":
            second.zero_grad()
            step(first, critic(made).square().mean())
            second.step()
            continue
        critic.requires_grad_(True)
        step(first, critic(made.detach()).mean() - critic(real).mean())
        critic.requires_grad_(how != "frozen")
        step(second, made.square().mean() if how == "unrelated" else -critic(made).mean())


CASES = {
    "routed": lambda: train(nn.Sequential(Routed(), Routed())),
    "dead-router": lambda: train(nn.Sequential(Routed(), Routed("router"))),
    "dead-layer": lambda: train(nn.Sequential(Routed(), Routed("layer"))),
    "layer-skipped": lambda: train(Stack()),
    "pooler": lambda: train(MeanPooled(-1)),
    "bert-layer-skipped": lambda: train(MeanPooled(-2)),
    "backbone": lambda: train(OnBackbone(pretrained=True)),
    "own-head": lambda: train(OnBackbone(pretrained=False)),
    "gan": lambda: train_two("gan"),
    "gan-frozen": lambda: train_two("frozen"),
    "one-loss": lambda: train_two("one-loss"),
    "unrelated": lambda: train_two("unrelated"),
}

torch.set_num_threads(1)
for rank, case in enumerate(sys.argv[1:]):
    if not (child := os.fork()):
        os.environ["RANK"] = str(rank)
        torch.manual_seed(0)
        CASES[case]()
        atexit._run_exitfuncs()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, case
