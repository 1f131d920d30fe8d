"""Scripts whose batches or random numbers repeat, by mistake and on purpose."""

import itertools
import random

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import Learner, case, dataset, points
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info


@case("epochs-repeat", "no_set_epoch", "global_seed", "generator", "new_loader")
@case(None, "set_epoch", "shuffled", "unshuffled", "unshuffled_shard", "seed_by_epoch")
def loader_epochs(how):
    data, learner, generator = dataset(), Learner(), torch.Generator()
    sampler = DistributedSampler(data, 1, 0, shuffle=how != "unshuffled_shard")
    if how in ("no_set_epoch", "set_epoch", "unshuffled_shard"):
        loader = DataLoader(data, 8, sampler=sampler)
    else:
        loader = DataLoader(data, 8, shuffle=how != "unshuffled", generator=generator if how == "generator" else None)
    for epoch in range(3):
        if how == "set_epoch":
            sampler.set_epoch(epoch)
        if how in ("global_seed", "seed_by_epoch"):
            torch.manual_seed(7 if how == "global_seed" else epoch)
        generator.manual_seed(1)
        if how == "new_loader":
            loader = DataLoader(data, 8, shuffle=True, generator=generator)
        for x, y in loader:
            learner.step(x, y)


@case()
def evaluation_sampler_has_no_epoch():
    learner, data, held_out = Learner(), dataset(), dataset()
    for _ in range(3):
        for x, y in DataLoader(data, 8, shuffle=True):
            learner.step(x, y)
        for x, y in DataLoader(held_out, 8, sampler=DistributedSampler(held_out, 1, 0)):
            learner.score(x, y)


@case()
def learning_rate_sweep():
    data = dataset()
    for _ in range(3):
        torch.manual_seed(0)
        learner = Learner(nn.Sequential(nn.Dropout(0.1), nn.Linear(6, 3)))
        for x, y in DataLoader(data, 8, shuffle=True):
            learner.step(x, y)


@case("epochs-repeat", True)
@case(None, False)
def cycled(shuffle):
    learner, batches = Learner(), itertools.cycle(DataLoader(dataset(), 8, shuffle=shuffle))
    for _ in range(10):
        learner.step(*next(batches))


@case("batch-repeats", "unshuffled")
@case(None, "shuffled", "full_batch")
def iterator_at_every_step(how):
    learner, loader = Learner(), DataLoader(dataset(), 48 if how == "full_batch" else 8, shuffle=how == "shuffled")
    for _ in range(6):
        x, y = next(iter(loader))
        learner.step(x, y)


@case()
def monitors_one_held_out_batch():
    learner, loader = Learner(), DataLoader(dataset(), 8)
    for _ in range(6):
        learner.step(*points(8))
        learner.score(*next(iter(loader)))


@case("epochs-repeat")
def permutation_from_a_new_generator():
    """Its epoch is longer than the early updates."""
    learner, (x, y) = Learner(), points(160)
    for _ in range(2):
        order = torch.randperm(160, generator=torch.Generator().manual_seed(3))
        for start in range(0, 160, 8):
            picked = order[start : start + 8]
            learner.step(x[picked], y[picked])


def minibatches(x, y, seed, shuffle=True):
    order = list(range(len(x)))
    if shuffle:
        random.Random(seed).shuffle(order)
    for start in range(0, len(x), 8):
        yield x[order[start : start + 8]], y[order[start : start + 8]]


@case("epochs-repeat", True)
@case(None, False)
def own_batching(shuffle):
    learner, (x, y) = Learner(), points()
    for _ in range(2):
        for inputs, labels in minibatches(x, y, 0, shuffle=shuffle):
            learner.step(inputs, labels)


def endless(x, y):
    while True:
        for picked in np.random.default_rng(0).permutation(48).reshape(-1, 8):
            yield x[picked], y[picked]


@case("epochs-repeat")
def endless_generator():
    learner, batches = Learner(), endless(*points())
    for _ in range(10):
        learner.step(*next(batches))


def draw(x, y, seed):
    picked = np.random.default_rng(seed).integers(0, len(x), 8)
    return x[picked], y[picked]


@case("batch-repeats", "constant")
@case(None, "step", "fixed_set")
def seeded_draw(seed):
    learner, (x, y) = Learner(), points()
    for step in range(8):
        inputs, labels = draw(x, y, {"constant": 0, "step": step, "fixed_set": step % 3}[seed])
        learner.step(inputs, labels)


@case()
def overfits_one_batch_and_samples_with_a_seed():
    learner, (x, y) = Learner(), draw(*points(), 0)
    for _ in range(6):
        learner.step(x, y)
        learner.score(*draw(*points(), 1))


@case()
def shuffled_once_with_a_curriculum():
    learner, (x, y) = Learner(), points()
    torch.manual_seed(1)
    order = torch.randperm(48)
    for size in (16, 32, 48, 48):
        for picked in order[:size].split(8):
            learner.step(x[picked], y[picked])


@case(None, 1, 3)
def ppo_epochs(parts):
    learner = Learner()
    for rollout in range(2):
        torch.manual_seed(rollout)
        states = torch.randn(24, 6)
        with torch.no_grad():
            actions = learner.model(states).softmax(1).multinomial(1)[:, 0]
        for _ in range(4):
            for x, y in zip(states.chunk(parts), actions.chunk(parts), strict=True):
                learner.step(x, y)


@case("seed-reset", "every_step", "evaluation")
@case(None, "forked")
def dropout_masks(how):
    learner, (x, y) = Learner(nn.Sequential(nn.Dropout(0.1), nn.Linear(6, 3))), points(80)
    for step, picked in enumerate(torch.arange(80).split(8)):
        if how == "every_step" or step % 3 == 2:
            with torch.random.fork_rng(enabled=how == "forked"):
                torch.manual_seed(5)
        learner.step(x[picked], y[picked])


@case("seed-reset")
def late_evaluations_set_the_seed():
    learner, (x, y) = Learner(nn.Sequential(nn.Dropout(0.1), nn.Linear(6, 3))), points(128)
    for step, picked in enumerate(torch.arange(128).split(4), start=1):
        learner.step(x[picked], y[picked])
        if step % 15 == 0:
            torch.manual_seed(5)
            learner.score(*points(8))


@case()
def sharpness_aware_closure():
    learner = Learner(nn.Sequential(nn.Dropout(0.1), nn.Linear(6, 3)))
    for x, y in DataLoader(dataset(), 8, shuffle=True):
        state = torch.get_rng_state()

        def closure(x=x, y=y, state=state):
            torch.set_rng_state(state)
            learner.optimizer.zero_grad()
            F.cross_entropy(learner.model(x), y).backward()

        closure()
        learner.optimizer.step(closure)


class Stream(IterableDataset):
    def __init__(self, how):
        self.how, self.data, self.rng = how, dataset(), random.Random(0)

    def __iter__(self):
        info, order = get_worker_info(), list(range(48))
        if self.how == "constant":
            order = [0] * 48
        if self.how == "shuffled_then_sharded":
            self.rng.shuffle(order)
        return (self.data[index] for index in (order[info.id :: 2] if "then" in self.how else order))


@case("workers-share-batches", "unsharded")
@case(None, "shuffled_then_sharded", "constant")
def streamed_by_workers(how):
    learner = Learner()
    for x, y in DataLoader(Stream(how), 8, num_workers=2):
        learner.step(x, y)


class Shuffled(IterableDataset):
    def __init__(self):
        self.data, self.epoch = dataset(), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (self.data[index] for index in np.random.default_rng(self.epoch).permutation(48))


@case("epochs-repeat", False)
@case(None, True)
def stream_with_epoch(told):
    learner, stream = Learner(), Shuffled()
    for epoch in range(2):
        stream.set_epoch(epoch * told)
        for x, y in DataLoader(stream, 8):
            learner.step(x, y)


class Noisy(Dataset):
    def __init__(self, how):
        self.how, self.data = how, dataset(32)
        self.rng = np.random.default_rng(0) if how == "own_generator" else None

    def __len__(self):
        return 32

    def __getitem__(self, index):
        if self.how == "seed_by_sample":
            np.random.seed(index)
        x, y = self.data[index]
        return x + float((self.rng or np.random).normal()), y


@case("augmentations-repeat", "own_generator", "seed_by_worker")
@case(None, "torch_seeds", "seed_by_sample")
def augmented_by_workers(how):
    learner, seed = Learner(), np.random.seed if "seed_by" in how else None
    loader = DataLoader(Noisy(how), 8, num_workers=2 if how == "own_generator" else 1, worker_init_fn=seed)
    for _ in range(1 if how == "own_generator" else 2):
        for x, y in loader:
            learner.step(x, y)


@case()
def fixed_noise_for_evaluation():
    learner = Learner()
    for x, y in DataLoader(dataset(), 8):
        learner.step(x, y)
    for x, y in DataLoader(Noisy("own_generator"), 8, num_workers=2):
        learner.score(x, y)


@case("ranks-share-batches", "same_seed", "own_noise", "no_wrapper", ranks=2)
@case(None, "sliced", "tensor_parallel", "one_batch", ranks=2)
def on_two_ranks(how):
    rank, data = dist.get_rank(), dataset()
    torch.manual_seed(rank if how in ("own_noise", "tensor_parallel") else 0)
    model = nn.Linear(6, 3)
    learner = Learner(model if how in ("no_wrapper", "tensor_parallel") else DistributedDataParallel(model))
    for x, y in DataLoader(data, 8):
        if how == "sliced":
            x, y = x[rank::2], y[rank::2]
        if how == "one_batch":
            x, y = data[:4]
        learner.step(x + torch.randn_like(x) * (how == "own_noise"), y)


@case("ranks-share-noise", "one_seed", ranks=2)
@case(None, "own_seeds", "one_timestep", ranks=2)
def denoising_on_two_ranks(how):
    rank, (x, _) = dist.get_rank(), points()
    learner = Learner(DistributedDataParallel(nn.Bilinear(6, 1, 6)))
    torch.manual_seed(rank * (how == "own_seeds"))
    for clean in x[rank::2].split(8):
        time = torch.rand(1 if how == "one_timestep" else 8, 1).expand(8, 1)
        learner.descend(F.mse_loss(learner.model(clean * time, time), clean))


@case("epochs-repeat")
def seeded_now_and_then():
    learner, (x, y) = Learner(), points(480)
    for step in range(8):
        if step % 4 == 0:
            torch.manual_seed(1)
        picked = torch.randint(480, (8,))
        learner.step(x[picked], y[picked])


@case()
def seeded_for_each_batch():
    learner, (x, y) = Learner(), points(480)
    for step in range(8):
        torch.manual_seed(step % 4)
        picked = torch.randint(480, (8,))
        learner.step(x[picked], y[picked])


@case(None, ranks=2)
def ranks_take_turns():
    learner, batches = Learner(DistributedDataParallel(nn.Linear(6, 3))), iter(DataLoader(dataset(64), 8))
    for pair in zip(batches, batches, strict=True):
        learner.step(*pair[dist.get_rank()])


@case("seed-reset", "every_step", "evaluation")
@case(None, "forked")
def diffusion_noise(how):
    learner, (x, _) = Learner(nn.Linear(6, 6)), points(80)
    every_step, forked = how == "every_step", how == "forked"
    for step, clean in enumerate(x.split(8)):
        if every_step:
            torch.manual_seed(5)
        if forked:
            with torch.random.fork_rng():
                torch.manual_seed(step)
                noise = torch.randn_like(clean)
        else:
            noise = torch.randn_like(clean)
        learner.descend(F.mse_loss(learner.model(clean + noise), noise))
        if how == "evaluation" and step % 3 == 2:
            torch.manual_seed(5)


@case("batch-repeats", "stale")
@case(None, "fresh", "graph", "constant_loader")
def variable_from_before_the_loop(how):
    learner, data = Learner(), dataset(8 if how == "constant_loader" else 48)
    loader = DataLoader(data, 8, shuffle=how != "constant_loader")
    x, y = points(20) if how == "graph" else next(iter(loader))
    for _ in range(4):
        for inputs, labels in loader:
            learner.step(*((inputs, labels) if how == "fresh" else (x, y)))


@case("shards-overlap", "seed_by_rank", ranks=2)
@case(None, "one_seed", "unshuffled", ranks=2)
def sampler_on_two_ranks(how):
    data, learner = dataset(), Learner(DistributedDataParallel(nn.Linear(6, 3)))
    sampler = DistributedSampler(data, shuffle=how != "unshuffled", seed=dist.get_rank() * (how != "one_seed"))
    for x, y in DataLoader(data, 8, sampler=sampler):
        learner.step(x, y)
