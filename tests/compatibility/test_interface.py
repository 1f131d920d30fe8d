"""Every command, flag and suite key of release 8a870a5 is still accepted."""

import json
from pathlib import Path

import pytest

from tests.helpers.commands import farm

COMMANDS = json.loads(Path(__file__).with_name("commands.json").read_text())
SUITE_KEYS = Path(__file__).with_name("suite_keys.txt")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_all_its_flags(command):
    """The flags are parsed before --help ends the command, and their values are not yet checked."""
    done = farm(command, *COMMANDS[command].split(), "--help")
    assert done.returncode == 0, done.stderr
    assert f"farm {command}" in done.stdout


def test_help_does_not_hide_an_unknown_flag():
    assert farm("run", "--unheard-of", "--help").returncode == 2


def test_version():
    done = farm("--version")
    assert done.returncode == 0 and done.stdout[0].isdigit()


def keys_in(schema, node, path=""):
    """Yields each key that a JSON Schema allows as a dotted path, and each choice of value as `path=value`."""
    if not isinstance(node, dict):
        return
    if "$ref" in node:
        yield from keys_in(schema, schema["$defs"][node["$ref"].rpartition("/")[2]], path)
    for choice in node.get("enum", ()):
        yield f"{path}={choice}"
    for name, child in node.get("properties", {}).items():
        yield (inner := f"{path}.{name}".lstrip("."))
        yield from keys_in(schema, child, inner)
    for child in [*node.get("anyOf", ()), *map(node.get, ("items", "additionalProperties", "propertyNames"))]:
        yield from keys_in(schema, child, path)


def test_the_schema_has_every_suite_key():
    schema = json.loads(farm("schema").stdout)
    assert set(SUITE_KEYS.read_text().split()) - set(keys_in(schema, schema)) == set()
