"""Small models of several families. Each case trains in a forked process, whose rank is its place in the arguments."""

import atexit
import os
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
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


class Skipping(nn.Module):
    """It leaves out the last of four blocks. The layer before them has four outputs, as a router would."""

    def __init__(self, block=None, first=None, how="stacked"):
        super().__init__()
        self.first, self.widen, self.how = first or nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH), how
        self.blocks = nn.ModuleList(block() if block else nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        early = self.first(x)
        early = self.widen(early[:, :4])
        if self.how == "parallel":
            return sum(block(early) for block in self.blocks[:-1])
        for block in self.blocks[:-1]:
            if self.how != "dropped" or torch.rand(()) < 0.7:
                x = block(x * early.sigmoid() if self.how == "gated" else x + early)
        return x + early


class Expert(nn.Module):
    def __init__(self, whole=True):
        super().__init__()
        self.w1, self.w2, self.w3 = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.whole = whole

    def forward(self, x):
        return self.w2(self.w1(x).tanh() * (self.w3(x) if self.whole else 1))


class Mixture(nn.Module):
    """It picks one of its first three experts for each batch. `broken` names the experts that skip a layer."""

    def __init__(self, broken=""):
        super().__init__()
        self.experts = nn.ModuleList(Expert(broken != "routed") for _ in range(4))
        self.shared_experts, self.gate = Expert(broken != "shared"), nn.Linear(WIDTH, 4)

    def forward(self, x):
        index = int(torch.randint(3, ()))
        return x + self.shared_experts(x) + self.gate(x).softmax(-1)[:, [index]] * self.experts[index](x)


class Reused(Routed):
    def forward(self, x):
        return super().forward(super().forward(x))


class Einsum(Routed):
    def forward(self, x):
        outputs = torch.stack([branch(x) for branch in self.branches[:2]], 1)
        return torch.einsum("be,bed->bd", self.pick(x).softmax(-1)[:, :2], outputs)


class Checkpointed(Routed):
    """Autograd's graph does not show what is inside it, so only the router's name can tell."""

    def __init__(self):
        super().__init__()
        self.router = self._modules.pop("pick")

    def mix(self, x):
        odds = self.router(x).softmax(-1)
        return sum(odds[:, [index]] * self.branches[index](x) for index in range(2))

    def forward(self, x):
        return checkpoint(self.mix, x.requires_grad_(), use_reentrant=True)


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


def train_beside_a_copy():
    model = nn.Sequential(nn.Linear(WIDTH, 3))
    task = nn.ModuleDict({"model": model, "average": OnBackbone(pretrained=True)})
    train(task["model"])


def train(model, updates=UPDATES):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(updates):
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
    "after-a-stem": lambda: train(Skipping()),
    "gated-stack": lambda: train(Skipping(how="gated")),
    "branch-skipped": lambda: train(Skipping(how="parallel")),
    "layer-drop": lambda: train(Skipping(how="dropped"), 60),
    "dense-block-skipped": lambda: train(Skipping(first=Mixture())),
    "mixture-skipped": lambda: train(Skipping(Mixture)),
    "skipped-in-experts": lambda: train(Mixture("routed"), 60),
    "skipped-in-shared-expert": lambda: train(Mixture("shared")),
    "mixtures": lambda: train(nn.Sequential(Mixture(), Mixture())),
    "reused": lambda: train(nn.Sequential(Reused(), Reused())),
    "einsum": lambda: train(nn.Sequential(Einsum(), Einsum())),
    "checkpointed": lambda: train(nn.Sequential(Checkpointed(), Checkpointed())),
    "pooler": lambda: train(MeanPooled(-1)),
    "bert-layer-skipped": lambda: train(MeanPooled(-2)),
    "backbone": lambda: train(OnBackbone(pretrained=True)),
    "own-head": lambda: train(OnBackbone(pretrained=False)),
    "beside-a-copy": train_beside_a_copy,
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
