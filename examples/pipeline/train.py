"""Trains a small model as a two-stage DeepSpeed pipeline. It knows nothing of the farm; see docs/stacks.md."""

import argparse

import deepspeed
import torch
from deepspeed.pipe import LayerSpec, PipelineModule
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int)
parser.add_argument("--out", required=True)
parser.add_argument("--load", help="a tag in the folder, such as global_step20")
args = parser.parse_args()

if not torch.cuda.is_available():
    # DeepSpeed would otherwise compile a shared-memory operator first.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed()
torch.manual_seed(0)
layers = [LayerSpec(nn.Linear, 16, 32), nn.Tanh(), LayerSpec(nn.Linear, 32, 32), nn.Tanh(), LayerSpec(nn.Linear, 32, 4)]
model = PipelineModule(layers, num_stages=2, loss_fn=nn.CrossEntropyLoss())
config = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_accumulation_steps": 4,
    "steps_per_print": 1,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
if args.load:
    engine.load_checkpoint(args.out, tag=args.load)


def batches(step):
    generator = torch.Generator().manual_seed(step)
    while True:
        inputs = torch.randn(16, 16, generator=generator)
        yield inputs, inputs[:, :4].argmax(1)


while engine.global_steps < 40:
    engine.train_batch(batches(engine.global_steps))
    if engine.global_steps % 20 == 0:
        engine.save_checkpoint(args.out)
