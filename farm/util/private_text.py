"""Hides local paths, URLs and what looks like a secret, in data that is to leave the machine."""

import hashlib
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from farm.util.masking import MASK

_SECRET_WORD = r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|auth|authorization|webhook|(?:api|[a-z][_-])key)"
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}$", re.IGNORECASE)
_SECRET = re.compile(
    rf"(?:(?i:{_SECRET_WORD}['\"]?\s*=|--[\w-]*{_SECRET_WORD} |\bbearer )"
    r"|\b(?:hf_|sk-|gh[opsu]_|github_pat_|xox[a-z]-|AKIA|eyJ)[\w-]{16}|-----BEGIN|(?<=://)[^/\s]*[@?]|(?<=\?)\w+=).*",
    re.DOTALL,
)
# A path may hold spaces, so nothing says where it ends, and the rest of the text goes with it.
_PATH = re.compile(
    r"""(?:(?<![^\s=:,;'"`(\[{<>@|_/])(?:~[\w.-]*|\.\.|-[A-Za-z])?/(?!\s|$)"""
    r"|/(?:home|Users|root|tmp|mnt|srv|scratch|opt|var|usr)/).*",
    re.DOTALL,
)
# A parameter may be called `cls_token`, and its dtype or its place in the model is then no secret.
_OF_A_PARAMETER = re.compile(r"(torch\.)?(b?float|u?int|complex)\d\w*|\d+\.\w+")
_LEAST_SECRET = 10


def stand_in(text: str) -> str:
    """A mask by which the text can be recognised, but not read. That of a stand-in is the stand-in itself."""
    if re.fullmatch(rf"{re.escape(MASK)}[0-9a-f]{{12}}", text):
        return text
    return MASK + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


@lru_cache(maxsize=1 << 16)
def hide_text(text: str) -> str:
    """The result is the same on every machine, so a check can still find a name that was hidden."""
    return _PATH.sub(lambda path: stand_in(path[0]), _SECRET.sub(MASK, text))


def hide_value(value: Any, hide: Callable[[str], str] = hide_text) -> Any:
    """Returns a copy of JSON data with all of its text hidden, and no value under a name such as `api_key`."""
    if isinstance(value, dict):
        return {hide(name): MASK if _is_secret(name, each) else hide_value(each, hide) for name, each in value.items()}
    if isinstance(value, list):
        return [hide_value(each, hide) for each in value]
    return hide(value) if isinstance(value, str) else value


def _is_secret(name: str, value: object) -> bool:
    return isinstance(value, str) and bool(_SECRET_NAME.search(name)) and not _OF_A_PARAMETER.fullmatch(value)


def likely_secrets(env: Mapping[str, str]) -> set[str]:
    """The values of variables such as HF_TOKEN, whether or not a suite calls them secret."""
    return {value for name, value in env.items() if _SECRET_NAME.search(name) and len(value) >= _LEAST_SECRET}
