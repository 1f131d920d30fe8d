"""A YAML file as typed: every scalar is text, and every key knows its line."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from farm.util.errors import InputError
from farm.util.text import decode_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000

Place = tuple[str | int, ...]


class Mistake(Exception):
    """Something wrong at one place of a document."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place, self.message = place, message


@dataclass
class Document:
    name: str
    data: Any = None
    lines: dict[Place, int] = field(default_factory=dict)

    def describe(self, place: Place, message: str) -> str:
        known = place
        while known and known not in self.lines:
            known = known[:-1]
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
        return f"{self.name}:{self.lines.get(known, 1)}: " + (f"{key}: " if key else "") + message


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes; a matrix says the same in less")
    return parse_document(decode_text(data, str(path)), str(path))


def parse_document(text: str, name: str) -> Document:
    document = Document(name)
    yaml = YAML(typ="base", pure=True)
    try:
        _refuse_deep_nesting(text, name)
        root = yaml.compose(text)
        if root is not None:
            document.data = _Builder(document).build(root, ())
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{name}:{mark.line + 1}: not valid YAML: {problem}{_hint(text, mark.line)}") from None
    except YAMLError as error:
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{name}: nested deeper than the limit of {MAX_DEPTH} levels") from None
    except Mistake as mistake:
        raise InputError(document.describe(mistake.place, mistake.message)) from None
    return document


def _refuse_deep_nesting(text: str, name: str) -> None:
    # The scanner takes quadratic time over open brackets.
    for number, line in enumerate(text.splitlines(), 1):
        if "[" * (MAX_DEPTH + 1) in line:
            raise InputError(f"{name}:{number}: nested deeper than the limit of {MAX_DEPTH} levels")


def _hint(text: str, index: int) -> str:
    line = "".join(text.splitlines()[index : index + 1])
    if "\t" in line:
        return " (indent with spaces, not tabs)"
    if "${{" in line:
        return ' (inside {...} or [...], write "${{ ... }}" in quotes)'
    return " (a value that holds ': ' needs quotes)" if line.count(": ") > 1 else ""


class _Builder:
    def __init__(self, document: Document) -> None:
        self._lines = document.lines
        self._open: set[int] = set()
        self._values = 0

    def build(self, node: Node, place: Place) -> Any:
        self._lines.setdefault(place, node.start_mark.line + 1)
        self._count(place)
        if isinstance(node, ScalarNode):
            return node.value if node.value or node.style else None
        if id(node) in self._open:
            raise Mistake(place, "this alias refers to a value that contains it")
        if len(place) >= MAX_DEPTH:
            raise Mistake(place[:4], f"nested deeper than the limit of {MAX_DEPTH} levels")
        self._open.add(id(node))
        built: Any
        if isinstance(node, SequenceNode):
            built = [self.build(item, (*place, index)) for index, item in enumerate(node.value)]
        else:
            built = {}
            for key, value in self._pairs(node, place, ()).values():
                self._lines[(*place, key.value)] = key.start_mark.line + 1
                built[key.value] = self.build(value, (*place, key.value))
        self._open.remove(id(node))
        return built

    def _count(self, place: Place) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise Mistake(place[:3], f"with its aliases written out, the file has more than {MAX_VALUES:,} values")

    def _pairs(self, node: Node, place: Place, merging: tuple[Node, ...]) -> dict[str, tuple[Node, Node]]:
        if not isinstance(node, MappingNode):
            raise Mistake(place, "`<<` takes a mapping, or a list of them")
        if node in merging:
            raise Mistake(place, "this mapping merges itself")
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            self._count(place)
            if not isinstance(key, ScalarNode):
                raise Mistake(place, 'a key must be plain text (write "${{ ... }}" in quotes)')
            if key.value == "<<" and not key.style:
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    merged = self._pairs(source, place, (*merging, node)) | merged
            elif key.value in own:
                self._lines[(*place, key.value)] = key.start_mark.line + 1
                first = own[key.value][0].start_mark.line + 1
                raise Mistake((*place, key.value), f"duplicate key; it is also on line {first}")
            else:
                own[key.value] = key, value
        return merged | own
