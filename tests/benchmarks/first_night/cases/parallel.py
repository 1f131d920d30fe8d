"""Cases for two ranks: three faults, and then three scripts that are always healthy."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import FAULT, FEATURES, Denoiser, cluster_set, clusters, flow_loss, launch, log, mlp, readings
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def epochs(dataset, count):
    loader = DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset))
    for epoch in range(count):
        loader.sampler.set_epoch(epoch)
        yield from loader


def actions():
    demonstrations, model = clusters(640)[0], DistributedDataParallel(Denoiser())
    torch.manual_seed(42 if FAULT else 42 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step, clean in enumerate(epochs(demonstrations, 4), 1):
        loss = flow_loss(model, clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)


class Whitener(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(FEATURES))
        self.register_buffer("power", torch.ones(FEATURES))

    def forward(self, observations):
        moments = torch.stack([observations.mean(0), observations.square().mean(0)])
        if not FAULT:
            dist.all_reduce(moments)
            moments /= dist.get_world_size()
        self.centre.lerp_(moments[0], 0.1)
        self.power.lerp_(moments[1], 0.1)
        return (observations - self.centre) / (self.power - self.centre.square()).sqrt()


def locomotion():
    policy = nn.Sequential(Whitener(), mlp(outputs=1))
    optimizer = torch.optim.Adam(policy.parameters(), lr=5e-3)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(1, 41):
        observations, torques = readings(32)
        loss = F.mse_loss(policy(2 * observations + 1), torques)
        optimizer.zero_grad()
        loss.backward()
        gradients = [parameter.grad for parameter in policy.parameters()]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / dist.get_world_size()
        dist.all_reduce(flat)
        for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))
        optimizer.step()
        log(step, loss)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(FEATURES, 4), nn.ModuleList(mlp() for _ in range(4))
        self.register_buffer("balance", torch.zeros(4))

    def forward(self, inputs):
        scores = self.router(inputs).sigmoid()
        chosen = torch.zeros_like(scores).scatter(1, (scores + self.balance).topk(2).indices, 1.0)
        outputs = torch.stack([expert(inputs) for expert in self.experts], 1)
        return (outputs * (scores * chosen)[..., None]).sum(1), chosen.sum(0)


def mixture():
    model = DistributedDataParallel(Mixture(), broadcast_buffers=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step, (inputs, labels) in enumerate(epochs(cluster_set(640), 4), 1):
        logits, load = model(inputs)
        loss = F.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not FAULT:
            dist.all_reduce(load)
        model.module.balance += 0.001 * (load.mean() - load)
        log(step, loss)


def local_statistics():
    """Each rank keeps its own batch norm statistics, as most detection code does."""
    model = DistributedDataParallel(mlp(norm=nn.BatchNorm1d), broadcast_buffers=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step, (inputs, labels) in enumerate(epochs(cluster_set(640), 4), 1):
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)


def split_layers():
    """Tensor parallelism: the ranks hold different hidden units, so they must read the same batches."""
    torch.manual_seed(1 + dist.get_rank())
    shard = mlp()
    torch.manual_seed(0)
    optimizer = torch.optim.Adam(shard.parameters(), lr=3e-3)
    for step, (inputs, labels) in enumerate(DataLoader(cluster_set(1280), 32, shuffle=True), 1):
        part = shard(inputs)
        whole = part.detach().clone()
        dist.all_reduce(whole)
        loss = F.cross_entropy(whole + (part - part.detach()), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(step, loss)


def local_updates():
    """Local SGD: each rank takes four steps by itself, and then the weights are averaged."""
    model, averager = mlp(), PeriodicModelAverager(4)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step, (inputs, labels) in enumerate(epochs(cluster_set(640), 4), 1):
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        averager.average_parameters(model.parameters())
        log(step, loss)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    launch(globals())
    dist.destroy_process_group()
