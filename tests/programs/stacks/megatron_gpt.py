"""megatron-core's own GPT, DDP, optimizers and schedules, on gloo: megatron_gpt.py OPTION[-OPTION]...

Megatron names CUDA wherever it makes a tensor, so those names are made to mean the CPU.
"""

import contextlib
import functools
import json
import os
import sys

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from parts import MICRO_BATCHES, STEPS, run

WORDS, LENGTH, ROWS = 32, 8, 4


def on_cpu(make, *args, **kwargs):
    return make(*args, **kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs)


def cuda_type(tensor, *args):
    found = torch._C.TensorBase.type(tensor, *args)
    return found if args else found.replace("torch.", "torch.cuda.")


def pretend():
    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(torch, name, functools.partial(on_cpu, getattr(torch, name)))
    torch.Tensor.type, torch.Tensor.cuda = cuda_type, lambda tensor, *_, **__: tensor
    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda: None
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()


def build(options):
    dtype = torch.float16 if "fp16" in options else torch.float32 if "fp32" in options else torch.bfloat16
    precision = {"fp16": dtype is torch.float16, "bf16": dtype is torch.bfloat16, "params_dtype": dtype}
    sizes = {"tensor_model_parallel_size": 1 + ("tp" in options), "pipeline_model_parallel_size": 1 + ("pp" in options)}
    parallel_state.initialize_model_parallel(**sizes)
    shape = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "use_cpu_initialization": True}
    config = TransformerConfig(**shape, **precision, **sizes, pipeline_dtype=dtype, deallocate_pipeline_outputs=True)
    ends = {"pre_process": parallel_state.is_pipeline_first_stage()}
    ends["post_process"] = parallel_state.is_pipeline_last_stage()
    model = GPTModel(config, get_gpt_layer_local_spec(), WORDS, LENGTH, **ends)
    if "dead" in options and ends["post_process"]:
        model.decoder.layers[0].mlp.linear_fc1.weight.register_hook(torch.zeros_like)
    model = model if dtype is torch.float32 else Float16Module(config, model)
    is_distributed = "distributed" in options
    settings = DistributedDataParallelConfig(use_distributed_optimizer=is_distributed, grad_reduce_in_fp32=True)
    model = DistributedDataParallel(config, settings, model)
    scaling = {"initial_loss_scale": 2.0**22, "hysteresis": 1}
    settings = OptimizerConfig(lr=1e-3, use_distributed_optimizer=is_distributed, **precision, **scaling)
    optimizer = get_megatron_optimizer(settings, [model])
    config.grad_scale_func = optimizer.scale_loss
    config.finalize_model_grads_func = None if "unsynced" in options else finalize_model_grads
    return model, optimizer


def forward_step(data, model):
    text = torch.randint(WORDS, (ROWS, LENGTH + 1), generator=data)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    losses = model(text[:, :-1], torch.arange(LENGTH).expand(ROWS, -1), mask, labels=text[:, 1:].contiguous())
    return losses, lambda each: (each.float().mean(), {"loss": float(each.float().mean())})


def train(*options):
    pretend()
    model, optimizer = build(options)
    data, truth = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank()), []
    if "loads" in options:
        optimizer.chained_optimizers[0]._init_optimizer_states_with_dummy_values()
    for _ in range(2 * STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        sizes = {"num_microbatches": MICRO_BATCHES, "seq_length": LENGTH, "micro_batch_size": ROWS}
        losses = get_forward_backward_func()(forward_step_func=forward_step, data_iterator=data, model=model, **sizes)
        stepped, norm, _ = optimizer.step()
        loss = sum(each["loss"] for each in losses) / MICRO_BATCHES
        truth.append({"loss": loss, "skipped": not stepped, "grad_norm": norm})
    if losses and not parallel_state.get_data_parallel_rank() and not parallel_state.get_tensor_model_parallel_rank():
        with open(f"{os.environ['FARM_CHANNEL']}/truth.json", "w") as file:
            json.dump(truth, file)
    dist.barrier()


run({name: functools.partial(train, *name.split("-")) for name in sys.argv[1:]}, lambda name: 2 + 2 * ("dp" in name))
