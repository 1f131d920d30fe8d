"""Parses YAML so that every scalar stays text, and records the line of every key for error messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from farm.suite.characters import INVISIBLE, error_hint, value_warning
from farm.util.errors import InputError
from farm.util.text import decode_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000
CHARACTERS_PER_VALUE = 100
"""Against the limits, long text counts as one more value for each so many characters."""

_LINE_BREAK = re.compile(r"\r\n?|\n")

KeyPath = tuple[str | int, ...]
"""The keys and list indexes that lead to a value, such as ("jobs", 0, "name")."""


class SuiteError(Exception):
    """An error at one key of a document. `Document.locate_errors` adds the file and the line."""

    def __init__(self, key_path: KeyPath, message: str) -> None:
        super().__init__(message)
        self.key_path, self.message = key_path, message


@dataclass
class Document:
    name: str
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    source: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def _line_of(self, key_path: KeyPath) -> int:
        while key_path and key_path not in self.lines:
            key_path = key_path[:-1]
        return self.lines.get(key_path, 1)

    def describe(self, key_path: KeyPath, message: str) -> str:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key_path).lstrip(".")
        return f"{self.name}:{self._line_of(key_path)}: " + (f"{key}: " if key else "") + message

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        try:
            yield
        except SuiteError as error:
            hint = error_hint(self.source, self._line_of(error.key_path))
            raise InputError(self.describe(error.key_path, error.message + hint)) from None


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes; use a matrix to shorten it")
    return parse_document(decode_text(data).replace("\0", ""), str(path))


def parse_document(text: str, name: str) -> Document:
    document = Document(name, source=_LINE_BREAK.split(text))
    # The YAML scanner is slow, most of all over open brackets, so what is plainly too much is refused before it.
    for number, line in enumerate(document.source, 1):
        if "[" * (MAX_DEPTH + 1) in line.replace(" ", "").replace("{", "["):
            raise InputError(f"{name}:{number}: nested deeper than the limit of {MAX_DEPTH} levels")
    if max(text.count(","), 2 * text.count(": ") + text.count("- ")) > MAX_VALUES:
        raise InputError(f"{name} has more than the limit of {MAX_VALUES:,} values")
    try:
        with document.locate_errors():
            root = YAML(typ="base", pure=True).compose(text)
            document.data = None if root is None else _Builder(document).build(root, ())
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = _hint("".join(document.source[mark.line : mark.line + 1])) + error_hint(document.source, mark.line + 1)
        raise InputError(f"{name}:{mark.line + 1}: not valid YAML: {problem}{hint}") from None
    except ReaderError as error:
        number = len(_LINE_BREAK.findall(text, 0, error.position)) + 1
        raise InputError(f"{name}:{number}: it has the control character U+{error.character:04X}; delete it") from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{name}: nested deeper than the limit of {MAX_DEPTH} levels") from None
    return document


def _hint(line: str) -> str:
    if "\t" in line:
        return " (indent with spaces, not tabs)"
    if line.startswith("```"):
        return " (delete the Markdown fence around the suite)"
    if "${{" in line:
        return ' (inside {...} or [...], write "${{ ... }}" in quotes)'
    return " (a value that holds ': ' needs quotes)" if line.count(": ") > 1 else ""


class _Builder:
    """Turns YAML nodes into dicts, lists and text. It refuses aliases that loop or expand without bound."""

    def __init__(self, document: Document) -> None:
        self._document, self._lines = document, document.lines
        self._ancestors: set[int] = set()
        self._values = 0

    def build(self, node: Node, key_path: KeyPath) -> Any:
        self._lines.setdefault(key_path, node.start_mark.line + 1)
        self._count(key_path)
        if isinstance(node, ScalarNode):
            text = self._text(node, key_path)
            return text if text or node.style else None
        if id(node) in self._ancestors:
            raise SuiteError(key_path, "this alias refers to a value that contains it")
        if len(key_path) >= MAX_DEPTH:
            raise SuiteError(key_path[:4], f"nested deeper than the limit of {MAX_DEPTH} levels")
        self._ancestors.add(id(node))
        built: Any
        if isinstance(node, SequenceNode):
            built = [self.build(item, (*key_path, index)) for index, item in enumerate(node.value)]
        else:
            built = {}
            for key, value in self._pairs(node, key_path, ()).values():
                self._lines[(*key_path, key.value)] = key.start_mark.line + 1
                built[key.value] = self.build(value, (*key_path, key.value))
        self._ancestors.remove(id(node))
        return built

    def _text(self, node: ScalarNode, key_path: KeyPath) -> str:
        self._count(key_path, len(node.value) // CHARACTERS_PER_VALUE)
        text: str = node.value
        if text.isascii():
            return text
        if "\ufffd" in text:
            raise SuiteError(key_path, "not UTF-8 text")
        # YAML drops plain spaces around a value, and no one means the kinds that look like them.
        text = text if node.style else text.strip(INVISIBLE + " ")
        is_command = key_path[-1:] in (("run",), ("setup",))
        if warning := value_warning(text, is_command, is_quoted=bool(node.style)):
            self._document.warnings.append(self._document.describe(key_path, warning))
        return text

    def _count(self, key_path: KeyPath, values: int = 1) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise SuiteError(
                key_path[:3], f"with its aliases written out, the file has more than {MAX_VALUES:,} values"
            )

    def _pairs(self, node: Node, key_path: KeyPath, merging: tuple[Node, ...]) -> dict[str, tuple[Node, Node]]:
        """Returns a mapping's key and value nodes, with those that it merges through `<<`."""
        if not isinstance(node, MappingNode):
            raise SuiteError(key_path, "`<<` takes a mapping, or a list of them")
        if node in merging:
            raise SuiteError(key_path, "this mapping merges itself")
        own: dict[str, tuple[Node, Node]] = {}
        sources: list[Node] = []
        for key, value in node.value:
            self._count(key_path)
            if not isinstance(key, ScalarNode):
                raise SuiteError(key_path, 'a key must be plain text (write "${{ ... }}" in quotes)')
            if key.value == "<<" and not key.style:
                sources += value.value if isinstance(value, SequenceNode) else [value]
            elif key.value in own:
                self._lines[(*key_path, key.value)] = key.start_mark.line + 1
                first = own[key.value][0].start_mark.line + 1
                raise SuiteError((*key_path, key.value), f"duplicate key; it is also on line {first}")
            else:
                own[key.value] = key, value
        self._count(key_path, len(sources))
        merged: dict[str, tuple[Node, Node]] = {}
        for source in reversed(sources):
            merged |= self._pairs(source, key_path, (*merging, node))
        return merged | own
