"""Has `job_reader.py` read checkpoints in the job's environment, and turns its answers into events."""

import json
import shlex
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from farm import channel
from farm.artifacts import job_reader
from farm.artifacts.saves import kind_of, number_of
from farm.checks.saved_state import SavedState, distance
from farm.events.artifacts import Checkpoint, Difference, Snapshot
from farm.util.errors import FarmError

_EPSILON = {"bfloat16": 2**-7, "float16": 2**-10}


@dataclass(frozen=True)
class JobReader:
    folder: Path
    """The channel's folder, which the job sees at the same path."""
    run: Callable[[str], str]
    """Runs a script as the stage's command is run, and returns what went wrong or an empty string."""

    def _notes(self, key: str) -> list[str]:
        """What the probe noted for this reader."""
        with suppress(FileNotFoundError):
            lines = (self.folder / channel.SAVES_FILE).read_text().split("\n")[:-1]
            return [note[key] for note in map(json.loads, lines) if key in note]
        return []

    @property
    def saved(self) -> list[Path]:
        """The checkpoints that the probe saw Orbax or Keras write, of which some may be gone by now."""
        return [Path(each) for each in self._notes("saved")]

    def can_read(self, path: Path) -> bool:
        # Only from a JAX script is an .npz known to hold what trains.
        return kind_of(path) is not None and (kind_of(path) != "numpy" or bool(self._notes("python")))

    def read(self, paths: Iterable[Path]) -> dict[Path, Snapshot]:
        paths = [each for each in dict.fromkeys(paths) if self.can_read(each)]
        if not paths:
            return {}
        request, answer = self.folder / "request.json", self.folder / "answer.json"
        request.write_text(json.dumps([(str(each.absolute()), kind_of(each)) for each in paths]))
        # The command may have chosen an interpreter of its own, as `uv run` does.
        python = next(reversed(self._notes("python")), "python")
        command = shlex.join([python, str(shutil.copy(job_reader.__file__, self.folder)), str(request)])
        # An image may have no Python.
        answer.write_text(json.dumps([{"missing": "python"}] * len(paths)))
        if problem := self.run(f"if command -v {shlex.quote(python)} >/dev/null; then exec {command}; fi"):
            raise FarmError(f"the checkpoint {paths[-1]} could not be read: {problem}")
        answers = json.loads(answer.read_bytes())
        return {
            path: Snapshot(path=str(path), format=kind_of(path) or "", number=number_of(path), **fields)
            for path, fields in zip(paths, answers, strict=True)
        }


def worth_reading(series: list[Path], resumed_at: Iterable[int]) -> list[Path]:
    """The first and the last, and the first that each resumed run would save too."""
    chosen = series[:1] + series[-1:]
    for step in resumed_at:
        chosen += [each for each in series if (number_of(each) or 0) > step][:1]
    return [each for each in series if each in chosen]


def describe(snapshot: Snapshot, event: Checkpoint, numbers: list[int]) -> None:
    """Adds what the arrays of a checkpoint, or of a file in it, show. `numbers` are those of all in its series."""
    file = "" if snapshot.path == event.path else Path(snapshot.path).name
    own = [each for each in event.unchecked if not file or each.startswith(f"{file} (")]
    if snapshot.missing:
        since = f", since the job's environment lacks {snapshot.missing}"
        event.unchecked = [each + since * (each in own) for each in event.unchecked]
    if not snapshot.arrays:
        return
    state, prefix = SavedState(snapshot), file and f"{file}:"
    event.unchecked = [each for each in event.unchecked if each not in own]
    event.tensors += len(snapshot.arrays) - len(state.optimizer)
    if not event.tensors and not file:
        event.problem = "holds no weights"
    event.empty += [prefix + name for name, each in state.weights.items() if 0 in each["shape"]]
    for name, array in snapshot.arrays.items():
        # A best score so far may be infinite, and a metric's mean may be of nothing.
        if set(array["non_finite"]) - ({"-inf"} if "mask" in name else set()) and (array["shape"] or "params" in name):
            event.non_finite.append(prefix + name)
    # A manager with `best_fn` saves each step with its metrics, and removes the last one too unless it is of the best.
    is_best = max(numbers, default=0) > (snapshot.number or 0) and Path(snapshot.path, "metrics").is_dir()
    if snapshot.format == "orbax" and not is_best:
        # Numbers that rise by one may count epochs.
        counts_steps = "step" in Path(snapshot.path).name or (len(numbers) > 1 and numbers[-1] - numbers[-2] > 1)
        known = [each for each in (state.step, snapshot.number) if each is not None]
        event.step = max(known) if state.step is not None or (known and counts_steps) else None


def compare_snapshots(converted: Snapshot, source: Snapshot, tolerance: float, difference: Difference) -> bool:
    """Fills in `difference`. Returns False if the two have no names in common, as after a change of framework."""
    found, expected = (
        {name.replace("params.", ""): array for name, array in SavedState(each).weights.items()}
        for each in (converted, source)
    )
    if found.keys().isdisjoint(expected):
        return False
    # A converter may drop a whole further tree, such as a moving average.
    dropped = set(SavedState(source).copies) - set(SavedState(converted).copies)
    dropped = {name.replace("params.", "") for name in dropped}
    difference.missing = [name for name in expected if name not in found and name not in dropped]
    difference.extra = [name for name in found if name not in expected]
    for name in (each for each in expected if each in found):
        now, then = found[name], expected[name]
        difference.compared += 1
        allowed = tolerance + (_EPSILON.get(now["dtype"], 2**-23) if now["dtype"] != then["dtype"] else 0)
        if now["shape"] != then["shape"]:
            difference.unequal[name] = f"has shape {now['shape']}, not {then['shape']}"
        elif now["digest"] != then["digest"] and (not allowed or distance([(now, then)]) > allowed):
            difference.unequal[name] = "has other values"
    return True
