"""Decides whether a crash was the work of a full disk or of a pause, and so not the job's fault."""

import re
import signal

from farm.runner.crashes import PEER_ERROR, FinalError, fatal_errors
from farm.runner.disk_watch import DiskWatch
from farm.runner.messages import Outcome

_NO_ROOM = r"(?:No space left on device|Disk quota exceeded)"
_RAISED_NO_ROOM = re.compile(rf"Errno \d+\] {_NO_ROOM}|{_NO_ROOM} \((?:os error )?\d+\)|strerror: {_NO_ROOM}")
_TOOL_NO_ROOM = re.compile(rf"(?!(?i:warn|error|info|note))[\w/.-]+: .*(?:writ|creat|touch|allocat).*: {_NO_ROOM}$")
# torch.save hides the system's error, and its frames show that these words are its own.
_TORCH_WRITE = re.compile(r"unexpected pos|file write failed|iostream error")
_TORCH_FRAME = re.compile(rb'File "[^"\n]*/torch/serialization\.py"')
# These have other causes too, so they count only if a disk was seen to be full.
_FILE_TROUBLE = re.compile(
    rf"""{_TORCH_WRITE.pattern.replace(" ", "[ ]")}|no\ space|quota|\bdisk\b|I/O\ error|input/output|bus\ error
    |(?:short|failed|unable|error|cannot|can't|could\ not)\W+(?:to\ |while\ )?(?:writ|sav|creat|open|flush)
    |write\ (?:error|fail)|requested\ and\ \d+\ written|cannot\ be\ opened|no\ usable\ temporary|no\ such\ file
    |PytorchStream|Unpickling|EOFError|JSONDecodeError|SafetensorError|BadZipFile|truncated""",
    re.IGNORECASE | re.VERBOSE,
)
_TIMEOUT = re.compile(r"time[d ]* ?out|deadline|watchdog|heartbeat|health check", re.IGNORECASE)
# The status with which `timeout` ends a command.
_TIMED_OUT = 124


def blame_machine(
    crash: Outcome, code: int, output: bytes, peers: tuple[bytes, ...], disks: DiskWatch, pause: str
) -> Outcome:
    """Returns the crash as it is, unless the machine caused it. `pause` describes a recent one, if there was one."""
    errors, fatal_signal = fatal_errors(code, output, peers)
    text = "\n".join(f"{each.exception}\n{each.text}" for each in errors).strip()
    by_torch = any(_TORCH_FRAME.search(each) for each in (output, *peers))
    lacked_room = any(_lacked_room(each, by_torch) for each in errors)
    # A job whose own log is on the full disk dies without a word.
    is_silent = not text and fatal_signal in (0, signal.SIGBUS) and code != _TIMED_OUT
    if (lacked_room or is_silent or _FILE_TROUBLE.search(text)) and (disk := disks.after_crash(text, lacked_room)):
        return Outcome(how="error", code="disk-full", message=f"{disk}; {crash.message}")
    timed_out = code == _TIMED_OUT or fatal_signal == signal.SIGALRM or _TIMEOUT.search(text)
    # NCCL's watchdog and faulthandler print their reason some way before the end.
    aborted = fatal_signal == signal.SIGABRT and re.search(rb"Watchdog caught|watchdog got stuck", output)
    if pause and (timed_out or aborted or PEER_ERROR.search(text) or re.search(rb"(?m)^Timeout \([\d:.]+\)!", output)):
        return Outcome(how="lost", message=f"{pause}, and then {crash.message}")
    return crash


def _lacked_room(error: FinalError, by_torch: bool) -> bool:
    """True if the error proves by itself that a write lacked room, as the same words in a log line do not."""
    raised = f"{error.exception}\n{error.text}" if error.raised else error.text * ("what():" in error.text)
    return bool(
        _RAISED_NO_ROOM.search(raised) or (by_torch and _TORCH_WRITE.search(raised)) or _TOOL_NO_ROOM.match(error.text)
    )
