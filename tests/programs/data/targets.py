"""Scripts whose targets do not fit their inputs, and scripts that only look so."""

import warnings

import torch
import torch.nn.functional as F
from common import Learner, case, points
from torch import nn

VOCABULARY, WIDTH = 24, 8


def text(padded=False):
    tokens = torch.randint(2, VOCABULARY, (8, 12))
    return tokens * (torch.arange(12) < torch.arange(4, 12)[:, None]) if padded else tokens


class Language(nn.Module):
    def __init__(self, kind="attention", pad=None):
        super().__init__()
        self.kind, self.embed = kind, nn.Embedding(VOCABULARY, WIDTH, padding_idx=pad)
        self.rnn = nn.GRU(WIDTH, WIDTH, batch_first=kind != "time_first") if kind in ("rnn", "time_first") else None
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, attention_mask=None):
        x = self.embed(tokens)
        if self.rnn:
            return self.head(self.rnn(x)[0])
        if self.kind in ("prefix", "start_vector"):
            x = torch.cat([torch.ones(len(x), 3 if self.kind == "prefix" else 1, WIDTH), x], 1)
        return self.head(x + F.scaled_dot_product_attention(x, x, x, is_causal=self.kind != "bidirectional"))


def token_loss(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def fit(model, loss_of, padded=False):
    learner = Learner(model)
    for _ in range(3):
        learner.descend(loss_of(model, text(padded)))


SHIFTS = {
    "once": lambda model, tokens: token_loss(model(tokens[:, :-1]), tokens[:, 1:]),
    "in_loss": lambda model, tokens: F.cross_entropy(model(tokens)[:, :-1].transpose(1, 2), tokens[:, 1:]),
    "twice": lambda model, tokens: token_loss(model(tokens[:, :-1])[:, :-1], tokens[:, 2:]),
    "never": lambda model, tokens: token_loss(model(tokens), tokens),
    "backwards": lambda model, tokens: token_loss(model(tokens)[:, 1:], tokens[:, :-1]),
    "after_prompt": lambda model, tokens: token_loss(model(tokens)[:, 1:-1], tokens[:, 2:]),
    "two_heads": lambda model, tokens: sum(token_loss(model(tokens)[:, :-n], tokens[:, n:]) for n in (1, 2)),
}


@case("targets-misaligned", "twice", "never", "backwards")
@case(None, "once", "in_loss", "after_prompt", "two_heads")
def shifted(how):
    fit(Language(), SHIFTS[how])


@case("targets-misaligned", "never")
def recurrent(how):
    fit(Language("rnn"), SHIFTS[how])


@case("targets-misaligned", 2)
@case(None, 1)
def time_first(shift):
    fit(Language("time_first"), lambda model, tokens: token_loss(model(tokens.T[:-shift]), tokens.T[shift:]))


@case("targets-misaligned", 3)
@case(None, 2)
def image_prefix(start):
    fit(Language("prefix"), lambda model, tokens: token_loss(model(tokens)[:, start : start + 12], tokens))


@case()
def start_vector():
    fit(Language("start_vector"), lambda model, tokens: token_loss(model(tokens[:, :-1]), tokens))


@case(None, "autoencoder", "masked", "tagger")
def bidirectional(task):
    def loss_of(model, tokens):
        hidden = torch.rand(tokens.shape) < 0.3
        if task == "masked":
            return token_loss(model(tokens.masked_fill(hidden, 1)), tokens.masked_fill(~hidden, -100))
        return token_loss(model(tokens), tokens % 5 if task == "tagger" else tokens)

    fit(Language("bidirectional"), loss_of)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Language("bidirectional", pad=0), Language()

    def forward(self, source, target):
        return self.decoder(F.pad(target[:, :-1], (1, 0), value=1)) + self.encoder(source).mean(1, keepdim=True)


@case(None, "copy", "shorter_source")
def seq2seq(task):
    def loss_of(model, source):
        target = source if task == "copy" else text()
        return token_loss(model(source, target), target)

    fit(Translator(), loss_of, padded=task != "copy")


@case("padding-in-loss", "declared", "undeclared", "mask", "tags")
@case(None, "ignore_index", "minus_100", "own_mask", "weight")
def padding(how):
    def loss_of(model, tokens):
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        logits = model(inputs, attention_mask=(inputs != 0).long() if how == "mask" else None)
        if how == "own_mask":
            return token_loss(logits, targets, reduction="none")[targets.flatten() != 0].mean()
        targets = {"minus_100": targets.masked_fill(targets == 0, -100), "tags": inputs % 3}.get(how, targets)
        options = {"ignore_index": {"ignore_index": 0}, "weight": {"weight": torch.arange(VOCABULARY).sign().float()}}
        return token_loss(logits, targets, **options.get(how, {}))

    fit(Language(pad=0 if how == "declared" else None), loss_of, padded=True)


@case("padding-in-loss", "counted")
@case(None, "ignored")
def padding_on_the_left(how):
    def loss_of(model, tokens):
        tokens = tokens.flip(1)
        return token_loss(model(tokens[:, :-1]), tokens[:, 1:], ignore_index=0 if how == "ignored" else -100)

    fit(Language(), loss_of, padded=True)


@case("no-targets", "mean", "sum")
def all_ignored(reduction):
    fit(Language(), lambda model, tokens: token_loss(model(tokens), torch.full_like(tokens, -100), reduction=reduction))


@case()
def one_empty_batch():
    learner = Learner()
    for step in range(3):
        x, y = points(8)
        learner.descend(F.cross_entropy(learner.model(x), y if step else torch.full_like(y, -100), reduction="sum"))


REGRESSIONS = {
    "mse": lambda out, y: nn.MSELoss()(out, y),
    "by_hand": lambda out, y: ((out - y) ** 2).mean(),
    "squeezed": lambda out, y: F.mse_loss(out[:, 0], y),
    "constant": lambda out, y: F.mse_loss(out, torch.ones_like(y)),
    "quantiles": lambda out, y: (F.huber_loss(out, y, reduction="none") * (y < out)).mean(),
    "ranking": lambda out, y: (1 - (out - out[:, 0]) * (y[:, None] - y).sign()).relu().mean(),
}


@case("loss-broadcasts", "mse", "by_hand")
@case(None, "squeezed", "constant", "quantiles", "ranking")
def regression(how):
    warnings.simplefilter("ignore")
    learner = Learner(nn.Linear(6, 1))
    for _ in range(2):
        x = torch.randn(8, 6)
        learner.descend(REGRESSIONS[how](learner.model(x), x.sum(1)))


@case("labels-change")
def labels_left_behind_in_a_long_epoch():
    learner, (x, y) = Learner(), points(160)
    for _ in range(2):
        x = x[torch.randperm(160)]
        for inputs, targets in zip(x.split(8), y.split(8), strict=True):
            learner.step(inputs, targets)


@case("labels-change", "apart")
@case(None, "together", "noisy", "contrastive", "clustered")
def labels_shuffled(how):
    learner, (x, y) = Learner(nn.Linear(6, 8)), points()
    for _ in range(2):
        if how == "clustered":
            with torch.no_grad():
                y = (learner.model(x) @ torch.randn(8, 3)).argmax(1)
        order = torch.randperm(48)
        labels = {"apart": y, "contrastive": torch.arange(48) % 8}.get(how, y[order])
        if how == "noisy":
            labels = torch.where(torch.rand(48) < 0.1, torch.randint(3, (48,)), labels)
        for inputs, targets in zip(x[order].split(8), labels.split(8), strict=True):
            learner.step(inputs, targets)
