"""Reads as much of a bash script's text as is needed to tell what a command is, and what surrounds it."""

import os
import re
from functools import cache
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


class Program(NamedTuple):
    kind: Kind
    name: str
    """The script or executable, which is the same for two runs with different options."""


class Surroundings(NamedTuple):
    """The text on either side of a command, as far as the nearest `;` or line break."""

    before: str
    after: str


def has_several_commands(script: str) -> bool:
    """False if the script's exit status tells the whole story, as it does for `a`, `a && b` and `a | b`."""
    return bool(re.search(r"[;\n]|(?<![&>|])&(?![&>])", script.replace("\\\n", " ").strip()))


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

    def handles_failure(self, command: str, following: str) -> bool:
        """True if the script expects that the command may fail. `following` is the command that ran next."""
        tested = [
            "||" in each.after or bool(re.search(r"(?:^|[\s({])(?:if|elif|while|until|!)(?:\s|$)", each.before))
            for each in self.find(command)
        ]
        fallback = [bool(re.search(r"(\|\||\belse)[\s{(]*$", each.before)) for each in self.find(following)]
        if (any(tested) and (all(tested) or any(fallback))) or (fallback and all(fallback)):
            return True
        test = r"(?:\[|\(\(|\btest\b|\bcase\b)[^;\n]*"
        if saved := re.search(r"(\w+)=\"?\$(?:\?|\{PIPESTATUS)", following):
            return bool(re.search(rf"{test}\b{saved[1]}\b", self.text))
        return bool(re.match(rf"{test}(?:\$\?|PIPESTATUS)", following))
