"""Follows a script of several commands as it runs: how each command ended, what it printed, and which gave steps."""

import os
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from farm.runner.crashes import crashed_programs, final_error
from farm.runner.output import Pipe
from farm.runner.shell_syntax import Program, Source, nested_script, path_for, program_of, read_script
from farm.util.cleanup import temporary_folder

# Output that passes through `tee` arrives a moment after its program has ended.
_OUTPUT_DELAY = 0.25
_CLOSED_PIPE = 128 + signal.SIGPIPE


@dataclass(eq=False)
class Command:
    """One run of a simple command or of a pipeline."""

    parts: list[str]
    line: int
    shell: int
    output_from: int
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    status: int | None = None
    """None if it is still running, or if bash did not tell."""
    output: bytes = b""
    """The end of what the script printed while it ran. It is kept for failures and for shell scripts."""
    job: int | None = None
    """The process id of the background job that it is, or is part of."""
    following: str = ""
    """The command that its shell ran next."""
    left_running: bool = False
    file: str = ""
    """The name of the nested script in which it is written."""
    script: str = ""
    """The text of the shell script that it runs."""
    nested: "ScriptTrace | None" = None
    """The commands of that script, if bash ran it."""
    closed_pipe: bool = False
    """True if its status was only that of a feeder, such as `cat`, whose reader had finished."""
    steps_while_alive: int = 0
    steps_after_death: int = 0
    """For a background job, how often steps arrived between its death and the script's next command."""

    @property
    def program(self) -> Program:
        programs = [program_of(part) for part in self.parts]
        ranked = (each for kind in ("script", "program", "probe") for each in programs if each.kind == kind)
        return next(ranked, programs[0])

    @property
    def is_program(self) -> bool:
        return self.program.kind in ("script", "program")

    @property
    def shows_own_traceback(self) -> bool:
        """A traceback may overtake the steps that are still in a pipeline, and so not be the last of its output."""
        is_overtaking = len(self.parts) > 1 and "2>&1" not in self.parts[0]
        return is_overtaking and Path(self.program.name).name in (Path(f).name for f in crashed_programs(self.output))


class ScriptTrace:
    """The commands of one bash script."""

    def __init__(self, script: str, file: str = "") -> None:
        self.source, self._file = Source(script), file
        self.commands: list[Command] = []
        self.step_sources: set[frozenset[Command]] = set()
        """Each set of commands that was running when a step or a metric arrived."""
        self.numbered: dict[str, Command] = {}
        """The commands by the number that trace.sh gives them, which a nested script names as its caller."""
        self._running: list[Command] = []
        self._current: dict[int, Command] = {}
        self._parents: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._jobs: dict[int, Command | None] = {0: None}
        self._last_program: Command | None = None

    def _note_steps(self) -> None:
        sources = {each for each in self._running if each.program.kind not in ("syntax", "silent")}
        last = self._last_program
        if last and time.monotonic() < (last.ended or 0) + _OUTPUT_DELAY:
            sources |= {last} if all(each.started < last.started for each in sources) else set()
        self.step_sources.add(frozenset(sources))
        for command in sources:
            if command.nested:
                command.nested._note_steps()
            if command.job and _is_alive(command.job):
                command.steps_while_alive += 1
            elif command.job:
                command.steps_after_death += 1

    def ended_jobs(self) -> list[Command]:
        inner = [job for each in self._running if each.nested for job in each.nested.ended_jobs()]
        return inner + [each for each in self._running if not _is_alive(each.job or each.shell)]

    def end(self, command: Command, status: int | None, pipe: Pipe) -> None:
        command.status = status
        if command in self._running:
            self._running.remove(command)
            command.ended = time.monotonic()
            command.output = pipe.output_since(command.output_from) if status != 0 or command.script else b""
            if command.is_program and not command.job:
                self._last_program = command
            if command.nested:
                command.nested.script_ended(status, pipe)
                command.nested._read_late_output(pipe)

    def _read_late_output(self, pipe: Pipe) -> None:
        """If a nested script prints through `tee`, its last program's error may arrive after that program's end."""
        if (last := self._last_program) and last.status and not final_error(last.output).raised:
            output = pipe.output_since(last.output_from)
            last.output = output if final_error(output).raised else last.output

    def handle(self, message: str, pipe: Pipe) -> None:
        if message.startswith("job "):
            job, status = map(int, message.split()[1:])
            command = self._jobs.get(job) or self._current.get(job)
            # 127 means that bash no longer knows the job. Of an old pipeline, it knows only the last part's status.
            if command and command.status is None and status != 127:
                self.end(command, None, pipe)
                raised = final_error(command.output).raised or (job == command.job and command.shows_own_traceback)
                is_known = status or len(command.parts) == 1 or not raised
                self.end(command, status if is_known else None, pipe)
            return
        _, *numbers, statuses, text = message.replace("\r", "\n").split(" ", 8)
        shell, parent, count, status, job, line = map(int, numbers)
        is_subshell = shell not in self._parents
        self._parents.setdefault(shell, parent)
        # A subshell inherits `$?`, which is of use only if its parent has not moved on in the meantime.
        is_next = not is_subshell or self._counts.get(parent) == count - 1
        previous = self._current.get(parent) if is_next else None
        self._counts[shell] = count
        if job not in self._jobs:
            self._note_job(job, previous)
        if previous and status == _CLOSED_PIPE and self._only_feeders_failed(previous, statuses.split(",")[:-1]):
            previous.closed_pipe, status = True, 0
        if previous and is_subshell:
            if not self._encloses(previous, text):
                self._follow(previous, text, status, pipe)
        elif previous:
            if previous.status is None and self.source.is_piped(previous.parts[-1], text):
                previous.parts.append(text)
                self._note_script(previous, count)
                return
            self._follow(previous, text, status, pipe)
            # In a trap, bash repeats the text of the last command.
            if text == previous.parts[-1] and len(self.source.find(text)) < 2:
                return
        if not is_subshell:
            self._follow_subshells(shell, text, status, pipe)
        if text != "exit":
            self._start(command := Command([text], line, shell, pipe.size, job=self._job_of(shell), file=self._file))
            self._note_script(command, count)

    def _note_script(self, command: Command, count: int) -> None:
        self.numbered[f"{command.shell}.{count}"] = command
        if program_of(command.parts[-1]).kind not in ("syntax", "printer"):
            command.script = nested_script(command.parts[-1], _folder_of(command.shell)) or command.script

    def _only_feeders_failed(self, command: Command, statuses: list[str]) -> bool:
        """True for `cat data | train` if the trainer succeeded without reading to the end, and no `&&` was skipped."""
        if len(statuses) != len(command.parts) or any("&&" in p.after for p in self.source.find(command.parts[-1])):
            return False
        failed = [
            (program_of(part), status) for part, status in zip(command.parts, statuses, strict=True) if status != "0"
        ]
        return all(
            status == str(_CLOSED_PIPE)
            and each.kind != "script"
            and (each != command.program or not command.is_program)
            for each, status in failed
        )

    def exit_status(self, status: int) -> int:
        """The script's exit status, but 0 if it is only that of a feeder in its last line."""
        last = self.commands[-1] if self.commands else None
        is_harmless = last and last.closed_pipe and self.source.is_last(last.parts[-1])
        return 0 if status == _CLOSED_PIPE and is_harmless else status

    def _encloses(self, command: Command, text: str) -> bool:
        """True if the subshell that runs `text` belongs to the command, as a `$(...)` or as the rest of a pipeline."""
        last = command.parts[-1]
        is_substitution = text.split(" ")[0] in last.partition("(")[2] + last.partition("`")[2]
        return is_substitution or self.source.feeds_pipe(last)

    def _follow_subshells(self, shell: int, following: str, status: int, pipe: Pipe) -> None:
        """The last command of a subshell gives the subshell its status, which the parent may go on to test."""
        for child, command in list(self._current.items()):
            if child != shell == self._parents[child] and not command.job and not _is_alive(child):
                del self._current[child]
                command.following = following
                if command.status is None:
                    self.end(command, status, pipe)

    def _follow(self, command: Command, following: str, status: int, pipe: Pipe) -> None:
        if command in self._running and (not command.job or command.job == self._job_of(command.shell)):
            command.following = following
            self.end(command, status, pipe)

    def _start(self, command: Command) -> None:
        self._current[command.shell] = command
        # The commands in a function's body speak for it.
        if not self.source.is_function(command.parts[0]):
            self.commands.append(command)
            self._running.append(command)

    def _note_job(self, job: int, previous: Command | None) -> None:
        self._jobs[job] = None
        if (
            previous
            and job not in self._parents
            and previous.status is None
            and self.source.is_in_background(previous.parts[-1])
        ):
            previous.job, self._jobs[job] = job, previous
        for command in self.commands if job in self._parents else ():
            command.job = command.job or self._job_of(command.shell)

    def _job_of(self, shell: int) -> int | None:
        while shell not in self._jobs and self._parents.get(shell, shell) != shell:
            shell = self._parents[shell]
        return shell if shell in self._jobs else None

    def script_ended(self, status: int | None, pipe: Pipe) -> None:
        for command in list(self._running):
            if not command.job and self._parents.get(command.shell) == command.shell:
                self.end(command, status, pipe)
        for command in self._running:
            command.left_running = True


class Trace(ScriptTrace):
    """Reads the messages of trace.sh. The shell waits for `answer`, so that output is credited to the right command."""

    def __init__(self, script: str) -> None:
        super().__init__(script)
        self._cleanup = ExitStack()
        self._folder = self._cleanup.enter_context(temporary_folder())
        self.messages, self._answers = (self._open_fifo(name) for name in ("messages", "answers"))
        self._scripts: dict[str, ScriptTrace] = {"top": self}
        self.stopped = False
        """True once the farm has begun to end the script's processes. Nothing that happens then is evidence."""

    def _open_fifo(self, name: str) -> int:
        os.mkfifo(path := self._folder / name)
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def close(self) -> None:
        os.close(self.messages)
        os.close(self._answers)
        self._cleanup.close()

    def variables(self, env: dict[str, str]) -> dict[str, str]:
        own = {"FARM_BASH_ENV": env["BASH_ENV"]} if env.get("BASH_ENV") else {}
        return own | {"BASH_ENV": str(Path(__file__).with_name("trace.sh")), "FARM_TRACE": str(self._folder)}

    def saw_steps(self) -> None:
        if not self.stopped:
            self._note_steps()

    def end_job(self, command: Command, pipe: Pipe) -> None:
        """Ends one of `ended_jobs`, which may belong to a nested script."""
        for script in self._scripts.values():
            if command in script._running:
                script.end(command, None, pipe)

    def answer(self, pipe: Pipe) -> None:
        """Handles the waiting messages. All output so far must have been read."""
        with suppress(BlockingIOError):
            for line in os.read(self.messages, 1 << 16).decode(errors="replace").split("\n")[:-1]:
                name, _, message = line.partition(" ")
                with suppress(ValueError, LookupError):
                    if not self.stopped:
                        script = self._scripts.get(name) or self._open_nested(name, int(message.split()[1]))
                        script.handle(message, pipe)
                os.write(self._answers, b"\n")

    def _open_nested(self, name: str, shell: int) -> ScriptTrace:
        outer, _, number = name.rpartition("-")
        caller = self._scripts[outer].numbered[number]
        file, _, text = read_script(self._folder / name).partition("\n")
        if text:
            file = "the `bash -c` script"
        elif not (text := read_script(path_for(_folder_of(shell), file))):
            file, text = "the here-document", caller.parts[-1].partition("\n")[2]
        caller.nested = self._scripts[name] = ScriptTrace(text, file)
        return caller.nested

    def add_leftovers(self, pids: list[int], pipe: Pipe) -> None:
        """Adds processes that something else than the script's own `&` left behind, such as a script that it ran."""
        for pid in pids if not any(each.is_program for each in self._running) else ():
            with suppress(psutil.Error):
                text = " ".join(psutil.Process(pid).cmdline())
                command = Command([text], 0, pid, pipe.size, started=0, job=pid, left_running=True)
                self.commands.append(command)
                self._running.append(command)


def _folder_of(pid: int) -> Path:
    return Path(f"/proc/{pid}/cwd")


def _is_alive(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False
