"""Validates data with pydantic, and rewords its errors as plain messages that name the key."""

import difflib
import re
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from farm.suite.document import KeyPath, SuiteError
from farm.util.errors import did_you_mean

ModelT = TypeVar("ModelT", bound=BaseModel)


def validate(model: type[ModelT], data: Any, key_path: KeyPath, keys_of: type[BaseModel] | None = None) -> ModelT:
    """`keys_of` is the model whose keys are suggested for a misspelt one, if that is not `model`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise to_suite_error(error, keys_of or model, key_path) from None


def to_suite_error(error: ValidationError, model: type[BaseModel], key_path: KeyPath) -> SuiteError:
    # A misspelt key also shows as a missing one; the misspelling is the cause.
    first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    inner = tuple(part for part in first["loc"] if part != "[key]")
    message = first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        keys = _keys_at(model, inner[:-1])
        nearest = difflib.get_close_matches(str(inner[-1]), keys, n=1, cutoff=0.6)
        message = "unknown key; " + (f"did you mean {nearest[0]!r}?" if nearest else _choices(keys))
    elif first["type"] == "missing":
        message = "this key is required"
    elif first["type"] in ("model_type", "dict_type"):
        message = f"expected keys with values, not {_shown(first['input'])}"
    elif first["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", message)
        message = f"expected one of {', '.join(choices)}, not {_shown(first['input'])}"
        message += did_you_mean(str(first["input"]), choices)
    elif first["type"] != "value_error":
        message = message.replace("Input should be", "expected").partition(", unable")[0]
        message += f", not {_shown(first['input'])}"
    return SuiteError((*key_path, *inner), message)


def _choices(keys: list[str]) -> str:
    return f"the keys here are {', '.join(sorted(keys))}" if keys else "this takes no settings"


def _shown(value: Any) -> str:
    if value in (None, {}, []):
        return "nothing"
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return repr(value)[:80]


def _keys_at(model: type[BaseModel], key_path: KeyPath) -> list[str]:
    for part in key_path:
        if part in model.model_fields:
            model = _model_in(model.model_fields[str(part)].annotation) or model
    return list(model.model_fields)


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
