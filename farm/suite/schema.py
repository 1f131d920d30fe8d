"""The suite's JSON Schema, for editors."""

import ast
import inspect
from itertools import pairwise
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
        for key, description in _descriptions(check.settings_model).items():
            settings["properties"][key]["description"] = description
        definitions |= settings.pop("$defs", {})
        short_forms = [{"type": ["array", "string"]}] if name == "assert" else []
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


def _descriptions(model: type) -> dict[str, str]:
    """Returns its fields' docstrings. Pydantic could read them, but only at import, which slows every command."""
    (definition,) = ast.parse(inspect.getsource(model)).body
    return {
        ast.unparse(field.target): str(ast.literal_eval(text.value))
        for field, text in pairwise(getattr(definition, "body", ()))
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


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
