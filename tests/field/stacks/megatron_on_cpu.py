"""Runs Megatron-LM's own pretrain_gpt.py, from the clone that MEGATRON_LM names, with CUDA's names pointed at the CPU."""

import contextlib
import functools
import os
import runpy
import sys
from unittest.mock import MagicMock

os.environ["TORCHDYNAMO_DISABLE"] = "1"
sys.path.insert(0, os.environ["MEGATRON_LM"])

import torch
from megatron.core import tensor_parallel
from megatron.training import arguments, initialize, training


def on_cpu(make, *args, **kwargs):
    return make(*args, **kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs)


def cuda_type(tensor, *args):
    found = torch._C.TensorBase.type(tensor, *args)
    return found if args else found.replace("torch.", "torch.cuda.")


def nothing(*_, **__):
    return None


for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
    setattr(torch, name, functools.partial(on_cpu, getattr(torch, name)))
torch.Tensor.type, torch.Tensor.cuda = cuda_type, lambda tensor, *_, **__: tensor
torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", nothing
torch.cuda.device_count, torch.cuda.set_device = lambda: 1, nothing
tensor_parallel.model_parallel_cuda_manual_seed = nothing
torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.stream = MagicMock()
torch.nn.Module.cuda = lambda module, *_: module
torch.cuda.get_rng_state, torch.cuda.set_rng_state = lambda *_, **__: torch.zeros(8, dtype=torch.uint8), nothing
type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
type(tensor_parallel.get_cuda_rng_tracker()).get_states = lambda _: {"model-parallel-rng": torch.cuda.get_rng_state()}
arguments.get_device_arch_version = lambda: 9
training.set_jit_fusion_options = training.report_memory = nothing
training.initialize_megatron = functools.partial(initialize.initialize_megatron, allow_no_cuda=True)
runpy.run_path(f"{sys.path[0]}/pretrain_gpt.py", run_name="__main__")
