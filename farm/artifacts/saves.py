"""Finds the checkpoints that a stage saved on its way, and the final one among them."""

import re
from collections.abc import Iterable
from pathlib import Path

from farm.artifacts.contents import READABLE_SUFFIXES
from farm.artifacts.orbax_folder import UNFINISHED, half_written, has_orbax_files, is_orbax

_KIND_OF_SUFFIX = {".keras": "keras", ".h5": "keras", ".hdf5": "keras", ".msgpack": "flax", ".npz": "numpy"}
# Other numbered names, such as seed1 and seed2, belong to different runs.
_STEP_NAME = re.compile(r"^\d+(\.\D.*)?$|(?:step|epoch|ckpt|checkpoint|iter(?:ation)?|state)s?[-_=.]?(\d+)")
_FINAL_NAME = re.compile(r"(?<![a-z])(final|last|latest)(?![a-z])")


def kind_of(path: Path) -> str | None:
    """Which of `job_reader.py`'s formats a checkpoint has, if any."""
    if not path.is_dir():
        return _KIND_OF_SUFFIX.get(path.suffix)
    is_keras = (path / "config.json").exists() and (path / "model.weights.h5").exists()
    return "keras" if is_keras else "orbax" if is_orbax(path) else None


def _name(path: Path) -> str:
    return path.name.partition(UNFINISHED)[0]


def number_of(path: Path) -> int | None:
    """The step or the epoch in a checkpoint's name."""
    named = _STEP_NAME.search(_name(path))
    found = (named and named[2]) or next(iter(re.findall(r"\d+", re.sub(r"\.h(df)?5$", "", _name(path)))), None)
    return int(found) if found else None


def _series_of(path: Path) -> tuple[Path, str]:
    return path.parent, re.sub(r"[\d.]*\d", "#", _name(path))


def _steps_in(folder: Path) -> list[Path]:
    """The numbered checkpoints in a folder. An empty one counts if it is named as the others are."""
    members = sorted(folder.iterdir()) if folder.is_dir() and not has_orbax_files(folder) else []
    numbered = [each for each in members if _STEP_NAME.search(_name(each))]
    series = {_series_of(each) for each in numbered if kind_of(each)}
    return [each for each in numbered if _series_of(each) in series]


def choices(matches: Iterable[Path]) -> list[Path]:
    """Takes what the suite's `checkpoint` matches, and replaces each folder of steps with those steps."""
    found = []
    for path in matches:
        steps = [each for each in _steps_in(path) if kind_of(each) != "numpy"]
        # A folder may hold a model of its own beside its steps.
        if steps and not any(each.suffix in READABLE_SUFFIXES for each in path.iterdir()):
            found += [each for each in sorted(path.iterdir()) if each in steps or kind_of(each) in ("orbax", "keras")]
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
    groups: dict[tuple[Path, str], list[Path]] = {}
    for path in dict.fromkeys(paths):
        if number_of(path) is not None:
            groups.setdefault(_series_of(path), []).append(path)
    series = max(groups.values(), key=lambda group: (final in group and len(group) > 1, len(group)), default=[])
    return sorted(series, key=lambda each: number_of(each) or 0)
