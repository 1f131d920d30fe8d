"""The file in which trusted runs travel between stores. docs/baseline.md describes its format."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from farm.history.records import Damaged, pack_trace, unpack_trace
from farm.model.context import Trace
from farm.model.paths import write_atomically
from farm.model.verdict import Finding
from farm.util.errors import InputError
from farm.util.text import decode_text

KIND, FORMAT = "farm-baselines", 1
Name = Annotated[str, Field(pattern=r"^[^\x00]+$")]
Seconds = Annotated[float, Field(ge=0, lt=1e11)]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class ExportedStage(BaseModel):
    """One trusted run of one stage."""

    model_config = ConfigDict(defer_build=True)

    run: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    started: Seconds
    ended: Seconds | None
    commit: Annotated[str, Field(pattern=r"^\w*$")] | None
    dirty: bool
    suite: Name
    job: Name
    stage: Name
    baseline: Name
    """The digest of the stage's key, by which a later run finds it."""
    hardware: str
    command: str
    """Only a stand-in for the command, which is enough to tell that it has changed."""
    processes: Count
    gpus: Seconds
    seed: Count | None
    status: Literal["passed", "regressed"]
    accepted: Seconds | None
    seconds: Seconds
    last_step: Annotated[int, Field(gt=-1 << 63, lt=1 << 63)] | None
    findings: list[Finding]
    packages: dict[str, str]
    trace: Trace


_STAGES = TypeAdapter(list[ExportedStage], config=ConfigDict(defer_build=True))


def _checksum(stages: object) -> str:
    """It is taken of the values and not of the bytes, so that git or an editor may change line ends and indents."""
    return hashlib.sha256(json.dumps(stages, sort_keys=True).encode()).hexdigest()


def write_baselines(path: Path, stages: list[ExportedStage]) -> None:
    plain = _STAGES.dump_python(stages)
    header = json.dumps({"kind": KIND, "format": FORMAT, "sha256": _checksum(plain)})
    # With a line for each stage, git stores only what is new.
    lines = ",\n".join(json.dumps(each, separators=(",", ":")) for each in plain)
    try:
        if path.exists() and not (path.is_file() and _may_be_replaced(path)):
            raise InputError(f"{path} exists and is not a file of baselines; remove it, or give another name")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path.resolve(), f'{header[:-1]}, "stages": [\n{lines}\n]}}\n'.encode())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _may_be_replaced(path: Path) -> bool:
    with path.open("rb") as file:
        start = decode_text(file.read(256))
    return not start or f'"{KIND}"' in start


def read_baselines(path: Path) -> list[ExportedStage]:
    """Returns all of the file's stages, or raises InputError."""
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None

    def damaged(why: str) -> InputError:
        return InputError(f"{path} is damaged, so nothing was imported: {why}; export it again")

    data: Any = None
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        if KIND in text:
            raise damaged(f"it is cut short, or is no longer JSON ({error})") from None
    if not isinstance(data, dict) or data.get("kind") != KIND:
        raise InputError(f"{path} is {'not a file that `farm baseline export` wrote' if text else 'empty'}")
    if type(version := data.get("format")) is not int or version < 1:
        raise damaged("it has no valid format number")
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, from a newer farm (this one knows {FORMAT}); upgrade the farm")
    if data.get("sha256") != _checksum(data.get("stages")):
        raise damaged("its contents do not match its checksum")
    try:
        stages = _STAGES.validate_python(data.get("stages"))
        for stage in stages:
            unpack_trace(pack_trace(stage.trace, ""), stage.run)
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(f"{'.'.join(map(str, ('stages', *first['loc'])))}: {first['msg']}") from None
    except (Damaged, ValueError):
        raise damaged(f"the curves or facts of run {stage.run} are malformed") from None
    return stages
