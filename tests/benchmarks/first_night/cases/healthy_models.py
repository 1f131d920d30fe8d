"""Healthy scripts whose batches, targets or modes are unusual. None reads FAULT."""

import copy
import random

import torch
import torch.nn.functional as F
from common import (
    FEATURES,
    PAD,
    START,
    VOCABULARY,
    Block,
    Denoiser,
    Transformer,
    cluster_set,
    clusters,
    fixed,
    flow_loss,
    launch,
    log,
    mlp,
    readings,
    sentences,
    token_loss,
)
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset


def updater(model, lr=5e-3):
    """Returns a function that makes one update from a loss, logs it, and returns the step's number."""
    optimizer, step = torch.optim.AdamW(model.parameters(), lr=lr), 0

    def update(loss):
        nonlocal step
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step := step + 1, loss)
        return step

    return update


def mean_teacher():
    """The teacher is a moving average that runs in train mode with no gradients, as its noise is part of the method."""
    student = mlp(dropout=0.2, norm=nn.BatchNorm1d)
    teacher, update = copy.deepcopy(student).requires_grad_(False), updater(student)
    labelled, labels = clusters(24)
    for unlabelled in DataLoader(clusters(1280)[0], 32, shuffle=True):
        with torch.no_grad():
            guesses = teacher(unlabelled + 0.1 * torch.randn_like(unlabelled)).softmax(1)
        update(F.cross_entropy(student(labelled), labels) + F.mse_loss(student(unlabelled).softmax(1), guesses))
        for average, current in zip(teacher.parameters(), student.parameters(), strict=True):
            average.lerp_(current.detach(), 0.1)


def perceptual_loss():
    """Gradients pass through a frozen network in eval mode, and the target is the input itself."""
    features = mlp(outputs=24, dropout=0.5, norm=nn.BatchNorm1d).eval().requires_grad_(False)
    autoencoder = mlp(outputs=FEATURES)
    update = updater(autoencoder, 1e-2)
    for images in DataLoader(clusters(1280)[0], 32, shuffle=True):
        rebuilt = autoencoder(images)
        update(F.l1_loss(rebuilt, images) + F.mse_loss(features(rebuilt), features(images)))


def replay_buffer():
    """A Q-network acts in train mode with no gradients, and trains again and again on the same few transitions."""
    network, memory, chance = mlp(), [], random.Random(0)
    target, update = copy.deepcopy(network), updater(network, 1e-2)
    for turn in range(66):
        state, following = torch.randn(2, FEATURES)
        with torch.no_grad():
            action = torch.tensor(chance.randrange(4)) if chance.random() < 0.3 else network(state).argmax()
        memory.append((state, action, 2 + state @ fixed(FEATURES, 4)[:, action] / 4, following))
        if len(memory) > 16:
            states, actions, payoffs, nexts = map(torch.stack, zip(*chance.sample(memory, 16), strict=True))
            with torch.no_grad():
                wanted = payoffs + 0.2 * target(nexts).amax(1)
            update(F.smooth_l1_loss(network(states).gather(1, actions[:, None]).squeeze(1), wanted))
        if turn % 10 == 0:
            target.load_state_dict(network.state_dict())


def curriculum():
    """Samples come from easy to hard, so each epoch begins with the batches of the last one and adds harder ones."""
    (inputs, targets), model = readings(384), mlp(outputs=1)
    ranked, update = inputs.norm(dim=1).argsort().tolist(), updater(model)
    for count in (128, 192, 256, 320, 384):
        for rows, answers in DataLoader(Subset(TensorDataset(inputs, targets), ranked[:count]), 32):
            update(F.mse_loss(model(rows), answers))


def neural_field():
    """The network is meant to memorise one image, so every batch is the same and is also what is evaluated."""
    points = torch.cartesian_prod(*[torch.linspace(-1, 1, 12)] * 2)
    image, model = torch.sin(2 * points[:, :1]) * torch.cos(points[:, 1:]), mlp(2, 1)
    loader, update = DataLoader(TensorDataset(points, image), batch_size=len(points)), updater(model, 1e-2)
    for _ in range(50):
        for coordinates, pixels in loader:
            step = update(F.mse_loss(model.train()(coordinates), pixels))
        if step % 10 == 0:
            with torch.no_grad():
                log(step, psnr=-10 * F.mse_loss(model.eval()(points), image).log10())


def generalization_gap():
    """Each epoch ends by scoring the training set in eval mode, beside a validation set that is held out."""
    model, sets = mlp(dropout=0.2), {"train": cluster_set(256), "val": cluster_set(128)}
    update = updater(model)
    for _ in range(5):
        model.train()
        for inputs, labels in DataLoader(sets["train"], 32, shuffle=True):
            step = update(F.cross_entropy(model(inputs), labels))
        model.eval()
        for name, dataset in sets.items():
            with torch.no_grad():
                right = torch.cat([model(inputs).argmax(1) == labels for inputs, labels in DataLoader(dataset, 64)])
            log(step, **{f"{name}_accuracy": right.float().mean()})


def masked_words():
    """A masked language model attends both ways, and its labels are its inputs with no shift."""
    model = Transformer(Block(causal=False))
    update = updater(model, 1e-2)
    for text in DataLoader(sentences(1440), 24, shuffle=True):
        chosen = torch.rand(text.shape) < 0.3
        inputs = text.masked_fill(chosen & (torch.rand(text.shape) < 0.7), START)
        update(token_loss(model(inputs), text.masked_fill(~chosen, -100)))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 16, padding_idx=PAD), nn.Linear(16, VOCABULARY)
        self.core = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)

    def forward(self, source, target):
        ahead = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        masks = {"src_key_padding_mask": source == PAD, "memory_key_padding_mask": source == PAD, "tgt_mask": ahead}
        return self.head(self.core(self.embed(source), self.embed(target), **masks))


def sequence_to_sequence():
    """The labels equal the encoder's input, the encoder attends both ways, and padding is masked after the loss."""
    model = Translator()
    update = updater(model, 1e-2)
    for text in DataLoader(sentences(480, 8), 16, shuffle=True):
        text = text.masked_fill(torch.arange(8) >= torch.randint(3, 9, (len(text), 1)), PAD)
        losses = token_loss(model(text, F.pad(text[:, :-1], (1, 0), value=START)), text, reduction="none")
        update(losses[text.flatten() != PAD].mean())


def several_ahead():
    """Multi-token prediction has a head for each of the next three tokens."""
    model = Transformer(Block(), outputs=3 * VOCABULARY)
    update = updater(model)
    for text in DataLoader(sentences(640, 15), 16, shuffle=True):
        heads = model(text[:, :12]).chunk(3, -1)
        update(sum(token_loss(logits, text[:, ahead : ahead + 12]) for ahead, logits in enumerate(heads, 1)) / 3)


class PrefixBlock(Block):
    def attend(self, query, key, value):
        places = torch.arange(query.shape[-2])
        return F.scaled_dot_product_attention(query, key, value, (places <= places[:, None]) | (places < 5))


def prefix_model():
    """A prefix language model attends both ways within the prompt, where it has no loss."""
    model = Transformer(PrefixBlock())
    update = updater(model)
    for text in DataLoader(sentences(640), 16, shuffle=True):
        update(token_loss(model(text[:, :-1]), text[:, 1:].masked_fill(torch.arange(12) < 4, -100)))


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(outputs=8), mlp(4, FEATURES)

    def forward(self, inputs):
        mean, log_variance = self.encoder(inputs).chunk(2, 1)
        rebuilt = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        return F.mse_loss(rebuilt, inputs) * FEATURES + divergence


def variational():
    """A VAE samples its latents in eval mode too."""
    model, held_out = VAE(), clusters(64)[0]
    update = updater(model, 1e-2)
    for inputs in DataLoader(clusters(1280)[0], 32, shuffle=True):
        if (step := update(model.train()(inputs))) % 10 == 0:
            with torch.no_grad():
                log(step, val_loss=model.eval()(held_out))


def diffusion():
    """Sampling draws noise in eval mode. It is seeded for comparison, and then the random state is put back."""
    model, loader = Denoiser(), DataLoader(clusters(512)[0], 64, shuffle=True)
    update = updater(model, 1e-2)
    for _ in range(5):
        for clean in loader:
            step = update(flow_loss(model.train(), clean))
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            samples = torch.randn(8, FEATURES)
            for time in torch.arange(5) / 5:
                samples += model.eval()(samples, time.expand(8, 1)) / 5 + 0.05 * torch.randn_like(samples)
        log(step, sample_spread=samples.std())


def monte_carlo_dropout():
    """Dropout is switched back on in eval mode, and the spread of several passes measures uncertainty."""
    model, (held_out, answers) = mlp(outputs=1, dropout=0.2), readings(64)
    update = updater(model, 1e-2)
    for inputs, targets in DataLoader(TensorDataset(*readings(1280)), 32, shuffle=True):
        if (step := update(F.mse_loss(model.train()(inputs), targets))) % 10 == 0:
            model.eval().apply(lambda module: module.train() if isinstance(module, nn.Dropout) else None)
            with torch.no_grad():
                draws = torch.stack([model(held_out) for _ in range(8)])
            log(step, val_loss=F.mse_loss(draws.mean(0), answers), uncertainty=draws.std(0).mean())


class WordLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(VOCABULARY, 16), nn.LSTM(16, 24), nn.Linear(24, VOCABULARY)

    def forward(self, tokens, hidden):
        outputs, hidden = self.rnn(self.embed(tokens), hidden)
        return self.head(outputs), tuple(state.detach() for state in hidden)


def truncated_backpropagation():
    """The hidden state carries over, so every epoch reads the text in the same order, with time as the first axis."""
    model, text = WordLSTM(), sentences(12, 81).T
    update = updater(model, 2e-2)
    for _ in range(4):
        hidden = None
        for start in range(0, 80, 8):
            logits, hidden = model(text[start : start + 8], hidden)
            update(token_loss(logits, text[start + 1 : start + 9]))


if __name__ == "__main__":
    launch(globals())
