"""Finds the checks in this folder, and picks those that a stage runs."""

import importlib
import pkgutil
from functools import cache
from typing import Any, NamedTuple

import farm.checks
from farm.checks.base import Check, Requirement, Settings, as_list
from farm.checks.custom import load_custom_check
from farm.model.context import Context
from farm.util.errors import InputError, did_you_mean


@cache
def builtin_checks() -> dict[str, type[Check[Any]]]:
    found = {}
    for entry in pkgutil.iter_modules(farm.checks.__path__):
        module = importlib.import_module(f"farm.checks.{entry.name}")
        for member in vars(module).values():
            if isinstance(member, type) and issubclass(member, Check) and "name" in vars(member):
                found[member.name] = member
    return dict(sorted(found.items(), key=lambda item: (item[1].order, item[0])))


def find_check(name: str, custom_checks: dict[str, str]) -> type[Check[Any]]:
    """Finds a built-in check by its name, or a user's check by `path.py:Class`."""
    if ":" in name:
        return load_custom_check(name, custom_checks)
    if name not in builtin_checks():
        raise InputError(f"unknown check {name!r}{did_you_mean(name, builtin_checks())}")
    return builtin_checks()[name]


def parse_settings(check: type[Check[Any]], written: Any) -> Settings:
    """Raises pydantic's ValidationError. `true` and nothing at all mean the default settings."""
    if written is None or written is True:
        written = {}
    elif check.list_setting and not isinstance(written, dict):
        written = {check.list_setting: as_list(written)}
    return check.settings_model.model_validate(written)


def needs_of(check: type[Check[Any]]) -> tuple[Requirement, ...]:
    """A user's check may use the name `needs` for something of its own, and then has the default needs."""
    return check.needs if isinstance(check.needs, tuple) else Check.needs


class ChosenCheck(NamedTuple):
    check: type[Check[Any]]
    settings: Settings
    asked: bool


def choose_checks(context: Context) -> dict[str, ChosenCheck]:
    """The checks that are on by default for the stage, with those that its `checks` key turns on or off."""
    chosen = {}
    for name in dict.fromkeys([*builtin_checks(), *context.checks]):
        written, asked = context.checks.get(name), name in context.checks
        check = find_check(name, context.custom_checks)
        if written is not False and (asked or check.on_by_default(context)):
            chosen[name] = ChosenCheck(check, parse_settings(check, written), asked)
    return chosen
