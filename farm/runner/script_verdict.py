"""Decides which commands of a script did its real work, and so whether a failed or unfinished one is a crash.

docs/suite.md states these rules for users.
"""

import re
import signal

from farm.runner.crashes import final_error
from farm.runner.tracing import Command, Trace

_FAULTS = {128 + signal.Signals[f"SIG{name}"] for name in ("ABRT", "BUS", "FPE", "ILL", "KILL", "SEGV")}
_KILLED = {128 + signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "KILL", "TERM")}
_TIMED_OUT = (124, 128 + signal.SIGKILL)


class ScriptVerdict:
    def __init__(self, trace: Trace, needs_steps: bool, is_setup: bool) -> None:
        self._source, self._commands = trace.source, trace.commands
        self._lacks_steps, self._is_setup = needs_steps and not trace.step_sources, is_setup
        groups = [group for group in trace.step_sources if group]
        self._certain = {each for group in groups if _is_one_source(group) for each in group}
        likeliest = (each for g in groups for each in g if self._likelihood(each) == max(map(self._likelihood, g)))
        self._trainers = {each for each in likeliest if each.is_program}
        self._succeeded = [each for each in self._commands if each.is_program and each.status == 0]

    def _likelihood(self, command: Command) -> tuple[bool, ...]:
        """Ranks the commands that were running together when steps arrived."""
        ended = not command.left_running and not self._was_killed(command)
        return command in self._certain, ended, command.is_program, not command.job, command.program.kind == "script"

    def crashed(self, script_failed: bool) -> Command | None:
        """The first command whose failure is a crash."""
        fatal = [each for each in self._commands if self._is_fatal(each)]
        unhandled = (each for each in fatal if not self._is_deliberate(each))
        # In `train || exit 1`, the trainer explains the script's exit status.
        last = (each for each in reversed(fatal) if script_failed and not self._succeeded_after(each))
        return next(unhandled, None) or next(last, None)

    def unfinished(self) -> Command | None:
        """The trainer, if the script ended without waiting for it."""
        left = (each for each in self._commands if each.left_running and not self._was_killed(each))
        return next((each for each in left if each.is_program and self._is_main_job(each)), None)

    def notes(self, name: str) -> list[str]:
        notes = []
        for command in self._commands:
            what = describe(command, name)
            if command.left_running and command.line and command.is_program and not self._was_killed(command):
                notes.append(f"{what} was still running when the script ended, and was taken for a helper")
            elif command.status and self._is_deliberate(command):
                if command in self._trainers:
                    notes.append(f"{what} exited with status {command.status}, which the script allows for")
            elif command.status and command.program.kind != "syntax" and command.program.name != "wait":
                notes.append(f"{what} exited with status {command.status}, and the script went on")
        return list(dict.fromkeys(notes))[:10]

    def _is_fatal(self, command: Command) -> bool:
        if command.status == 0 or command.left_running or not command.is_program:
            return False
        raised = final_error(command.output).raised
        if command.status is None:
            return raised and command in self._trainers
        if command in self._trainers or any(each.program == command.program for each in self._trainers):
            return True
        if command.job and not self._next(command, "wait") and not self._is_main_job(command):
            return False
        if raised or command.status in _FAULTS or (command.job and b"Traceback (most" in command.output):
            return True
        # With no steps to go by, the last of the user's own programs is the one that does the work.
        is_last = not any(each.program.kind == "script" for each in self._succeeded_after(command))
        return command.program.kind == "script" and is_last and not self._trainers

    def _is_main_job(self, command: Command) -> bool:
        """Tells a trainer in the background from a helper, which runs beside a program that does the work."""
        if command in self._certain:
            return True
        if any(each.started > command.started for each in self._succeeded):
            return False
        if command in self._trainers:
            return True
        is_only_work = self._lacks_steps or not (self._succeeded or self._trainers or self._is_setup)
        return command.program.kind == "script" and is_only_work and bool(command.line)

    def _is_deliberate(self, command: Command) -> bool:
        if self._source.handles_failure(command.parts[-1], command.following) or self._was_killed(command):
            return True
        if command.status in _TIMED_OUT and re.search(r"(^|\s)timeout\s", command.parts[0]):
            return True
        waits = (each for each in self._next(command, "wait") if each.status == command.status)
        if command.job and any(self._source.handles_failure(each.parts[-1], each.following) for each in waits):
            return True
        # A retry loop leaves once the same command has succeeded. A loop over settings goes on to its end.
        again = (each for each in self._succeeded_after(command) if each.parts == command.parts)
        conditions = re.findall(r"\b(?:until|while\s+!)\s+(\w+)", self._source.text)
        in_condition = any(map(self._source.is_function, conditions))
        leaves = re.search(r"(&&|\bthen)[\s{]*(exit 0|return)\b", self._source.text)
        return any(in_condition or self._next(each, "break", *("return", "exit") * bool(leaves)) for each in again)

    def _was_killed(self, command: Command) -> bool:
        if not command.job or command.ended is None or command.status not in (None, *_KILLED):
            return False
        return any(each.started < command.ended for each in self._next(command, "kill", "pkill", "killall"))

    def _next(self, command: Command, *names: str) -> list[Command]:
        return [each for each in self._commands if each.started > command.started and each.program.name in names]

    def _succeeded_after(self, command: Command) -> list[Command]:
        return [each for each in self._succeeded if each.started > (command.ended or 0) and not each.job]


def _is_one_source(group: frozenset[Command]) -> bool:
    """True for one command, and for leftover processes, such as a launcher and its ranks."""
    return len(group) == 1 or all(not each.line and each.program.kind != "printer" for each in group)


def describe(command: Command, name: str) -> str:
    text = " ".join(" | ".join(command.parts).split())
    text = f"`{text}`" if len(text) <= 100 else f"`{text[:100]}...`"
    return f"{text} (line {command.line} of {name})" if command.line else text
