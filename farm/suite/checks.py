"""Validates a `checks` mapping."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from farm.checks.asserts import AssertSettings
from farm.checks.registry import find_check, parse_settings
from farm.suite.document import Mistake, Place, parse_document
from farm.suite.validation import mistake_of
from farm.util.errors import InputError
from farm.util.text import decode_text

_SWITCHES = {"true": True, "yes": True, "on": True, "null": True, "~": True, "false": False, "no": False, "off": False}


def read_checks(written: dict[str, Any], place: Place, folder: Path, sources: dict[str, str]) -> dict[str, Any]:
    """The mapping with real booleans. Adds the files of the user's own checks to `sources`."""
    checks = {}
    for name, value in written.items():
        checks[name] = _SWITCHES.get(value.lower(), value) if isinstance(value, str) else value
        try:
            path = name.rpartition(":")[0]
            if path and path not in sources and (folder / path).is_file():
                sources[path] = decode_text((folder / path).read_bytes(), path)
            check = find_check(name, sources)
            if checks[name] is not False:
                settings = parse_settings(check, checks[name])
                if isinstance(settings, AssertSettings):
                    checks[name] = settings.expressions
        except InputError as error:
            raise Mistake((*place, name), str(error)) from None
        except ValidationError as error:
            raise mistake_of(error, check.settings_model, (*place, name)) from None
    return checks


def parse_checks(text: str, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """`--checks`: the mapping, and the sources of the user's own checks."""
    document = parse_document(text, "--checks")
    sources: dict[str, str] = {}
    try:
        if not isinstance(document.data or {}, dict):
            raise Mistake((), "expected a mapping, such as '{grad_sync: {every: 2}}'")
        return read_checks(document.data or {}, (), folder, sources), sources
    except Mistake as mistake:
        raise InputError(document.describe(mistake.place, mistake.message)) from None
