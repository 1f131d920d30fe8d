"""Works out why a command crashed, from its exit status and the end of its log."""

import re
import signal
from dataclasses import replace

from farm.runner.messages import Outcome
from farm.util.excerpts import printable

_SIGNALS = {each.value: each.name for each in signal.Signals}
_PORT_CLASH = re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|MemoryError|can(?:'t|not) allocate memory", re.IGNORECASE)
_EXCEPTION = re.compile(r"^(?:\[\w+\]:? )*((?:[\w.]+(?:Error|Exception)|error): .*)$", re.MULTILINE)


def describe_crash(who: str, code: int, tail: bytes, oom_killed: bool) -> Outcome:
    text = printable(tail[-16_000:].decode(errors="replace").replace("\r", "\n"))
    if _PORT_CLASH.search(text):
        return Outcome(how="lost", message="its port was taken (if the command names one, use ${{ stage.port }})")
    number = -code if code < 0 else code - 128
    if number in _SIGNALS:
        name = _SIGNALS[number]
        message = f"{who} was killed by {name}" if code < 0 else f"{who} exited with status {code} ({name})"
        outcome = Outcome(how="crashed", code="signal", observed=name)
    else:
        message = f"{who} exited with status {code}"
        outcome = Outcome(how="crashed", code="exit-status", observed=code)
    if oom_killed and (number == signal.SIGKILL or "SIGKILL" in text):
        message += ": the node ran out of memory, and the kernel killed it"
    elif number == signal.SIGKILL:
        message += ", which is most often an out-of-memory kill"
    elif _OUT_OF_MEMORY.search(text):
        message += ": it ran out of memory"
    elif "No space left on device" in text:
        message += ": the disk is full"
    # torchrun's own error only says that a rank failed, and the rank's error comes before it.
    if errors := [line for line in _EXCEPTION.findall(text) if "ChildFailedError" not in line]:
        message += f" ({errors[-1][:300]})"
        outcome = replace(outcome, code="exception", observed=errors[-1].partition(":")[0])
    return replace(outcome, message=message)
