"""Finds the checkpoints that a stage saved on its way, and the final one among them."""

import re
from collections.abc import Iterable
from pathlib import Path

from farm.artifacts.contents import READABLE_SUFFIXES
from farm.artifacts.orbax_folder import UNFINISHED, half_written, has_orbax_files, is_orbax

_KIND_OF_SUFFIX = {".keras": "keras", ".h5": "keras", ".hdf5": "keras", ".msgpack": "flax", ".npz": "numpy"}
_STEP_NAME = re.compile(r"^\d+(\.\D.*)?$|(?:step|epoch|ckpt|checkpoint|iter(?:ation)?|state)s?[-_=.]?(\d+)")
# Names such as model_03.keras are steps if there are several. Seeds, folds and shards are not the steps of one run.
_MODEL_NAME = re.compile(r"(model|weights?|params|save_at|cp)[-_.]\d")
_OTHER_NUMBER = re.compile(r"(seed|fold|run|trial|member|rank|process|shard|part|layer|expert|of)[-_.=]?\d")
_FINAL_NAME = re.compile(r"(?<![a-z])(final|last|latest)(?![a-z])")


def kind_of(path: Path) -> str | None:
    """Which of `job_reader.py`'s formats a checkpoint has, if any."""
    if not path.is_dir():
        return _KIND_OF_SUFFIX.get(path.suffix)
    is_keras = (path / "config.json").exists() and (path / "model.weights.h5").exists()
    return "keras" if is_keras else "orbax" if is_orbax(path) else None


def parts_of(path: Path) -> list[Path]:
    """A checkpoint itself, or the Keras and Flax files in a folder of no particular format."""
    if kind_of(path) or not path.is_dir():
        return [path]
    return [each for each in sorted(path.iterdir()) if each.is_file() and kind_of(each) in ("keras", "flax")]


def _name(path: Path) -> str:
    return path.name.partition(UNFINISHED)[0]


def number_of(path: Path) -> int | None:
    """The step or the epoch in a checkpoint's name."""
    name = re.sub(r"\.h(df)?5$", "", _name(path))
    named = _STEP_NAME.search(name)
    # The digit in gpt2_100 is a part of a word.
    numbers = re.findall(r"(?<![a-z\d])\d+", name) or re.findall(r"\d+", name)
    found = (named and named[2]) or next(iter(numbers), None)
    return int(found) if found else None


def _series_of(path: Path) -> tuple[Path, str]:
    return path.parent, re.sub(r"[\d.]*\d", "#", _name(path))


def _by_series(paths: Iterable[Path]) -> list[list[Path]]:
    groups: dict[tuple[Path, str], list[Path]] = {}
    for path in dict.fromkeys(paths):
        groups.setdefault(_series_of(path), []).append(path)
    return list(groups.values())


def _steps_in(folder: Path) -> list[Path]:
    """The numbered checkpoints in a folder. An empty one counts if it is named as the others are."""
    members = sorted(folder.iterdir()) if folder.is_dir() and not has_orbax_files(folder) else []
    numbered = [each for each in members if _STEP_NAME.search(_name(each))]
    # Keras numbers the shards of one model in the same way, and lists them in such a file.
    if not any(each.name.endswith(".weights.json") for each in members):
        bare = (each for each in members if _MODEL_NAME.search(each.name) and not _OTHER_NUMBER.search(each.name))
        groups = _by_series(each for each in bare if each not in numbered and kind_of(each))
        numbered += [each for group in groups if len(set(map(number_of, group))) > 1 for each in group]
    series = {_series_of(each) for each in numbered if kind_of(each)}
    return [each for each in numbered if _series_of(each) in series]


def _may_be_final(path: Path) -> bool:
    """Flax scripts keep other state in msgpack files too."""
    return kind_of(path) in ("orbax", "keras") or (kind_of(path) == "flax" and bool(_FINAL_NAME.search(path.name)))


def choices(matches: Iterable[Path]) -> list[Path]:
    """Takes what the suite's `checkpoint` matches, and replaces each folder of steps with those steps."""
    found = []
    for path in matches:
        steps = [each for each in _steps_in(path) if kind_of(each) != "numpy"]
        # A folder may hold a model of its own beside its steps.
        if steps and not any(each.suffix in READABLE_SUFFIXES for each in path.iterdir()):
            found += [each for each in sorted(path.iterdir()) if each in steps or _may_be_final(each)]
        else:
            found.append(path)
    return found


def beside(paths: Iterable[Path]) -> list[Path]:
    return [step for folder in sorted({path.parent for path in paths}) for step in _steps_in(folder)]


def latest(paths: list[Path]) -> Path | None:
    """Orbax writes and removes steps in the background, so their numbers give their order, and their times do not."""
    if steps := [each for each in paths if is_orbax(each)]:
        series = set(map(_series_of, steps))
        steps = [each for each in paths if _series_of(each) in series]
        return max(steps, key=lambda each: (bool(_FINAL_NAME.search(each.name)), number_of(each) or 0, _time(each)))
    return max(paths, key=lambda each: (_time(each), number_of(each) or 0), default=None)


def _time(path: Path) -> int:
    return path.stat().st_mtime_ns


def find_half_written(paths: Iterable[Path]) -> tuple[Path, str] | None:
    steps = (each for each in paths if is_orbax(each))
    return next(((each, evidence) for each in steps if (evidence := half_written(each))), None)


def longest_series(paths: Iterable[Path], final: Path | None) -> list[Path]:
    """The checkpoints that differ only in their number, in order. The final one's series wins if it has two."""
    numbered = (each for each in paths if number_of(each) is not None)
    groups = _by_series(
        each for each in numbered if _STEP_NAME.search(each.name) or not _OTHER_NUMBER.search(each.name)
    )
    series = max(groups, key=lambda group: (final in group and len(group) > 1, len(group)), default=[])
    return sorted(series, key=lambda each: number_of(each) or 0)
