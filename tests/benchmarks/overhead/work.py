"""The jobs that are timed. The farm runs this file, and Tune calls its functions with its own `report`."""

import json
import math
import os
import statistics
import sys
import time

STEPS, TURN = 200, 10


def note(folder, name, *values):
    with open(f"{folder}/{name}", "a") as file:
        file.write(json.dumps(values) + "\n")


def say(step, **metrics):
    print(f"step={step} " + " ".join(f"{name}={value:.6g}" for name, value in metrics.items()), flush=True)


def train(folder, name, report):
    """A real model, given 50 ms a step. It takes turns with its twin, so that both meet the same machine."""
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *(each for _ in range(8) for each in (torch.nn.Linear(256, 256), torch.nn.LayerNorm(256)))
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    data, times = torch.randn(64, 256), []
    own, twins = (os.open(f"{folder}/turn{which}", os.O_RDWR) for which in (name == "bare", name != "bare"))
    for step in range(1, STEPS + 1):
        if step % TURN == 1:
            os.read(own, 1)
        began = time.perf_counter()
        loss = (model(data) - data).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # The rest of the step is a wait, as for a GPU. It hides no cost: it starts after the work and is fixed.
        time.sleep(0.037)
        report(step, loss=loss.item())
        times.append(time.perf_counter() - began)
        if step % TURN == 0:
            os.write(twins, b"!")
    note(folder, name, statistics.mean(times), statistics.median(times))


def calls(folder, name, report, count=200):
    """The mean time of a call, after the first one."""
    report(0, loss=1.0, grad_norm=1.0, lr=0.001)
    began = time.perf_counter()
    for step in range(1, count + 1):
        report(step, loss=9 / (step + 9), grad_norm=1.0, lr=0.001)
    note(folder, name, (time.perf_counter() - began) / count)


def flood(folder, name, report):
    for step in range(1, 201):
        report(step, loss=9 / (step + 9), grad_norm=1.0, lr=0.001)
        note(folder, name, time.time())


def goes_nan(folder, name, report):
    for step in range(1, 100):
        time.sleep(0.1)
        if step == 3:
            note(folder, f"{name}-bad", time.time())
        report(step, loss=math.nan if step == 3 else 1.0)


def steady(folder, name, report, seconds=4.0):
    began, step = time.time(), 0
    while (left := began + seconds - time.time()) > 0 and not os.path.exists(f"{folder}/enough"):
        time.sleep(min(left, 0.1))
        step += 1
        report(step, loss=9 / (step + 9))
    note(folder, name, began, time.time())


def background(folder, name, report):
    note(folder, "ready", 1)
    steady(folder, name, report, seconds=3600)


if __name__ == "__main__":
    function, folder, name = sys.argv[1:]
    if function == "calls":
        import farm
    globals()[function](folder, name, farm.report if function == "calls" else say)
