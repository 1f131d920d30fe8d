"""Fits the advice in a message to the way in which the farm was called.

Messages name a setting as a suite has it, in backticks, and an option of a command by its flag. `reword` turns
`series: {loss: NAME}` into `--series loss=NAME` for `farm check`, and into `series={"loss": "NAME"}` for a program.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Literal

from farm.util.errors import FarmError

Caller = Literal["suite", "watch", "check", "python"]
"""`python` is `farm.api.check`. Every command that reads a suite is `suite`."""

_SHARED_KEYS = ("steps", "profile", "series", "patterns", "checks")
_KEYS = {
    "watch": (*_SHARED_KEYS, "exit_after", "timeout", "stall", "seed"),
    "check": (*_SHARED_KEYS, "from_step", "kind"),
    "python": (*_SHARED_KEYS, "from_step", "kind"),
}
_OTHER_KEYS = ("startup", "stall", "outputs", "checkpoint", "from_step", "exit_after", "seed")
_SETTING = re.compile(r"(the stage's )?`([a-z_]+)(?:: ([^`]+))?`( key)?")
_ARGUMENTS = {"--assert": "asserts", "--pattern": "patterns", "--no-record": "record=False", "-k": "select"} | {
    f"--{name.replace('_', '-')}": name
    for name in (
        *("address", "baseline", "checks", "cpu", "fail_fast", "from_step", "history", "kind", "num_cpus", "num_gpus"),
        *("out", "profile", "repeat", "require_baseline", "resume_of", "series", "steps", "strict"),
    )
}
_FLAG = re.compile(r"(?<![^\s(])--?[a-z][a-z-]*(?![^\s:;,)])")


def reword(message: str, caller: Caller, checks: Collection[str] = ()) -> str:
    """`checks` are the names of the checks, whose settings go under one flag."""
    if caller == "suite":
        return message
    if caller == "python":
        message = _FLAG.sub(lambda flag: f"`{_ARGUMENTS[flag[0]]}`" if flag[0] in _ARGUMENTS else flag[0], message)
    return _SETTING.sub(lambda found: _setting(found, caller, checks), message)


def _setting(found: re.Match[str], caller: Caller, checks: Collection[str]) -> str:
    key, value = found[2], found[3]
    if key in checks and value and (value.startswith(("{", "[")) or value in ("true", "false")):
        settings = f"{{{key}: {value}}}"
        return f'`checks="{settings}"`' if caller == "python" else f"`--checks '{settings}'`"
    if key not in _KEYS[caller]:
        # Only a suite can set it.
        is_key = key in _OTHER_KEYS and (key not in checks or found[4])
        return f"a suite's {found[0].removeprefix(found[1] or '')}" if is_key else found[0]
    pair = re.fullmatch(r"\{(\w+): (.+)\}", value or "")
    if caller == "python":
        literal = f'{{"{pair[1]}": "{pair[2]}"}}' if pair else value if (value or "").isdecimal() else f'"{value}"'
        return f"`{key}={literal}`" if value else f"`{key}`"
    flag = "--pattern" if key == "patterns" else f"--{key.replace('_', '-')}"
    return f"`{flag} {f'{pair[1]}={pair[2]}' if pair else value}`" if value else f"`{flag}`"


@contextmanager
def rewording_errors(caller: Caller) -> Iterator[None]:
    """Works as a decorator too."""
    try:
        yield
    except FarmError as error:
        error.args = (reword(str(error), caller),)
        raise
