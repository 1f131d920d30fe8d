"""DeepSpeed's pipeline engine, and its ordinary one with accumulation left to the script: deepspeed_engines.py CASE..."""

import functools
import json
import os
import sys

import deepspeed
import torch
import torch.distributed as dist
from parts import MICRO_BATCHES, STEPS, batch, loss_of, network, run

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": MICRO_BATCHES,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
    "steps_per_print": 1000,
}


def write_losses(losses):
    with open(f"{os.environ['FARM_CHANNEL']}/truth.json", "w") as file:
        json.dump(losses, file)


def pipeline(variant=""):
    deepspeed.init_distributed("gloo")
    layers = list(network(dead=variant == "dead"))
    # The first stage has two outputs, and so takes two backward passes for each micro-batch.
    layers[3:3] = [lambda x: (x / 4, x * 0.75), sum]
    model = deepspeed.PipelineModule(layers, 2, loss_fn=torch.nn.functional.mse_loss, partition_method="uniform")
    config = CONFIG | ({"zero_optimization": {"stage": 1, "reduce_bucket_size": 1000}} if variant == "replicas" else {})
    data = [(x, x) for step in range(STEPS * MICRO_BATCHES) for x in batch(step)] * (dist.get_world_size() // 2)
    data = [(x + number / 1e4, y) for number, (x, y) in enumerate(data)]
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), training_data=data, config=config
    )
    losses = [float(engine.train_batch()) for _ in range(STEPS)]
    engine.eval_batch(iter([(-batch(step),) * 2 for step in range(MICRO_BATCHES)]))
    if not dist.get_rank():
        write_losses(losses)


def unmanaged(variant=""):
    model = network(dead=variant == "dead")
    config = CONFIG | {"managed_gradient_accumulation": False}
    config["zero_optimization"] = {"stage": 2 if variant == "zero2" else 0, "reduce_bucket_size": 1000}
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    losses = [0.0] * STEPS
    for step in range(STEPS):
        for micro in range(MICRO_BATCHES):
            losses[step] += float(
                engine.backward(loss_of(engine, batch(MICRO_BATCHES * step + micro, dist.get_rank())))
            )
        engine.step()
    if not dist.get_rank():
        write_losses(losses)


cases = {name: functools.partial(globals()[name.split("-")[0]], *name.split("-")[1:]) for name in sys.argv[1:]}
run(cases, lambda name: {"pipeline-replicas": 4, "unmanaged": 1}.get(name, 2))
