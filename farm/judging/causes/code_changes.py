"""Says how a module's own code differs from the last good run's: its functions, its operators, and what it calls."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from farm.judging.causes.run import Item, Module, Run
from farm.util.text import show_names


@dataclass
class CodeChange:
    words: str = ""
    source: str = ""
    last_line: int | None = None
    is_edited: bool = False
    """True if the code itself differs, and not only what it ran."""


def code_change(module: Module, run: Run, then: Run, function: str = "forward") -> CodeChange:
    """The source is that of the function that changed, or else of `function`."""
    now = run.code_of(module)
    before = then.code_of(then.modules[module.name]) if module.name in then.modules else {}
    edited = [name for name in _edited(now, before, run, then) if (name == "__init__") == (function == "__init__")]
    if not now.get(chosen := edited[0] if edited else function):
        return CodeChange(source=module.built)
    functions = [f"{module.type}.{name}" if name in ("forward", "__init__") else name for name in edited]
    words = f"the code of {show_names(functions)} has changed" if edited else ""
    return CodeChange(words, now[chosen][0], now[chosen][1], bool(edited))


def loader_change(run: Run, then: Run) -> CodeChange:
    now, before = run.code_of_loader(), then.code_of_loader()
    if not (edited := _edited(now, before, run, then)):
        return CodeChange()
    source, last_line, _ = now[edited[0]]
    return CodeChange(f"the loader's code has changed in {show_names(edited)}", source, last_line, is_edited=True)


def _edited(now: dict[str, list[Any]], before: dict[str, list[Any]], run: Run, then: Run) -> list[str]:
    # Another Python compiles the same source to other bytecode.
    versions = {str(each.record.get("environment", {}).get("Python")).rpartition(".")[0] for each in (run, then)}
    return [name for name in now if name in before and now[name][2] != before[name][2] and len(versions) == 1]


def operator_change(item: Item, earlier: Item) -> str:
    """What a call, or the script before a backward pass, now runs that it did not, and the other way round."""
    if "operators" not in item.fields and "operators" not in earlier.fields:
        return ""
    now, then = (Counter(each.fields.get("operators", {})) for each in (item, earlier))

    def listed(counts: Counter[str]) -> str:
        return show_names((name if count == 1 else f"{name} x{count}" for name, count in counts.items()), 4)

    added, removed = listed(now - then), listed(then - now)
    if added and removed:
        return f"it runs {added} in place of {removed}"
    return f"it now also runs {added}" if added else f"it no longer runs {removed}" if removed else ""


def call_change(item: Item, earlier: Item, run: Run, then: Run) -> str:
    """Which of its parts a module no longer calls, newly calls, or calls in another order."""

    def parts(call: Item, of: Run) -> list[str]:
        calls = (each for update in of.updates if update.number == call.update for each in update.of_kind("call"))
        return [each.name for each in calls if each.parent is call]

    now, before = parts(item, run), parts(earlier, then)
    if now == before:
        return ""
    added, removed = Counter(now) - Counter(before), Counter(before) - Counter(now)
    words = [
        f"it {how} {show_names(f'`{name}`' for name in names)}"
        for how, names in (("no longer calls", removed), ("now also calls", added))
        if names
    ]
    first = next((pair for pair in zip(now, before, strict=False) if pair[0] != pair[1]), ("", ""))
    return "; ".join(words) or f"it calls `{first[0]}` where it called `{first[1]}`"
