"""Runs each case in a process of its own, whose rank tells its events from the others'. torch is imported once."""

import atexit
import importlib
import os
import sys
import traceback

import torch


def run_each(cases):
    # Optimizers import this on first use, which takes longer than all the training.
    importlib.import_module("torch._dynamo")
    for number, name in enumerate(sys.argv[1].split(",")):
        if not os.fork():
            os.environ["RANK"] = str(number)
            torch.manual_seed(0)
            try:
                cases[name]()
            except Exception:
                traceback.print_exc()
                os._exit(1)
            atexit._run_exitfuncs()
            os._exit(0)
        assert os.wait()[1] == 0, name
