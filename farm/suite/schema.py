"""The suite's JSON Schema, for editors."""

from typing import Any

from farm.checks.registry import builtin_checks
from farm.suite.model import Suite

_PLACEHOLDER = {"type": "string", "pattern": r"\$\{\{"}


def suite_schema() -> dict[str, Any]:
    schema = Suite.model_json_schema()
    definitions = schema["$defs"]
    checks = {}
    for name, check in builtin_checks().items():
        settings = check.settings_model.model_json_schema()
        definitions |= settings.pop("$defs", {})
        short_forms = [{"type": ["array", "string"]}] if check.list_setting else []
        checks[name] = {"anyOf": [{"type": ["boolean", "null"]}, _loosened(settings), *short_forms]}
    for definition in [schema, *definitions.values()]:
        _loosened(definition)
        if "checks" in definition.get("properties", ()):
            definition["properties"]["checks"] = {"$ref": "#/$defs/Checks"}
    definitions["Checks"] = {
        "type": "object",
        "properties": checks,
        "patternProperties": {":": {}},
        "additionalProperties": False,
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _loosened(section: dict[str, Any]) -> dict[str, Any]:
    """Lets every value be a `${{ }}` placeholder, and lets text be written as a number or a boolean."""
    for name, value in section.get("properties", {}).items():
        described = {key: value.pop(key) for key in ("description", "default") if key in value}
        value.pop("title", None)
        takes_text = any(each.get("type") == "string" and "enum" not in each for each in value.get("anyOf", [value]))
        other = {"type": ["number", "boolean"]} if takes_text else _PLACEHOLDER
        section["properties"][name] = {**described, "anyOf": [value, other]}
    section["patternProperties"] = {"^x-": {}}
    return section
