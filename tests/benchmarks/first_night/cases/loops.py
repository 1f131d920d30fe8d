"""Faults in the order and count of backward, clip, step and zero_grad."""

import torch
import torch.nn.functional as F
from common import (
    FAULT,
    FEATURES,
    VOCABULARY,
    Block,
    Transformer,
    cluster_set,
    clusters,
    launch,
    log,
    mlp,
    readings,
    sentences,
    token_loss,
)
from torch import nn
from torch.utils.data import DataLoader


class WorldModel:
    def __init__(self, mixed):
        self.net, self.mixed = mlp(outputs=1), mixed
        self.opt = torch.optim.AdamW(self.net.parameters(), lr=3e-3)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=256.0)

    def train_step(self, state, outcome):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.mixed):
            loss = F.mse_loss(self.net(state).float(), outcome)
        if not (FAULT and self.mixed):
            self.opt.zero_grad()
        if self.mixed:
            self.scaler.scale(loss).backward()
            self.scaler.step(self.opt)
            self.scaler.update()
        else:
            loss.backward()
            self.opt.step()
        return loss


def world_model():
    trainer = WorldModel(mixed=True)
    for step in range(1, 41):
        log(step, trainer.train_step(*readings(64)))


def inversion():
    encoder, judge = mlp(outputs=FEATURES), mlp(outputs=1)
    opt_e, opt_d = torch.optim.Adam(encoder.parameters(), 1e-2), torch.optim.Adam(judge.parameters(), 1e-3)
    for step in range(1, 41):
        real, _ = clusters(32)
        rebuilt = encoder(real)
        d_loss = F.softplus(-judge(real)).mean() + F.softplus(judge(rebuilt.detach())).mean()
        if not FAULT:
            opt_d.zero_grad()
        d_loss.backward()
        opt_d.step()
        rec_loss, g_loss = F.mse_loss(rebuilt, real), F.softplus(-judge(rebuilt)).mean()
        opt_e.zero_grad()
        (rec_loss + 0.1 * g_loss).backward()
        opt_e.step()
        log(step, rec_loss=rec_loss, d_loss=d_loss, g_loss=g_loss)


def graph_nodes():
    features, labels = clusters(96)
    edges = ((labels[:, None] == labels) & (torch.rand(96, 96) < 0.1)).float() + torch.eye(96)
    edges /= edges.sum(1, keepdim=True)
    layers = nn.ModuleList([nn.Linear(FEATURES, 32), nn.Linear(32, 4)])
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1, momentum=0.9)
    for step in range(1, 41):
        optimizer.zero_grad()
        loss = F.cross_entropy(layers[1](edges @ layers[0](edges @ features).relu()), labels)
        loss.backward()
        if not FAULT:
            nn.utils.clip_grad_norm_(layers.parameters(), 0.25)
        optimizer.step()
        if FAULT:
            nn.utils.clip_grad_norm_(layers.parameters(), 0.25)
        log(step, loss)


def recurrent_words():
    model = nn.ModuleDict({"embed": nn.Embedding(VOCABULARY, 16), "rnn": nn.GRU(16, VOCABULARY, batch_first=True)})
    trainable = filter(lambda parameter: parameter.requires_grad, model.parameters())
    if not FAULT:
        trainable = list(trainable)
    optimizer = torch.optim.RMSprop(trainable, lr=5e-3)
    for step in range(1, 41):
        text = sentences(16, 9)
        loss = token_loss(4 * model.rnn(model.embed(text[:, :-1]))[0], text[:, 1:])
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(trainable, 0.5)
        optimizer.step()
        log(step, loss)


def fine_tuning():
    model, losses = Transformer(Block()), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for number, text in enumerate(DataLoader(sentences(360), batch_size=4, shuffle=True), 1):
        loss = token_loss(model(text[:, :-1]), text[:, 1:]) / 3
        loss.backward()
        losses.append(loss.detach())
        if FAULT or number % 3 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        if number % 3 == 0:
            optimizer.step()
            model.zero_grad()
            log(number // 3, sum(losses[-3:]))


def detector():
    model, loader = mlp(), DataLoader(cluster_set(176), batch_size=16, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    seen = step = 0
    for _ in range(12):
        if FAULT:
            optimizer.zero_grad()
        for images, labels in loader:
            loss = F.cross_entropy(model(images), labels)
            (loss / 4).backward()
            seen += 1
            if seen % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
                log(step := step + 1, loss)


if __name__ == "__main__":
    launch(globals())
