"""A stand-in for training that talks to the farm: script.py [METRICS_FILE]

With a file, it goes on until it is asked to stop.
"""

import json
import math
import os
import sys
import time
from pathlib import Path

import farm

FAULT = os.environ.get("FAULT")
RATE, SCALE = float(os.environ.get("RATE", 0.1)), float(os.environ.get("SCALE", 1))

if FAULT == "crash" and "RATE" in os.environ:
    sys.exit("the data set is missing")
for step in range(1, 100_000 if sys.argv[1:] else 31):
    loss = SCALE * (1 + 2 * math.exp(-RATE * step)) * (1.2 if FAULT == "planted" else 1)
    entropy = 0.01 if FAULT == "planted" and step >= 12 else 0.9
    if sys.argv[1:]:
        with Path(sys.argv[1]).open("a") as file:
            print(json.dumps({"step": step, "tokens": 64 * step}), file=file)
    farm.report(step, loss=loss, grad_norm=1 + 1 / step, lr=0.001, **{"actor/entropy": entropy})
    if step % 10 == 0:
        print(f"checked {step} and scored {0.6 + step / 1000}")
    if farm.should_stop():
        print("asked to stop")
        break
    time.sleep(0.02)
