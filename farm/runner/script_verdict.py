"""Decides which commands of a script did its real work, and so whether a failed or unfinished one is a crash.

docs/suite.md states these rules for users.
"""

import re
import signal
from pathlib import PurePath

from farm.runner.crashes import crashed_programs, final_error
from farm.runner.shell_syntax import program_of
from farm.runner.tracing import Command, ScriptTrace
from farm.util.masking import shorten

_FAULTS = {128 + signal.Signals[f"SIG{name}"] for name in ("ABRT", "BUS", "FPE", "ILL", "KILL", "SEGV")}
_KILLED = {128 + signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "KILL", "TERM")}
_TIMED_OUT = (124, 128 + signal.SIGKILL)
# Where nothing else tells the work from a chore, the first of these words in a program's name does.
_PURPOSE = re.compile(
    r"""(?<![a-z])(?:(?P<work>(?:pre)?train(?:er|ing)?|fine_?tun(?:e|ing)|sft|distill|main|stage|export|convert|merge
    |quantize|prep(?:are|rocess)?|tokenize|eval(?:uate)?|torchrun|accelerate|deepspeed|distributed)
    |check|probe|detect|has|is|info|env|version|notify|upload|sync|plot|report|clean(?:up)?|monitor|watch(?:dog)?
    |serve|server|helper|optional|lint)(?![a-z])""",
    re.VERBOSE,
)
_ERRORS_TO_FILE = re.compile(r"^(?!.*/dev/null).*(?:&>|2>+ *[^&>]|>.*2>&1)")
# A program's last steps may be read after its death, from its output and from its reports.
_LATE_READS = 2


class ScriptVerdict:
    def __init__(self, trace: ScriptTrace, needs_steps: bool, is_setup: bool, is_chore: bool = False) -> None:
        """`is_chore` is true for a nested script if some other command does the work."""
        self._source, self._commands = trace.source, trace.commands
        self._lacks_steps, self._is_setup = needs_steps and not trace.step_sources, is_setup
        groups = [group for group in trace.step_sources if group]
        self._certain = {each for group in groups if _is_one_source(group) for each in group}
        likeliest = (each for g in groups for each in g if self._likelihood(each) == max(map(self._likelihood, g)))
        self._trainers = {each for each in likeliest if each.is_program}
        self._succeeded = [each for each in self._commands if each.is_program and each.status == 0]
        self._trainers |= {each for each in self._commands if self._steps_ended_with(each)}
        self._is_chore = is_chore
        self._nested = {
            each: ScriptVerdict(each.nested, False, is_setup, not (each in self._trainers or self._is_last_work(each)))
            for each in self._commands
            if each.nested
        }

    def _steps_ended_with(self, job: Command) -> bool:
        """True if a background job died and the steps stopped, though the program credited with them ran on."""
        if not (job.status and job.steps_while_alive and job.steps_after_death <= _LATE_READS and _may_be_work(job)):
            return False
        return any(each.started < (job.ended or 0) < (each.ended or 0) for each in self._trainers)

    def _likelihood(self, command: Command) -> tuple[bool, ...]:
        """Ranks the commands that were running together when steps arrived."""
        ended = not command.left_running and not self._was_killed(command)
        return command in self._certain, ended, command.is_program, not command.job, command.program.kind == "script"

    def crashed(self, script_failed: bool) -> Command | None:
        """The first command whose failure is a crash."""
        fatal = [each for each in self._commands if self._is_fatal(each) or self._hides_crash(each)]
        first = next((each for each in fatal if self._hides_crash(each) or not self._is_deliberate(each)), None)
        if first or script_failed:
            # In `train || exit 1`, the trainer explains the script's exit status.
            last = next((each for each in reversed(fatal) if not self._succeeded_after(each)), None)
            first = next((each for each in fatal if each is first or self._left_no_output(each)), last)
        inner = self._nested[first].crashed(bool(first.status)) if first and first.nested else None
        return inner or first

    def _left_no_output(self, command: Command) -> bool:
        """True for a trainer whose failure was allowed and not made good, which explains why a later line failed."""
        if command not in self._trainers and (self._trainers or not _is_named_as_work(command)):
            return False
        later = [each for each in self._commands if each.started > command.started]
        has_fallback = program_of(command.following).kind == "script" or any(
            e.program == command.program for e in later
        )
        return not (has_fallback or self._succeeded_after(command) or self._was_stopped(command))

    def _hides_crash(self, command: Command) -> bool:
        """True if the command is a nested script in which the work died, whatever the script's own status."""
        if not (command.nested or command.script) or self._was_stopped(command):
            return False
        if command.status:
            is_allowed = self._is_deliberate(command)
        else:
            # `|| exit 1` does not allow a failure, and never learns of one that the nested script hides.
            is_allowed = any(re.search(r"\|\|(?!.*\bexit\b)", p.after) for p in self._source.find(command.parts[-1]))
        if command.nested:
            return not is_allowed and bool(self._nested[command].crashed(False))
        return not is_allowed and command.status == 0 and _shows_crash(command)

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
            notes += self._nested[command].notes(name) if command.nested else []
        return list(dict.fromkeys(notes))[:10]

    def _is_fatal(self, command: Command) -> bool:
        if command.status == 0 or command.left_running or not command.is_program:
            return False
        raised = final_error(command.output).raised
        if command.status is None:
            return (raised or command.shows_own_traceback) and command in self._trainers
        if command in self._trainers or any(each.program == command.program for each in self._trainers):
            return True
        if command.job and not (self._is_awaited(command) or self._is_main_job(command) or _is_named_as_work(command)):
            return False
        if raised or command.status in _FAULTS or (command.job and b"Traceback (most" in command.output):
            return True
        may_hide_traceback = _may_be_work(command) and bool(_ERRORS_TO_FILE.search(command.parts[0]))
        return may_hide_traceback or _is_named_as_work(command) or self._is_last_work(command)

    def _is_last_work(self, command: Command) -> bool:
        """With no steps to go by, the last of the user's own programs is the one that does the work."""
        is_last = not any(each.program.kind == "script" for each in self._succeeded_after(command))
        is_own = command.program.kind == "script" or bool(command.nested)
        return is_own and is_last and not (self._trainers or self._is_chore)

    def _is_awaited(self, job: Command) -> bool:
        """A `wait` for one job ends with that job's status, which shows whether it was this one."""
        waits = self._next(job, "wait")
        return any(
            each.status == job.status or not re.fullmatch(r'wait "?\$[\w!{}]+"?', each.parts[0]) for each in waits
        )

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
        waits = [each for each in self._next(command, "wait") if command.job and each.status == command.status]
        if self._was_stopped(command) or any(self._is_tested(command, each) for each in (command, *waits)):
            return True
        # A retry loop leaves once the same command has succeeded. A loop over settings goes on to its end.
        again = (each for each in self._succeeded_after(command) if each.parts == command.parts)
        conditions = re.findall(r"\b(?:until|while\s+!)\s+(\w+)", self._source.text)
        in_condition = any(map(self._source.is_function, conditions))
        leaves = re.search(r"(&&|\bthen)[\s{]*(exit 0|return)\b", self._source.text)
        return any(in_condition or self._next(each, "break", *("return", "exit") * bool(leaves)) for each in again)

    def _is_tested(self, command: Command, through: Command) -> bool:
        """`through` is the command whose status the script sees, which for a background job is its `wait`."""
        if self._source.handles_failure(through.parts[-1], through.following):
            return True
        tests = "\n".join(self._source.status_tests(through.following))
        if not tests or not (command in self._trainers or self._lacks_steps or _is_named_as_work(command)):
            return bool(tests)
        # A script that compares the status of its work must expect this very status, or run something in its place.
        if re.search(rf"(?:-eq|-ne|-gt|-le|=|>)\s*\"?{command.status}\b|[\s|]{command.status}\s*[|)]", tests):
            return True
        calls_function = any(map(self._source.is_function, set(re.findall(r"\w+", tests))))
        return any(
            each.program.name in tests or (calls_function and each.program == command.program)
            for each in self._succeeded_after(command)
        )

    def _was_stopped(self, command: Command) -> bool:
        timed_out = command.status in _TIMED_OUT and re.search(r"(^|\s)timeout\s", command.parts[0])
        return bool(timed_out) or self._was_killed(command)

    def _was_killed(self, command: Command) -> bool:
        if not command.job or command.ended is None or command.status not in (None, *_KILLED):
            return False
        return any(each.started < command.ended for each in self._next(command, "kill", "pkill", "killall"))

    def _next(self, command: Command, *names: str) -> list[Command]:
        return [each for each in self._commands if each.started > command.started and each.program.name in names]

    def _succeeded_after(self, command: Command) -> list[Command]:
        return [each for each in self._succeeded if each.started > (command.ended or 0) and not each.job]


def _purpose(command: Command) -> re.Match[str] | None:
    return _PURPOSE.search(PurePath(command.program.name).name.lower())


def _is_named_as_work(command: Command) -> bool:
    return command.program.kind == "script" and bool((word := _purpose(command)) and word["work"])


def _may_be_work(command: Command) -> bool:
    """A Python file of the user's own is taken for work unless its name says otherwise."""
    is_python = command.program.kind == "script" and command.program.name.endswith(".py")
    return _is_named_as_work(command) or (is_python and not _purpose(command))


def _shows_crash(command: Command) -> bool:
    """For a script that cannot be followed: true if its output ends in the traceback of a program it does not test."""
    entries = crashed_programs(command.output)
    if not entries or not final_error(command.output).raised:
        return False
    name = " -m " if "runpy" in entries[-1] else PurePath(entries[-1]).name
    lines = re.findall(rf"(?m)^[^#\n]*{re.escape(name)}.*(?:\n.*\$\?)?", command.script.replace("\\\n", " "))
    return bool(lines) and not re.search(r"\|\||\b(?:if|until|while)\s|\$\?", "\n".join(lines))


def _is_one_source(group: frozenset[Command]) -> bool:
    """True for one command, and for leftover processes, such as a launcher and its ranks."""
    return len(group) == 1 or all(not each.line and each.program.kind != "printer" for each in group)


def describe(command: Command, name: str) -> str:
    text = " ".join(" | ".join(command.parts).split())
    text = f"`{shorten(text, 100)}`"
    return f"{text} (line {command.line} of {command.file or name})" if command.line else text
