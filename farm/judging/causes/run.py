"""A record, read into named parts that can be matched with another run's."""

from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from farm.judging.causes.summary import Summary

Key = tuple[str, str, int]
"""What an item is, its name, and how many like it came before it in the update."""


@dataclass
class Module:
    name: str
    type: str
    parent: "Module | None"
    settings: dict[str, Any]
    built: str
    """The user's line that made it a part of its parent."""
    weights: dict[str, Summary]
    buffers: dict[str, Summary]
    frozen: list[str]
    tied: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """The main model has no name of its own, so its type stands in."""
        return self.name or self.type

    @property
    def is_loss(self) -> bool:
        return self.type.endswith(("Loss", "Criterion"))

    def full_name(self, own: str) -> str:
        return f"{self.name}.{own}" if self.name else own

    def ancestors(self) -> Iterator["Module"]:
        module = self.parent
        while module:
            yield module
            module = module.parent


@dataclass
class Item:
    """One thing that happened in an update."""

    kind: str
    """One of batch, call, loss, backward, loop, gradients and step."""
    name: str
    occurrence: int
    update: int
    fields: dict[str, Any]
    inputs: dict[str, Summary] = field(default_factory=dict)
    values: dict[str, Summary] = field(default_factory=dict)
    """A batch's fields, a call's outputs, a loss function's arguments, the gradients, or how far a step moved."""
    parent: "Item | None" = None
    """For a call, the call that made it."""

    @property
    def key(self) -> Key:
        return self.kind, self.name, self.occurrence

    @property
    def outermost(self) -> "Item":
        return self.parent.outermost if self.parent else self

    @property
    def line(self) -> str:
        return str(self.fields.get("line", ""))


@dataclass
class Update:
    number: int
    is_whole: bool
    has_detail: bool
    is_compiled: bool
    """True if torch.compile hid the calls of functions."""
    items: dict[Key, Item]

    def of_kind(self, *kinds: str) -> list[Item]:
        return [item for item in self.items.values() if item.kind in kinds]


class Run:
    def __init__(self, record: dict[str, Any], names: list[str] | None = None) -> None:
        """`names` replaces the names of the record's modules, so that a renamed module is still the same one."""
        self.record = record
        self._numbered: list[Module] = []
        for number, row in enumerate(record["modules"]):
            tensors = [
                {name: Summary.read(each) for name, each in row.get(kind, {}).items()}
                for kind in ("weights", "buffers")
            ]
            parent = None if row["parent"] is None else self._numbered[row["parent"]]
            name = names[number] if names else row["name"]
            described = name, row["type"], parent, row.get("settings", {}), row.get("built", "")
            self._numbered.append(Module(*described, tensors[0], tensors[1], row.get("frozen", [])))
        for module, row in zip(self._numbered, record["modules"], strict=True):
            module.tied = {name: self.name_of(key) for name, key in row.get("tied", {}).items()}
        self.modules = {module.name: module for module in self._numbered}
        self.owners = {module.full_name(own): module for module in self._numbered for own in module.weights}
        """Each parameter's module, by the parameter's full name."""
        self.weights = {each.full_name(own): value for each in self._numbered for own, value in each.weights.items()}
        self.trainable = {name for name, each in self.owners.items() if name.rpartition(".")[2] not in each.frozen}
        self.updates = [self._read_update(each) for each in record["updates"]]
        self.again = self._read_update(record["again"]) if "again" in record else None
        """The pass that was recorded after a finding."""

    @property
    def changed_settings(self) -> dict[str, dict[str, Any]]:
        """By module, the settings that were no longer what they had been when the run ended."""
        return {self.name_of(key): each for key, each in self.record.get("closing", {}).get("settings", {}).items()}

    def name_of(self, key: str) -> str:
        """The name of a module or a parameter, from the key that the recorder gave it."""
        number, _, own = key.partition(".")
        module = self._numbered[int(number)]
        return module.full_name(own) if own else module.name

    def with_only(self, update: Update) -> "Run":
        """This run as if that were its first update and its only one."""
        other = copy(self)
        other.updates = [update]
        return other

    def curve(self, name: str) -> dict[int, float]:
        return dict(self.record["curves"][name])

    def code_of(self, module: Module) -> dict[str, list[Any]]:
        """By function, where it begins, its last line and its digest. torch's own modules have none."""
        return dict(self.record["code"].get(module.type, {}))

    def code_of_loader(self) -> dict[str, list[Any]]:
        return next((each.fields["code"] for each in self.updates[0].of_kind("batch") if "code" in each.fields), {})

    def _read_update(self, written: dict[str, Any]) -> Update:
        table = [Summary.read(each) for each in written["tensors"]]
        update = Update(written["number"], written["whole"], written["detail"], written["compiled"], {})
        counts: Counter[tuple[str, str]] = Counter()
        orphans: list[Item] = []
        for fields in written["timeline"]:
            kind = fields["is"]
            name = self.name_of(str(fields["module"])) if kind == "call" else str(fields.get("name", ""))
            item = Item(kind, name, counts[kind, name], update.number, fields)
            counts[kind, name] += 1
            item.inputs = {key: table[place] for key, place in fields.get("in", {}).items()}
            places = fields.get("out") or fields.get("moves") or fields.get("tensors", {})
            by_parameter = kind in ("gradients", "step")
            item.values = {self.name_of(key) if by_parameter else key: table[place] for key, place in places.items()}
            # Calls are listed as they end, so a call's parts come just before it.
            while kind == "call" and orphans and orphans[-1].fields["depth"] > fields["depth"]:
                orphans.pop().parent = item
            orphans += [item] * (kind == "call")
            update.items[item.key] = item
        return update
