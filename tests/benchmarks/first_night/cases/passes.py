"""Faults in train and eval mode, and language models that can see ahead."""

import torch
import torch.nn.functional as F
from common import FAULT, Block, Transformer, cluster_set, clusters, launch, log, mlp, sentences, token_loss
from torch import nn
from torch.utils.data import DataLoader


class Segmenter:
    def __init__(self):
        self.model = mlp(dropout=0.3)
        self.optim = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.train_loader, self.val_loader = DataLoader(cluster_set(1280), 32, True), DataLoader(cluster_set(64), 32)

    @torch.no_grad()
    def validate(self, iteration):
        self.model.eval()
        losses = [F.cross_entropy(self.model(data), target) for data, target in self.val_loader]
        log(iteration, val_loss=torch.stack(losses).mean())
        if not FAULT:
            self.model.train()

    def train_epoch(self):
        self.model.train()
        for iteration, (data, target) in enumerate(self.train_loader, 1):
            self.optim.zero_grad()
            loss = F.cross_entropy(self.model(data), target)
            loss.backward()
            self.optim.step()
            log(iteration, loss)
            if iteration % 15 == 0:
                self.validate(iteration)


def segmentation():
    Segmenter().train_epoch()


def fusion():
    model, held_out = mlp(norm=nn.BatchNorm1d), clusters(96)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(1, 41):
        model.train()
        inputs, labels = clusters(32)
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)
        if step % 8 == 0:
            if not FAULT:
                model.eval()
            with torch.no_grad():
                log(step, val_loss=F.cross_entropy(model(held_out[0]), held_out[1]))


class SpeechBlock(Block):
    def attend(self, query, key, value):
        rate = 0.2 if FAULT or self.training else 0.0
        return F.scaled_dot_product_attention(query, key, value, dropout_p=rate, is_causal=True)


class WindowedBlock(Block):
    def attend(self, query, key, value):
        places = torch.arange(query.shape[-2])
        behind = places[:, None] - places
        return F.scaled_dot_product_attention(query, key, value, (behind < 4) & (FAULT | (behind >= 0)))


class MergedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(32, 2), nn.ModuleList(mlp(32, 32) for _ in range(2))

    def forward(self, hidden):
        so_far = hidden.cumsum(1) / torch.arange(1, hidden.shape[1] + 1)[:, None]
        shares = self.gate(hidden.mean(1, keepdim=True) if FAULT else so_far).softmax(-1)
        return hidden + sum(shares[..., [index]] * expert(hidden) for index, expert in enumerate(self.experts))


def fit_words(model):
    held_out, optimizer = sentences(16), torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step, text in enumerate(DataLoader(sentences(480), batch_size=12, shuffle=True), 1):
        loss = token_loss(model(text)[:, :-1], text[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(step, loss)
        if step % 10 == 0:
            model.eval()
            with torch.inference_mode():
                log(step, val_loss=token_loss(model(held_out)[:, :-1], held_out[:, 1:]))
            model.train()


def speech():
    fit_words(Transformer(SpeechBlock()))


def windowed():
    fit_words(Transformer(Block(), WindowedBlock()))


def merged_experts():
    fit_words(Transformer(Block(), MergedExperts()))


class Summaries(nn.Module):
    def forward(self, hidden):
        means = F.avg_pool1d(hidden.mT, 4, ceil_mode=True).mT.repeat_interleave(4, 1)
        return hidden + F.pad(means, (0, 0, 0 if FAULT else 4, 0))[:, : hidden.shape[1]]


def chunked():
    fit_words(Transformer(Block(), Summaries()))


class StockBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=not FAULT)

    def forward(self, hidden):
        return self.layer(hidden, nn.Transformer.generate_square_subsequent_mask(hidden.shape[0 if FAULT else 1]))


def stock_layers():
    fit_words(Transformer(StockBlock()))


def digits():
    model, (x, y) = mlp(norm=nn.BatchNorm1d), clusters(96)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step, (inputs, labels) in enumerate(DataLoader(cluster_set(1280), 32, shuffle=True), 1):
        loss = F.cross_entropy(model.train()(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)
        if step % 8 == 0:
            model.train(FAULT)
            with torch.no_grad():
                correct = (model(x).argmax(1) == y).sum()
            print(f"{correct} of 96 are right")


if __name__ == "__main__":
    launch(globals())
