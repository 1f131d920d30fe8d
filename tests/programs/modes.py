"""Scripts that get a model's mode or its causality wrong, and healthy ones that look like them."""

import copy
import runpy
from pathlib import Path

import torch
from forking import run_each
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import farm

LENGTH, WIDTH, WORDS = 8, 16, 12


def batch():
    return torch.randn(8, 4), torch.randn(8, 1)


def net(*middle):
    return nn.Sequential(nn.Linear(4, 8), *(middle or [nn.Dropout(0.2)]), nn.Linear(8, 1))


def fit(model, before=None, after=None, loss_of=None, steps=8, logs="loss"):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.01)
    for step in range(1, steps + 1):
        x, y = batch()
        if before:
            before(step)
        optimizer.zero_grad()
        loss = loss_of(x, y) if loss_of else F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        farm.report(step=step, **{logs: loss.item()})
        if after and step % 4 == 0:
            after(step)


@torch.no_grad()
def run(model, times=1):
    return [model(batch()[0]) for _ in range(times)]


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def healthy():
    model = net(nn.BatchNorm1d(8), nn.Dropout(0.2))
    fit(model, lambda _: model.train(), lambda _: run(model.eval()))


def left_in_eval(model=None, steps=8, first=0):
    model = model or net()
    fit(model, after=lambda step: step > first and run(model.eval()), steps=steps)


def left_in_eval_late():
    left_in_eval(steps=24, first=16)


def batch_norm_left_in_eval():
    left_in_eval(net(nn.BatchNorm1d(8)))


def functional_dropout_left_in_eval():
    left_in_eval(net(Custom(lambda self, x: F.dropout(x, 0.5, self.training))))


def left_in_eval_with_no_effect():
    left_in_eval(net(nn.Dropout(0.0), nn.LayerNorm(8)))


def pretrained_part_in_eval():
    model = nn.Sequential(net().eval(), nn.Linear(1, 1))
    fit(model)


def dropout_turned_off_late():
    model = net()
    fit(model, lambda step: model.eval() if step > 4 else model.train(), lambda _: run(model.eval()))


def mode_set_by_value():
    call = "train" + "(step < 5)"
    Path("late.py").write_text(f"fit(model, lambda step: model.{call}, lambda _: run(model.eval()))\n")
    runpy.run_path("late.py", {"fit": fit, "run": run, "model": net()})


def frozen_batch_norm():
    model = nn.Sequential(net(nn.BatchNorm1d(8)).eval(), nn.BatchNorm1d(1).eval(), nn.Dropout(0.1))
    fit(model)


def linear_probe():
    model = nn.Sequential(net(nn.BatchNorm1d(8), nn.Dropout(0.2)).requires_grad_(False), nn.Linear(1, 1)).eval()
    fit(model)


def adversarial_examples():
    model = net()

    def loss_of(x, y):
        model.eval()(x.requires_grad_()).sum().backward()
        model.train().zero_grad()
        return F.mse_loss(model(x + 0.1 * x.grad.sign()), y)

    fit(model, loss_of=loss_of)


def eval_mode_at_the_step():
    model = net()

    def loss_of(x, y):
        loss = F.mse_loss(model.train()(x), y)
        model.eval()
        return loss

    fit(model, loss_of=loss_of)


def preference_tuning():
    model = net().eval()
    reference = copy.deepcopy(model)
    fit(model, lambda _: run(reference))


def agent():
    fit(net().eval(), logs="policy_gradient_loss")


def evaluation_by_name():
    model = net(nn.BatchNorm1d(8))

    def evaluate(_):
        run(model, 2)

    fit(model, after=evaluate)


def evaluation_by_loss():
    model = net()
    fit(model, after=lambda _: F.l1_loss(run(model)[0], batch()[1]))


def evaluation_by_accuracy():
    model = net(nn.BatchNorm1d(8))

    @torch.no_grad()
    def look(_):
        x, y = batch()
        print("accuracy", (model(x).sign() == y.sign()).sum())

    fit(model, after=look)


def evaluation_by_metric():
    model = net()
    fit(model, after=lambda step: farm.report(step=step, val_loss=run(model)[0].mean().item()))


def evaluation_with_gradients():
    model = net()
    fit(model, after=lambda step: farm.report(step=step, val_loss=model(batch()[0]).mean().item()), steps=12)


def evaluation_at_each_step():
    model, x_val = net(), batch()[0]

    @torch.no_grad()
    def look(_):
        model(x_val)

    fit(model, look)


def teacher_and_self_conditioning():
    model = net(nn.BatchNorm1d(8), nn.Dropout(0.2))
    teacher = copy.deepcopy(model)

    def loss_of(x, y):
        if torch.rand(()) < 0.5:
            x = x + run(model)[0]
        with torch.no_grad():
            target = teacher(x)
            hardest = F.mse_loss(model(x), y, reduction="none").argmax()
        return F.mse_loss(model(x), target) + F.mse_loss(model(x)[hardest], y[hardest])

    def report(step):
        farm.report(step=step, val_loss=run(model.eval())[0].mean().item())
        model.train()

    fit(model, after=report, loss_of=loss_of, steps=16)


def recalibration():
    model = net(nn.BatchNorm1d(8))

    def evaluate(_):
        torch.optim.swa_utils.update_bn([batch()[0] for _ in range(3)], model)
        F.mse_loss(run(model.eval())[0], batch()[1])

    fit(model, lambda _: model.train(), evaluate)


def reentrant_checkpointing():
    model = net()
    fit(model, loss_of=lambda x, y: F.mse_loss(checkpoint(model, x.requires_grad_(), use_reentrant=True), y))


def unusual_modules():
    model = net(torch.jit.trace(nn.Sequential(nn.Linear(8, 8)), torch.ones(1, 8)), nn.LazyLinear(8), nn.Dropout(0.1))
    traced = torch.jit.trace(nn.Sequential(net()).eval(), batch()[0])
    run(model.eval())
    fit(model, lambda _: (run(traced), run(traced.train()), model.train()))


def infer_in_train_mode():
    run(net(), 3)


def infer_after_a_trial_pass():
    model = net(nn.BatchNorm1d(8))
    run(model)
    run(model.eval())


def infer_dropout():
    run(net(Custom(lambda _, x: F.dropout(x, 0.2))).eval())


def infer_attention_dropout():
    run(net(Custom(lambda _, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1))).eval())


def infer_dropout_made_in_forward():
    run(net(Custom(lambda _, x: nn.Dropout(0.2)(x))).eval())


class Jitter(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x)


class Bottleneck(nn.Module):
    def forward(self, x):
        mu, logvar = x, x.tanh()
        return mu + logvar.exp() * torch.randn_like(x)


def infer_noise():
    run(net(Jitter()).eval())


def infer_vae():
    run(net(Bottleneck()).eval())


def infer_layer_drop():
    run(net(Custom(lambda self, x: 0 * x if torch.rand([]) < 0.1 and self.training else x), nn.LazyLinear(8)).eval(), 2)


def infer_monte_carlo():
    x = batch()[0]
    for model in (net(), net(Custom(lambda _, x: F.dropout(x, 0.2))).eval()):
        with torch.no_grad():
            torch.stack([model(x) for _ in range(5)])


class Language(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.Sequential(*layers)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


def text():
    return F.pad(torch.randint(1, WORDS, (6, LENGTH)), (1, 0))


def next_token(*layers, ignored=0):
    model = Language(*layers)

    def loss_of(*_):
        tokens = text()
        targets = tokens[:, 1:].clone()
        targets[:, :ignored] = -100
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), targets.flatten())

    fit(model, loss_of=loss_of, steps=2)


def attention(**options):
    return Custom(lambda _, x: F.scaled_dot_product_attention(x, x, x, **options))


def visible(diagonal=0):
    return torch.ones(LENGTH, LENGTH).tril(diagonal).bool()


def written_out(mask, dim=-1):
    return Custom(lambda _, x: (x @ x.mT / WIDTH).masked_fill(~mask, -torch.inf).softmax(dim) @ x)


def holding(layer, function):
    module = Custom(lambda self, x: function(self.layer, x))
    module.layer = layer
    return module


def recurrent(bidirectional):
    layer = nn.GRU(WIDTH, WIDTH // (1 + bidirectional), batch_first=True, bidirectional=bidirectional)
    return holding(layer, lambda layer, x: layer(x)[0])


def convolution(padding):
    return holding(nn.Conv1d(WIDTH, WIDTH, 3, padding=padding), lambda layer, x: layer(x.mT)[..., :LENGTH].mT)


def causal():
    def renormalised(_, x):
        weights = (x @ x.mT / WIDTH).softmax(-1) * visible()
        return weights / weights.sum(-1, keepdim=True) @ x

    router = holding(nn.Linear(WIDTH, LENGTH), lambda layer, x: x * layer(x).softmax(-1)[..., :1])
    checkpointed = holding(written_out(visible()), lambda layer, x: checkpoint(layer, x, use_reentrant=False))
    layers = attention(is_causal=True), attention(attn_mask=visible()), written_out(visible()), Custom(renormalised)
    next_token(*layers, router, checkpointed, recurrent(False), convolution(2))


def causal_by_other_means():
    def fourier(_, x):
        kernel = torch.fft.rfft(0.8 ** torch.arange(LENGTH), 2 * LENGTH)[:, None]
        return torch.fft.irfft(torch.fft.rfft(x, 2 * LENGTH, 1) * kernel, dim=1)[:, :LENGTH]

    def shifted_in_place(_, x):
        x = x.clone()
        x[:, 1:, :4] = x[:, :-1, :4].clone()
        return x

    next_token(Custom(fourier), Custom(shifted_in_place), router(lambda x: x.cumsum(1)), nn.Dropout(0.1))


def causal_in_half():
    next_token(attention(is_causal=True), written_out(visible()), router(lambda x: x.cumsum(1)))


def router(summary):
    return holding(nn.Linear(WIDTH, 2), lambda layer, x: x * layer(summary(x)).softmax(-1)[..., :1])


def tracing_changes_nothing():
    """The first run is traced, and the second is not."""
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        lstm = holding(nn.LSTM(WIDTH, WIDTH, batch_first=True), lambda layer, x: layer(x)[0])
        model, tokens, seen = Language(attention(is_causal=True), lstm, nn.Dropout(0.1)), text(), []
        lstm.register_forward_hook(lambda _, __, output, seen=seen: output.register_hook(seen.append) and None)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
        optimizer.step()
        results.append([*seen, *model.parameters(), torch.rand(1)])
    assert all(torch.equal(one, other) for one, other in zip(*results, strict=True))


def prefix_model():
    mask = visible()
    mask[:5, :5] = True
    next_token(attention(attn_mask=mask), ignored=4)


def masked_model():
    model = Language(attention())

    def loss_of(*_):
        tokens = text()
        return F.cross_entropy(model(tokens * (torch.rand(tokens.shape) < 0.8)).mT, tokens)

    fit(model, loss_of=loss_of, steps=2)


def shifted_logits():
    model = Language(nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True))

    def loss_of(*_):
        tokens = text()
        return F.cross_entropy(model(tokens)[:, :-1].mT, tokens[:, 1:])

    fit(model, loss_of=loss_of, steps=2)


def translation(mask=True):
    model = Language(nn.Transformer(WIDTH, 2, 1, 2, 16))

    def loss_of(*_):
        source, target = text().T[1:], text().T
        hidden = model.layers[0](model.embed(source), model.embed(target[:-1]), tgt_mask=~visible() if mask else None)
        return F.cross_entropy(model.head(hidden).flatten(0, 1), target[1:].flatten())

    fit(model, loss_of=loss_of, steps=2)


CASES = {
    "no_mask": lambda: next_token(attention()),
    "mask_off_by_one": lambda: next_token(attention(attn_mask=visible(1))),
    "mask_of_floats": lambda: next_token(attention(attn_mask=visible().float())),
    "one_layer_unmasked": lambda: next_token(attention(is_causal=True), attention()),
    "mask_transposed": lambda: next_token(written_out(visible().T)),
    "softmax_over_queries": lambda: next_token(written_out(visible(), dim=1)),
    "bidirectional": lambda: next_token(recurrent(True)),
    "centred_convolution": lambda: next_token(convolution(1)),
    "mean_over_time": lambda: next_token(Custom(lambda _, x: x.detach() + x.detach().mean(1, keepdim=True))),
    "router_sees_all": lambda: next_token(nn.Dropout(0.1), router(lambda x: x.mean(1, keepdim=True)), recurrent(False)),
    "mean_over_blocks": lambda: next_token(Custom(lambda _, x: x + F.avg_pool1d(x.mT, 4).mT.repeat_interleave(4, 1))),
    "across_samples": lambda: next_token(holding(nn.GRU(WIDTH, WIDTH), lambda layer, x: layer(x)[0]), nn.Dropout(0.1)),
    "norm_over_batch": lambda: next_token(holding(nn.BatchNorm1d(WIDTH), lambda layer, x: layer(x.mT).mT)),
    "causal_in_bfloat16": lambda: torch.autocast("cpu")(causal_in_half)(),
    "decoder_unmasked": lambda: translation(mask=False),
}

if __name__ == "__main__":
    run_each(globals() | CASES)
