"""Works out why a command crashed, from its exit status and from the error that ended it."""

import re
import signal
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from farm.runner.messages import Outcome
from farm.util.excerpts import printable
from farm.util.text import decode_text

_SIGNALS = {each.value: each.name for each in signal.Signals}
_PORT_CLASH = re.compile(r"address already in use|EADDRINUSE|another process is already using port", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|MemoryError|can(?:'t|not) allocate memory", re.IGNORECASE)
_NO_ROOM = re.compile(r"No space left on device|Disk quota exceeded")
_RANK_PREFIX = re.compile(r"^(?:\[(?:rank|default)?\d+\]:? ?|\[\d+,\d+\]<std\w+>: ?|\d+: )+", re.MULTILINE)
_EXCEPTION = re.compile(r"(?:[\w.]*(?:Error|Exception|Interrupt)|[\w.]*error)(?::|$)")
_TRACEBACK = "Traceback (most recent call last)"
# An exception in a thread, a destructor or an exit handler does not end the process.
_SURVIVED = re.compile(r"^Exception (?:ignored|in thread).*\n(?:Traceback.*\n)?(?:[ \t].*\n)*.*", re.MULTILINE)
# A launcher's own error only says that a rank failed, and the rank's error comes before it.
_LAUNCHER_ERROR = re.compile(r"[\w.]*(?:ChildFailedError|CalledProcessError|Process(?:Exited|Raised)Exception)")
_RANK_SIGNAL = re.compile(r"(?:failed \(exitcode: |exits with return code = )-(\d+)|died with <Signals\.\w+: (\d+)")
_STOPPED_RANK = re.compile(r"Sending process \d+ closing signal|Killing subprocess \d+")
PEER_ERROR = re.compile(
    r"connection (?:reset|closed|refused)|broken pipe|failed to recv|client socket|DistStoreError|SignalException",
    re.IGNORECASE,
)
# What Python, torch, launchers, loggers and the shell print between a fatal error and the exit.
_SHUTDOWN = re.compile(
    r"""\s|$|Traceback|[-=*]{10}|wandb:|\[?[WEI]\d{4}\ |\[[WEI]\ |.*\b(?:launch\.py|torch\.distributed\.elastic)
    |.*Warning:|INFO\b|.*\d%\|.*\||frame\ \#|Exception\ raised\ from|CUDA\ kernel\ errors|For\ debugging|Compile\ with
    |Search\ for|Set\ the\ environment\ variable\ HYDRA|.*\ FAILED$|Failures:|Root\ Cause|\[\d+\]:$|\}$|Node\.js
    |\S*(?:ba)?sh:\ line\ \d+:\ +\d+\ |Aborted|make.*\*\*\*|srun:|.*\ NCCL\ INFO\ |During\ handling|The\ above\ exc
    |(?i:.{0,40}\b(?:clean(?:ing|ed)?\ ?up|shut(?:ting)?\ ?down)\b.{0,30}$)""",
    re.VERBOSE,
)
_CARRIES_ON = re.compile(
    r"\b(?:warn|going on|carrying on|continu|ignor|skip|retry|trying|instead|fall\w* ?back|without|disabl)",
    re.IGNORECASE,
)
# A program's own last words, which show that it outlived an error even where they look like shutdown messages.
_LAST_WORDS = re.compile(
    r"""(?!wandb:|make|srun:|Set\ the\ env|.*(?:torch.distributed|api\.py|launch\.py|\.cpp|NCCL|Warning:))
    (?:INFO\b|\[?[WEI]\d{4}\ |\[[WEI]\ |.*\d%\|.*\||(?i:.*\b(?:error|fail|fatal|abort|invalid)))""",
    re.VERBOSE,
)
_FIRST_FRAME = re.compile(r'Traceback \(most recent call last\):\n  File "(.*)", line \d+, in (\S+)')
# The traceback of an exception that nothing caught begins where the process did.
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap")
_STATED_AS_ERROR = re.compile(r"^bind\b|^(?!.*\b(?:INFO|DEBUG)\b).*(?i:error|fatal|critical)")
_PROGRESS = re.compile(r"\b(?:step|iter\w*|epoch|loss)\W{1,3}\d", re.IGNORECASE)


class FinalError(NamedTuple):
    text: str = ""
    """The error that ended the process. Nothing but the usual shutdown messages follows it."""
    exception: str = ""
    """The line of the last exception, unless the output shows that the process went on after it."""
    raised: bool = False
    """True if that exception came with a traceback."""
    rank_signal: int = 0
    """The signal that killed a rank, if a launcher names one."""


def final_error(output: bytes) -> FinalError:
    text = printable(decode_text(output).replace("\r", "\n"))
    lines = _SURVIVED.sub("", _RANK_PREFIX.sub("", text)).splitlines()
    killed = [int(each[1] or each[2]) for each in _RANK_SIGNAL.finditer("\n".join(lines[-150:]))]
    final, fallback, spare_steps, trained = "", "", 0, False
    for index in reversed(range(len(lines))):
        line = lines[index]
        is_exception = _ends_traceback(lines, index) or (_EXCEPTION.match(line) and not _is_warning(line))
        if _LAUNCHER_ERROR.match(line) or "exits with return code" in line:
            # The other ranks may log a few more steps before the launcher stops them.
            final, spare_steps = "", 3 * len(_STOPPED_RANK.findall(text))
            fallback = fallback or (line if "CalledProcessError" in line else "")
        elif is_exception and PEER_ERROR.search(line) and not _PORT_CLASH.search(line):
            fallback = line
        elif is_exception and not (final and _is_machine_fault(line)) and not (trained and _PORT_CLASH.search(line)):
            raised = "SyntaxError" in line or "IndentationError" in line or _TRACEBACK in text
            error = final or "\n".join([line, *_direct_cause(lines[:index])])
            if _PORT_CLASH.search(error) and not final and not _ended_the_process(lines, index):
                break
            return FinalError(error, line, raised, killed[0] if killed else 0)
        elif is_exception:
            break
        elif _PROGRESS.search(line) and not _SHUTDOWN.match(line) and not _is_machine_fault(line):
            if not spare_steps:
                break
            spare_steps, trained = spare_steps - 1, True
        elif not (final or trained) and (line.startswith("  what():") or not _SHUTDOWN.match(line)):
            is_harmless = _is_warning(line) or (_PORT_CLASH.search(line) and not _ended_the_process(lines, index))
            final = "a warning" if is_harmless else line
    return FinalError(final, fallback, bool(fallback), killed[0] if killed else 0)


def crashed_programs(output: bytes) -> list[str]:
    """The first file of each traceback that reaches up to the start of its program."""
    return [file for file, function in _FIRST_FRAME.findall(decode_text(output)) if function in _ENTRY_POINTS]


def without_late_steps(output: bytes) -> bytes:
    """Drops the steps that a traceback overtook in a pipeline. That is a guess, so it never leads to a retry."""
    lines = decode_text(output).splitlines()
    while lines and _PROGRESS.search(lines[-1]) and not _EXCEPTION.match(lines[-1]):
        lines.pop()
    shorter = "\n".join(lines).encode()
    error = final_error(shorter)
    return shorter if error.raised and error.text == error.exception and not _is_machine_fault(error.text) else output


def _ended_the_process(lines: list[str], index: int) -> bool:
    """Asked of a port clash, which programs often log and survive. A retry would hide their real failure."""
    line, before = lines[index], "\n".join(lines[:index])
    if line.startswith("  what():"):
        return True
    # The next traceback is a launcher's or another rank's.
    after = list(takewhile(lambda each: _TRACEBACK not in each and "return code" not in each, lines[index + 1 :]))
    if any(_LAST_WORDS.match(each) and not _PORT_CLASH.search(each) for each in after):
        return False
    if _ends_traceback(lines, index) or (_TRACEBACK in before and _EXCEPTION.match(line)):
        # Hydra catches the exception, prints it without the first frames, and exits.
        frames = _FIRST_FRAME.findall(before)
        return not frames or frames[-1][1] in _ENTRY_POINTS or any("HYDRA_FULL_ERROR" in each for each in after)
    # A mere log line counts only if nothing else went wrong, and training had not begun.
    return bool(_STATED_AS_ERROR.search(line)) and _TRACEBACK not in before and not _PROGRESS.search(before)


def _ends_traceback(lines: list[str], index: int) -> bool:
    after_frame = any(line.startswith('  File "') for line in lines[max(index - 3, 0) : index])
    return after_frame and lines[index - 1].startswith(" ") and bool(re.match(r"[\w.]+(?::|$)", lines[index]))


def _direct_cause(lines: list[str]) -> list[str]:
    """The exception that the last one was raised `from`, given the lines before the last one."""
    unindented = [line for line in lines if line[:1].strip() and not line.startswith(_TRACEBACK)]
    return unindented[-2:-1] if unindented and unindented[-1].startswith("The above exception") else []


def _is_warning(line: str) -> bool:
    return _is_machine_fault(line) and bool(_CARRIES_ON.search(line)) and "Tried to allocate" not in line


def _is_machine_fault(text: str) -> bool:
    return bool(_PORT_CLASH.search(text) or _OUT_OF_MEMORY.search(text) or _NO_ROOM.search(text))


def _signal_number(code: int) -> int:
    return -code if code < 0 else code - 128


def fatal_errors(code: int, output: bytes, peers: tuple[bytes, ...]) -> tuple[list[FinalError], int]:
    """The command's own error, then its peers' if it only lost touch with them; and the signal that killed it, or 0."""
    error, number = final_error(output), _signal_number(code)
    fatal_signal = number if number in _SIGNALS else error.rank_signal
    # A process that is killed prints nothing. Only an abort comes with a message of its own.
    if fatal_signal and fatal_signal != signal.SIGABRT:
        error = FinalError()
    elif fatal_signal:
        error = FinalError(error.text if "what():" in error.text else "")
    # The other ranks lose their connection when the first one cannot listen.
    return [error, *(map(final_error, peers) if PEER_ERROR.search(error.exception) else ())], fatal_signal


def describe_crash(who: str, code: int, output: bytes, oom_killed: bool, peers: tuple[bytes, ...] = ()) -> Outcome:
    """`output` is the end of what the command printed, and `peers` holds the same for the stage's other ranks."""
    errors, fatal_signal = fatal_errors(code, output, peers)
    error, number = errors[0], _signal_number(code)
    if any(_PORT_CLASH.search(each.text) for each in errors):
        return Outcome(how="lost", message="its port was taken (if the command names one, use ${{ stage.port }})")
    if number in _SIGNALS:
        name = _SIGNALS[number]
        message = f"{who} was killed by {name}" if code < 0 else f"{who} exited with status {code} ({name})"
        outcome = Outcome(how="crashed", code="signal", observed=name)
    else:
        message = f"{who} exited with status {code}"
        message += f" after a rank was killed by {_SIGNALS[fatal_signal]}" if fatal_signal in _SIGNALS else ""
        outcome = Outcome(how="crashed", code="exit-status", observed=code)
    message += _explain(error, fatal_signal, oom_killed)
    if error.exception:
        message += f" ({error.exception[:300]})"
        outcome = replace(outcome, code="exception", observed=error.exception.partition(":")[0])
    return replace(outcome, message=message)


def _explain(error: FinalError, fatal_signal: int, oom_killed: bool) -> str:
    if fatal_signal == signal.SIGKILL and oom_killed:
        return ": the node ran out of memory, and the kernel killed it"
    if fatal_signal == signal.SIGKILL:
        return ", which is most often an out-of-memory kill"
    return ": it ran out of memory" if _OUT_OF_MEMORY.search(error.text) else ""
