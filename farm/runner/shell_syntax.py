"""Reads as much of a bash script's text as is needed to tell what a command is, and what surrounds it."""

import os
import re
import shlex
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal["syntax", "silent", "printer", "probe", "program", "script"]
"""A `script` is a program of the user's own, or a launcher. A `printer` may show steps that another command made."""

_SYNTAX = "for select case eval return exit break continue [ [[ (("
_SILENT = """: . alias cd chmod chown cp declare disown export false kill killall ln local mkdir mv pgrep pkill read rm
rmdir set shift sleep test touch trap true ulimit umask unset wait"""
_PRINTERS = """cat cmp command cut date df diff du echo egrep env find free git grep head hostname jq less ls lscpu
nproc nvidia-smi printenv printf ps pwd rocm-smi sed seq sort tail tee top tr type uname uniq watch wc which yes"""
_LAUNCHERS = "accelerate deepspeed mpiexec mpirun pytest srun torchrun"
_INTERPRETER = re.compile(r"python[\d.]*|(ba|z)?sh|Rscript|julia|node|perl|ruby|\$\{?PY\w*\}?")
_HELPER_MODULE = re.compile(r"(pip|ensurepip|venv|http\.server|tensorboard|wandb|mlflow)\b")
# Variables, and commands that only run another one.
_PREFIX = re.compile(
    r"""(?:\w+=(?:"[^"]*"|'[^']*'|\$\([^)]*\)|\S)*\s*"""
    r"|(?:env|exec|nice|nohup|setsid|stdbuf|taskset|time|timeout|(?:uv|poetry) run)"
    r"(?:\s+(?:-\S+|[A-Z]+\b(?!=)|\d\S*))*\s+)*"
)
_QUESTION = re.compile(r"\s*(?:(?:import|from|print|assert)\b.*)?")
_COMMAND_START = r"(?:^|(?<=[;&|(){!`\n])|\b(?:if|elif|then|else|while|until|do|time)\b)\s*"
_BLOCK = re.compile(
    _COMMAND_START + r"(?:(?P<opens>(?:if|case|while|until|for|\{)(?=\s))|(?P<closes>(?:fi|esac|done)\b|\}))|[;\n]"
)
_TEST = r"(?:\[\[?\s|\(\(|test\s|case\s)[^;\n]*"
# A `!` or a keyword means something else in a test's arguments and in quotes.
_ARGUMENTS = re.compile(r"""\[\s[^]]*\]|\btest\s[^&|]*|"[^"]*"|'[^']*'""")


class Program(NamedTuple):
    kind: Kind
    name: str
    """The script or executable, which is the same for two runs with different options."""


class Surroundings(NamedTuple):
    """The text on either side of a command, as far as the nearest `;` or line break."""

    before: str
    after: str


def needs_tracing(script: str, cwd: Path) -> bool:
    """False if the script's exit status tells the whole story, as it does for `a` and `a && b`."""
    text = script.replace("\\\n", " ").strip()
    if re.search(r"[;\n]|(?<![&>|])&(?![&>])|(?<!\|)\|(?!\|)", text):
        return True
    return any(nested_script(each.strip(), cwd) is not None for each in re.split(r"&&|\|\|", text))


def nested_script(command: str, cwd: Path) -> str | None:
    """The text of the shell script that a command runs: empty if it cannot be read, and None if there is none."""
    with suppress(ValueError):
        first, *arguments = shlex.split(_PREFIX.sub("", command, count=1))
        is_shell = re.fullmatch(r"(ba|da|z)?sh|source|\.", os.path.basename(first))
        if not is_shell and "/" not in first and not first.endswith(".sh"):
            return None
        target = next((word for word in arguments if not word.startswith("-")), "") if is_shell else first
        if is_shell and any(re.fullmatch(r"-[a-z]*c", word) for word in arguments[:2]):
            return target
        text = read_script(path_for(cwd, target))
        return text if is_shell or not text or re.match(r"#!.*sh\b", text) else None
    return None


def path_for(cwd: Path, name: str) -> Path:
    """If `cwd` is a process's, under /proc, an absolute name starts at that process's root, which may be an image."""
    return cwd.with_name("root") / name.lstrip("/") if cwd.match("/proc/*/cwd") and name[:1] == "/" else cwd / name


def read_script(path: Path) -> str:
    with suppress(OSError):
        # Reading a pipe, as in `bash <(...)`, would take the text away from the shell.
        if path.is_file():
            with path.open(errors="replace") as file:
                return file.read(1 << 18)
    return ""


@cache
def program_of(command: str) -> Program:
    rest = _PREFIX.sub("", command, count=1)
    first, *arguments = [word.strip("\"'") for word in rest.split()] or [":"]
    name = os.path.basename(first)
    kinds: dict[Kind, str] = {"syntax": _SYNTAX, "silent": _SILENT, "printer": _PRINTERS}
    for kind, names in kinds.items():
        if name in names.split() or first.startswith("(("):
            return Program(kind, name)
    if not _INTERPRETER.fullmatch(name):
        return Program("script" if "/" in first or name in _LAUNCHERS.split() else "program", name)
    target = next((word for word in arguments if word in ("-c", "-") or not word.startswith("-")), "-")
    if target in ("-c", "-") or target.startswith("<<"):
        code = rest.partition(" -c ")[2] if target == "-c" else "\n".join(rest.strip().splitlines()[1:-1])
        statements = re.split(r"[;\n]", code.strip("\"' \n"))
        return Program("probe" if all(map(_QUESTION.fullmatch, statements)) else "program", rest)
    return Program("program" if _HELPER_MODULE.match(target) else "script", target)


class Source:
    def __init__(self, script: str) -> None:
        text = re.sub(r"(?m)^\s*#.*$", "", script).replace("\\\n", " ")
        self.text = re.sub(r"(\||&&)\s*\n", r"\1 ", text)
        self.find = cache(self._find)

    def _find(self, command: str) -> list[Surroundings]:
        """Every place where the command is written. Bash reports commands with its own spacing and redirections."""
        head = re.split(r"\s\d?[<>]|&>", command)[0]
        pattern = r"\s*".join(map(re.escape, "".join(head.split())))
        found = re.finditer(rf"{_COMMAND_START}({pattern})(?=[ \t]*(?:[;&|)<>#`\n]|\d[<>]|$))", self.text)
        return [
            Surroundings(
                re.split(r"[;\n]", self.text[: each.start(1)].rstrip(" \t"))[-1],
                re.split(r"[;\n]", self.text[each.end() :])[0],
            )
            for each in (found if pattern else ())
        ]

    def is_function(self, command: str) -> bool:
        name = re.escape(program_of(command).name)
        return bool(re.search(rf"\bfunction\s+{name}\s|(?<![\w.-]){name}\s*\(\)\s*[{{(]", self.text))

    def feeds_pipe(self, command: str) -> bool:
        return any(re.match(r"[^|]*\|(?!\|)", each.after) for each in self.find(command))

    def is_piped(self, first: str, second: str) -> bool:
        return self.feeds_pipe(first) and any(re.search(r"(?<!\|)\|&?$", each.before) for each in self.find(second))

    def is_in_background(self, command: str) -> bool:
        places = self.find(command)
        return not places or any(re.match(r"(?:[^&)]|[<>]&|&>)*(?<![<>])&(?![&>])", each.after) for each in places)

    def is_last(self, command: str) -> bool:
        places = self.find(command)
        return bool(places) and self.text.rstrip("; \t\n").endswith(command.split()[-1] + places[-1].after.rstrip())

    def handles_failure(self, command: str, following: str) -> bool:
        """True if the script expects that the command may fail. `following` is the command that ran next."""
        condition = re.compile(r"(?:^|[\s({])(?:if|elif|while|until|!)(?:\s|$)")
        tested = [
            "||" in each.after or bool(condition.search(_ARGUMENTS.sub("", each.before))) for each in self.find(command)
        ]
        fallback = [bool(re.search(r"(\|\||\belse)[\s{(]*$", each.before)) for each in self.find(following)]
        return (any(tested) and (all(tested) or any(fallback))) or (bool(fallback) and all(fallback))

    def status_tests(self, following: str) -> list[str]:
        """The statements that compare the status which `following` reads from `$?`, each with its branches."""
        status = r"\$(?:\?|\{PIPESTATUS)"
        if saved := re.search(rf"(\w+)=\"?{status}", following):
            status = rf"\b{saved[1]}\b"
        elif not re.match(_TEST + status, following):
            return []
        return [self._statement(each.start()) for each in re.finditer(_COMMAND_START + _TEST + status, self.text)]

    def _statement(self, start: int) -> str:
        text, depth = re.sub(r"\Aelif", "if", self.text[start:].lstrip()), 0
        for each in _BLOCK.finditer(text):
            depth += bool(each["opens"]) - bool(each["closes"])
            if depth <= 0:
                return text[: each.end()]
        return text
