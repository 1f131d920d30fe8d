"""Reads the changes, and writes a project with one of them applied."""

import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from ruamel.yaml import YAML

HERE = Path(__file__).parent
SETS = ("development", "held_back", "harmless")
PROJECTS = ("llama", "convnet")


@dataclass(frozen=True, kw_only=True)
class Change:
    name: str
    """It begins with the name of its project."""
    file: str
    old: str
    new: str
    parts: list[str] = field(default_factory=list)
    """The parts that the first cause may have. A harmless change has none."""
    names: str = ""
    """A regular expression that the first cause's `where` and `message` must match, in either case."""
    onset: int = 1
    """About the first update that differs."""
    also: list[list[str]] = field(default_factory=list)
    """Further pairs of old and new text, for a harmless change such as a renaming."""

    @property
    def project(self):
        return self.name.partition("-")[0]

    def apply(self, text):
        for old, new in [(self.old, self.new), *self.also]:
            if text.count(old) != 1:
                raise ValueError(f"{self.name}: its old text is in {self.file} {text.count(old)} times, and not once")
            text = text.replace(old, new)
        return text

    def is_explained_by(self, cause):
        return cause.part in self.parts and bool(re.search(self.names, f"{cause.where} {cause.message}", re.I))


def read_changes(name):
    return [Change(**fields) for fields in YAML(typ="safe").load(HERE / "changes" / f"{name}.yaml")]


def installed_llama():
    """The source of transformers' Llama, with imports that work outside the package."""
    text = (Path(find_spec("transformers").origin).parent / "models/llama/modeling_llama.py").read_text()
    packages = {".": "transformers.models.llama.", "..": "transformers.models.", "...": "transformers."}
    return re.sub(r"(?m)^from (\.+)(?=\w)", lambda found: f"from {packages[found[1]]}", text)


def sources(project):
    files = {path.name: path.read_text() for path in (HERE / "projects" / project).glob("*.py")}
    return files | ({"modeling_llama.py": installed_llama()} if project == "llama" else {})


def write_project(folder, project, change=None):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in sources(project).items():
        (folder / name).write_text(change.apply(text) if change and change.file == name else text)
