"""Prints a falling loss, with no torch. Settings come as NAME=VALUE words, or from the environment in upper case."""

import math
import os
import subprocess
import sys
import time

given = dict(word.split("=", 1) for word in sys.argv[1:])


def setting(name, default):
    return type(default)(given.get(name, os.environ.get(name.upper(), default)))


if setting("children", 0):
    stubborn = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
    code = stubborn if setting("children", 0) == 2 else "import time; time.sleep(600)"
    subprocess.Popen([sys.executable, "-c", code], start_new_session=True)
    subprocess.run("sleep 600 &", shell=True, start_new_session=True, check=True)
for step in range(setting("first", 1), setting("steps", 30) + 1):
    time.sleep(setting("pace", 0.0))
    loss = 1 + 3 * math.exp(-step / 15) + 0.01 * math.sin(step * 7)
    loss *= setting("shift", 1.0) if step >= setting("onset", 1) else 1
    if step == setting("hang", 0):
        time.sleep(600)
    if step == setting("crash", 0):
        raise ValueError("planted")
    print(f"step={step} loss={math.nan if step == setting('nan', 0) else loss:.5f} grad_norm={loss / 2:.4f}")
