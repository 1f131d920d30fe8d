"""Validates a `checks` mapping, from a suite or from the `--checks` option."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from farm.checks.registry import find_check, parse_settings
from farm.suite.document import KeyPath, SuiteError, parse_document
from farm.suite.validation import to_suite_error
from farm.util.errors import InputError
from farm.util.text import decode_text

_SWITCHES = {"true": True, "yes": True, "on": True, "null": True, "~": True, "false": False, "no": False, "off": False}


def read_checks(written: dict[str, Any], key_path: KeyPath, folder: Path, sources: dict[str, str]) -> dict[str, Any]:
    """Returns the mapping with its on/off words as booleans. Adds the source of the user's own checks to `sources`."""
    checks = {}
    for name, value in written.items():
        checks[name] = _SWITCHES.get(value.lower(), value) if isinstance(value, str) else value
        try:
            path = name.rpartition(":")[0]
            if path and path not in sources and (folder / path).is_file():
                sources[path] = decode_text((folder / path).read_bytes())
            check = find_check(name, sources)
            if checks[name] is not False:
                settings = parse_settings(check, checks[name])
                if check.list_setting:
                    checks[name] = getattr(settings, check.list_setting)
        except InputError as error:
            raise SuiteError((*key_path, name), str(error)) from None
        except ValidationError as error:
            raise to_suite_error(error, check.settings_model, (*key_path, name)) from None
    return checks


def parse_checks(text: str, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Parses the `--checks` option. Returns the mapping, and the source of each file of the user's own checks."""
    document = parse_document(text, "--checks")
    sources: dict[str, str] = {}
    with document.locate_errors():
        if not isinstance(document.data or {}, dict):
            raise SuiteError((), "expected a mapping, such as '{grad_sync: {every: 2}}'")
        return read_checks(document.data or {}, (), folder, sources), sources
