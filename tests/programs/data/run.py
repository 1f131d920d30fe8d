"""Runs the cases, each in its own child of one process. Rank R of case N reports as rank 10 N + R."""

import atexit
import gc
import importlib
import os
import sys
import traceback

import evaluations  # noqa: F401
import repeats  # noqa: F401
import targets  # noqa: F401
import torch
from common import CASES


def child(number, name, rank):
    function, arguments, _, ranks = CASES[name]
    os.environ["RANK"] = str(10 * number + rank)
    if ranks > 1:
        store = torch.distributed.FileStore(f"store-{number}", ranks)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    torch.manual_seed(0)
    with open(f"{name}.{rank}.out", "w") as sys.stdout:
        function(*arguments)
        print(torch.rand(1).item())
    if ranks > 1:
        torch.distributed.barrier()
    atexit._run_exitfuncs()


if __name__ == "__main__":
    # Optimizers import this on first use, which takes longer than all the training.
    importlib.import_module("torch._dynamo")
    # A child's collector would otherwise copy every page of the parent's.
    gc.freeze()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for number, name in enumerate(sys.argv[1:] or CASES):
        print(name, CASES[name][2], flush=True)
        for rank in range(CASES[name][3]):
            if not os.fork():
                try:
                    child(number, name, rank)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
        for _ in range(CASES[name][3]):
            assert os.wait()[1] == 0, name
