"""Runs small training loops, each in a fork that reports as a rank of its own: run.py MODULE.FUNCTION...

The probe reads the source of a loop for signs of what it means to do, so unlike loops are in separate files.
"""

import atexit
import gc
import importlib
import os
import sys
import warnings

import torch

warnings.simplefilter("ignore")
torch.set_num_threads(1)
# Optimizers import this on first use, which takes longer than all the training.
importlib.import_module("torch._dynamo")
loops = [getattr(importlib.import_module(name.split(".")[0]), name.split(".")[1]) for name in sys.argv[1:]]
gc.freeze()
for rank, loop in enumerate(loops):
    if not (child := os.fork()):
        os.environ["RANK"] = str(rank)
        torch.manual_seed(0)
        loop()
        atexit._run_exitfuncs()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, loop
