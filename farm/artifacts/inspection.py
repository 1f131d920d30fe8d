"""Inspects the checkpoint and the outputs that a stage should have written."""

import glob
import shutil
from collections.abc import Callable
from pathlib import Path

from farm.artifacts import saves
from farm.artifacts.checkpoints import read_checkpoint
from farm.artifacts.contents import Contents
from farm.artifacts.outputs import read_output, summarise
from farm.artifacts.snapshots import JobReader, compare_snapshots, describe, worth_reading
from farm.artifacts.tensors import Damaged, Tensor, compare, is_finite
from farm.checks.base import ArtifactRequest
from farm.checks.registry import choose_checks
from farm.events import Event
from farm.events.artifacts import Checkpoint, Difference, Output, Snapshot
from farm.model.context import Context
from farm.util.cleanup import temporary_folder

_MAX_FILES = 64
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.", "_forward_module.")
_STALE = "was there before the stage began, and has not changed"


def _version(path: Path) -> object:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [(each, (status := each.stat()).st_ino, status.st_ctime_ns) for each in files if each.is_file()]


class Inspection:
    """Create this before the command starts, so that it can tell new files from those that were already there."""

    def __init__(
        self, context: Context, resolve: Callable[[str], Path], as_glob: Callable[[str], str], ranks: int
    ) -> None:
        self._stage, self._resolve, self._as_glob, self._ranks = context.stage, resolve, as_glob, ranks
        requests = [each.check.artifact_request(each.settings) for each in choose_checks(context).values()]
        # Every check gets the same events, so the first request for each kind of file is the one that is read.
        self._requests = {request.what: request for request in reversed(requests) if request}
        paths = [path for name in self._stage.outputs for path in self._files(name)]
        if self._stage.checkpoint and self._stage.kind != "infer":
            paths += self._saves(self._stage.checkpoint)
        self._before = {path: _version(path) for path in paths}
        self.checkpoint: Path | None = None
        """The stage's final checkpoint, once `inspect` has found it."""
        self._snapshots: dict[Path, Snapshot] = {}
        self._numbers: list[int] = []

    def _glob(self, pattern: str) -> list[Path]:
        return [path for path in map(Path, glob.glob(self._as_glob(pattern))) if path.exists()]

    def _newest(self, pattern: str) -> Path:
        found = saves.choices(self._glob(pattern))
        return saves.latest([each for each in found if not self._is_stale(each)] or found) or self._resolve(pattern)

    def _saves(self, pattern: str) -> list[Path]:
        """All that may be the final checkpoint, and the numbered checkpoints beside those."""
        found = saves.choices(self._glob(pattern))
        return list(dict.fromkeys([*found, *saves.beside(found or [self._resolve(pattern)])]))

    def _files(self, pattern: str) -> list[Path]:
        found = sorted(self._glob(pattern))
        files = [each for path in found for each in (sorted(path.rglob("*")) if path.is_dir() else [path])]
        return [each for each in files if each.is_file()][:_MAX_FILES]

    def _is_stale(self, path: Path) -> bool:
        return self._before.get(path) == _version(path)

    def inspect(self, repeat: Callable[[], str], reader: JobReader | None = None) -> list[Event]:
        """`repeat` runs the command again, and returns what went wrong or an empty string."""
        self.checkpoint = self._newest(self._stage.checkpoint) if self._stage.checkpoint else None
        events = self._read_saves(reader) if reader and self._stage.trains else []
        checkpoint, inference = self._requests.get("checkpoint"), self._requests.get("outputs")
        if checkpoint and self.checkpoint:
            events += self._checkpoint(self.checkpoint, checkpoint, reader)
        if inference:
            for index, name in enumerate(self._stage.outputs):
                events += self._output(name, inference.references[index : index + 1], inference.tolerance)
            if inference.repeat and not any(isinstance(each, Output) and each.problem for each in events):
                events += self._repeat(repeat, inference.tolerance)
        return events

    def _new_saves(self) -> list[Path]:
        pattern = self._stage.checkpoint
        return [each for each in self._saves(pattern) if not self._is_stale(each)] if pattern else []

    def _read_saves(self, reader: JobReader) -> list[Event]:
        """Summarises a few of the stage's checkpoints, for `weights` and `resume`."""
        seen = reader.saved
        found = [each for each in (*self._new_saves(), *seen) if each.exists() and reader.can_read(each)]
        found = [each for each in found if not saves.find_half_written([each])]
        final = self.checkpoint if self.checkpoint in found else saves.latest(found[-1:])
        series = saves.longest_series(found, final)
        self._numbers = [saves.number_of(each) or 0 for each in saves.longest_series([*found, *seen], final)]
        self._snapshots = reader.read([*worth_reading(series, self._stage.resumed_at), *filter(None, [final])])
        if final:
            self._snapshots[final].is_final = "best" not in final.name
        return list(self._snapshots.values())

    def _checkpoint(self, path: Path, request: ArtifactRequest, reader: JobReader | None) -> list[Event]:
        event = Checkpoint(path=str(path))
        if unfinished := saves.find_half_written(self._new_saves()):
            return [Checkpoint(path=str(unfinished[0]), problem=f"is half-written ({unfinished[1]})")]
        if not path.exists() or self._is_stale(path):
            event.problem, event.absent = _STALE if path.exists() else "does not exist", True
            return [event]
        try:
            contents = read_checkpoint(path, self._ranks)
        except Damaged as damage:
            event.problem = str(damage)
            return [event]
        weights = contents.weights
        event.tensors, event.step = len(weights), contents.step
        event.unchecked = contents.unchecked
        event.empty = [name for name, each in weights.items() if not each.size and "_extra_state" not in name]
        event.non_finite = [
            name
            for name, tensor in (weights | contents.others).items()
            if not is_finite(tensor, allow_minus_infinity="mask" in name)
        ]
        source = request.references[0] if request.references else self._stage.source_checkpoint
        original = self._newest(source) if source else None
        if reader and contents.opaque:
            parts = saves.parts_of(path)
            self._snapshots |= reader.read(each for each in (*parts, original) if each and each not in self._snapshots)
            for snapshot in filter(None, map(self._snapshots.get, parts)):
                describe(snapshot, event, self._numbers)
            if damaged := next((each for each in self._snapshots.values() if each.damaged), None):
                return [Checkpoint(path=damaged.path, problem=f"is damaged or cut short ({damaged.damaged})")]
        if not original:
            return [event]
        difference = Difference(of="checkpoint", against=str(original))
        both = self._snapshots.get(path), self._snapshots.get(original)
        if both[0] and both[1] and compare_snapshots(both[0], both[1], request.tolerance, difference):
            return [event, difference]
        return [event, self._compare_with_source(contents, original, request.tolerance)]

    def _compare_with_source(self, converted: Contents, source: Path, tolerance: float) -> Difference:
        difference = Difference(of="checkpoint", against=str(source))
        try:
            contents = read_checkpoint(source)
        except Damaged as damage:
            difference.problem = f"the source {damage}"
            return difference
        if converted.opaque or contents.opaque:
            which = "the converted checkpoint" if converted.opaque else "the source"
            difference.skipped = f"{which} is in a format whose weights the farm cannot compare"
            return difference
        weights, expected = converted.weights, contents.weights
        # A converter may remove the prefix that a wrapper such as DDP adds.
        while weights.keys().isdisjoint(expected) and (
            prefix := next(
                (each for each in _WRAPPER_PREFIXES if all(name.startswith(each) for name in expected)), None
            )
        ):
            expected = {name.removeprefix(prefix): tensor for name, tensor in expected.items()}
        return compare(weights, expected, tolerance, difference)

    def _output(self, name: str, references: list[str], tolerance: float) -> list[Event]:
        files = self._files(name)
        fresh = [file for file in files if not self._is_stale(file)]
        if not fresh:
            return [Output(name=name, problem=f"{self._resolve(name)} {_STALE if files else 'does not exist'}")]
        events: list[Event] = []
        for file in fresh:
            named_exactly = file == self._resolve(name)
            output = Output(name=name.rpartition("}}/")[2] + ("" if named_exactly else f":{file.name}"))
            try:
                arrays = read_output(file)
            except Damaged as damage:
                output.problem = f"{file} {damage}"
                events.append(output)
                continue
            events.append(summarise(arrays, output))
            for reference in map(self._resolve, references):
                reference = reference / file.name if reference.is_dir() else reference
                events.append(_compare_output(arrays, reference, tolerance, "reference"))
        return events

    def _repeat(self, repeat: Callable[[], str], tolerance: float) -> list[Event]:
        files = [file for name in self._stage.outputs for file in self._files(name)]
        with temporary_folder() as folder:
            # The outputs are moved away, so that a script that skips finished work must do it again.
            originals = [Path(shutil.move(file, Path(folder, f"{n}-{file.name}"))) for n, file in enumerate(files)]
            try:
                if problem := repeat():
                    return [Difference(of="repeat", against="", problem=problem)]
                pairs = zip(originals, files, strict=True)
                return [_compare_output(read_output(first), file, tolerance, "repeat") for first, file in pairs]
            finally:
                for first, file in zip(originals, files, strict=True):
                    shutil.move(first, file)


def _compare_output(arrays: dict[str, Tensor], reference: Path, tolerance: float, of: str) -> Difference:
    difference = Difference(of=of, against=str(reference))
    try:
        expected = read_output(reference)
    except Damaged as damage:
        difference.problem = f"{reference} {damage}"
        return difference
    if len(expected) == len(arrays) == 1 and "values" in (*expected, *arrays):
        expected = dict(zip(arrays, expected.values(), strict=True))
    return compare(arrays, expected, tolerance, difference)
