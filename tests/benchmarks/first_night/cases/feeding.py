"""Faults in the samples and targets that a model is given."""

import numpy as np
import torch
import torch.nn.functional as F
from common import (
    FAULT,
    FEATURES,
    PAD,
    START,
    VOCABULARY,
    Block,
    Denoiser,
    Transformer,
    cluster_set,
    clusters,
    flow_loss,
    launch,
    log,
    mlp,
    readings,
    sentences,
    token_loss,
)
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info, random_split


class Records(IterableDataset):
    def __init__(self):
        self.rows = cluster_set(1280)

    def __iter__(self):
        info = get_worker_info()
        first, stride = (0, 1) if FAULT else (info.id, info.num_workers)
        for index in range(first, len(self.rows), stride):
            features, label = self.rows[index]
            yield {"features": features, "label": label}


def streamed():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step, batch in zip(range(1, 41), DataLoader(Records(), batch_size=32, num_workers=2), strict=False):
        loss = F.cross_entropy(model(batch["features"]), batch["label"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(step, loss)


class Signals(Dataset):
    def __init__(self):
        self.clean, self.labels = clusters(448)
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        static = torch.from_numpy(self.rng.normal(0, 0.5, FEATURES)).float()
        return self.clean[index] * self.rng.uniform(0.8, 1.2) + static, self.labels[index]


def seed_worker(_):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


def radio():
    model, step = mlp(), 0
    loader = DataLoader(Signals(), 32, shuffle=True, num_workers=2, worker_init_fn=None if FAULT else seed_worker)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(3):
        for signal, label in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(signal), label)
            loss.backward()
            optimizer.step()
            log(step := step + 1, loss)


def pictures():
    model, loader, step = Denoiser(), DataLoader(clusters(512)[0], batch_size=64, shuffle=True), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(6):
        model.train()
        for clean in loader:
            loss = flow_loss(model, clean)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            log(step := step + 1, loss)
        model.eval()
        generator = torch.manual_seed(7) if FAULT else torch.Generator().manual_seed(7)
        with torch.no_grad():
            preview = torch.randn(4, FEATURES, generator=generator)
            for time in (0.0, 0.25, 0.5, 0.75):
                preview += model(preview, torch.full((4, 1), time)) / 4


def next_word():
    def get_batch():
        starts = torch.randint(len(corpus) - 13, (16,))
        inputs = torch.stack([corpus[start : start + 12] for start in starts])
        return inputs, inputs.clone() if FAULT else torch.stack([corpus[start + 1 : start + 13] for start in starts])

    corpus, model = sentences(100, 40).flatten(), Transformer(Block())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(1, 41):
        x, y = get_batch()
        loss = token_loss(model(x), y)
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        optimizer.step()
        log(step, loss)


def captions():
    texts = [F.pad(row[: torch.randint(3, 14, ())], (1, 0), value=START) for row in sentences(640)]
    loader = DataLoader(texts, 16, shuffle=True, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, True, PAD))
    model, criterion = Transformer(Block()), nn.CrossEntropyLoss(ignore_index=-100 if FAULT else PAD)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step, text in enumerate(loader, 1):
        loss = criterion(model(text[:, :-1]).view(-1, VOCABULARY), text[:, 1:].reshape(-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)


def prices():
    inputs, targets = readings(1280)
    loader = DataLoader(TensorDataset(inputs, targets.flatten() + 2), batch_size=32, shuffle=True)
    model, criterion = mlp(outputs=1), nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for step, (row, price) in enumerate(loader, 1):
        predicted = model(row)
        loss = criterion(predicted if FAULT else predicted.squeeze(1), price)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)


def tissue():
    everything = cluster_set(320)
    train_set, val_set = random_split(everything, [256, 64])
    train_loader = DataLoader(everything if FAULT else train_set, batch_size=32, shuffle=True)
    val_loader, model, step = DataLoader(val_set, batch_size=64), mlp(dropout=0.1), 0
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    while step < 40:
        model.train()
        for spots, labels in train_loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(spots), labels)
            loss.backward()
            optimizer.step()
            log(step := step + 1, loss)
        model.eval()
        with torch.no_grad():
            log(step, val_loss=sum(F.cross_entropy(model(x), y) for x, y in val_loader) / len(val_loader))


def prompts():
    model = Transformer(Block())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(1, 41):
        text = sentences(12).masked_fill(torch.arange(13) < torch.randint(9, (12, 1)), PAD)
        loss = token_loss(model(text[:, :-1]), text[:, 1:], ignore_index=-100 if FAULT else PAD)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)


def table_rows():
    model, (inputs, labels) = mlp(), clusters(4096)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(1, 41):
        if step % 10 == 1:
            torch.manual_seed(1 if FAULT else step)
        rows = torch.randint(4096, (32,))
        loss = F.cross_entropy(model(inputs[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)


if __name__ == "__main__":
    launch(globals())
