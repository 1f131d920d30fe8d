"""The keys of a suite file. Their docstrings become the descriptions in the JSON Schema."""

import re
import shlex
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, model_validator

from farm.checks.base import as_list
from farm.model.context import Profile, StageKind
from farm.model.plan import MAX_SEED
from farm.readers.log import check_pattern
from farm.util.text import parse_age, parse_duration

_NULLS = (None, "null", "~")


def _whole_or_fraction(gpus: float) -> float:
    if gpus > 1 and gpus % 1:
        raise ValueError("above 1, GPUs come whole; a fraction must be below 1")
    return gpus


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][\w.-]*", name):
        raise ValueError(f"{name!r} is not the name of an environment variable")
    return name


def _image(name: str) -> str:
    # An engine would take a leading dash for an option.
    if not re.fullmatch(r"(\w[\w.:/@+-]*|[^\x00-]([^\x00]*)\.sif)?", name, re.ASCII):
        raise ValueError(f"{name!r} is not the name of an image, such as pytorch/pytorch:latest, or a .sif file")
    return name


def _pip_arguments(written: Any) -> Any:
    if isinstance(written, str):
        return shlex.split(written)
    if isinstance(written, list) and all(isinstance(entry, str) for entry in written):
        return [word for entry in written if entry for word in (shlex.split(entry) if entry[0] == "-" else [entry])]
    return written


def _seed(written: Any) -> int | None:
    if str(written).lower() == "false":
        return None
    if not re.fullmatch(r"[0-9]{1,10}", str(written)) or int(written) > MAX_SEED:
        advice = "; to try several, use a matrix" if isinstance(written, list) else ""
        raise ValueError(f"expected a whole number from 0 to {MAX_SEED}, or false{advice}")
    return int(written)


Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Texts = Annotated[list[Text], BeforeValidator(as_list, json_schema_input_type=list[str] | str)]
Variable = Annotated[str, AfterValidator(_variable)]
Value = Annotated[
    str,
    Field(pattern=r"^[^\x00]*$"),
    BeforeValidator(lambda value: value or "", json_schema_input_type=str | float | bool | None),
]
Duration = Annotated[float, Field(gt=0), BeforeValidator(parse_duration, json_schema_input_type=str | float)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[
    int | None,
    BeforeValidator(_seed, json_schema_input_type=Annotated[int, Field(ge=0, le=MAX_SEED)] | Literal[False] | None),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_extensions(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: value
            for key, value in data.items()
            if not key.startswith("x-") and (key not in cls.model_fields or value not in _NULLS)
        }


class Resources(Section):
    cpus: Annotated[float, Field(ge=0.001)] = 1
    """CPUs on each node. Without this key, a stage with GPUs gets their share of the node's CPUs."""
    gpus: Annotated[float, Field(ge=0), AfterValidator(_whole_or_fraction)] = 0
    """GPUs on each node. Stages that ask for a fraction share a GPU."""
    memory: ByteSize = ByteSize(0)
    """Memory to reserve on each node, such as 16GiB."""
    accelerator: Text | None = None
    """Ray's name for the GPU type, such as A100."""
    nodes: Annotated[int, Field(ge=1, le=1024)] = 1


class Shared(Section):
    """Keys that may be set under `defaults`, on a job or on a stage. The most specific wins; mappings are merged."""

    resources: Resources = Field(default_factory=Resources)
    processes: Annotated[int, Field(ge=1, le=256)] | None = None
    """How many copies of the command run on each node. Each gets RANK, LOCAL_RANK and WORLD_SIZE."""
    env: dict[Variable, Value] = {}
    timeout: Duration | None = None
    stall: Duration | None = None
    """The longest wait for the next step."""
    startup: Duration | None = None
    """The longest wait for the first step."""
    grace: Duration = 2.0
    """The time between SIGTERM and SIGKILL."""
    retries: Annotated[int, Field(ge=0)] = 2
    """Retries after a lost node or actor, or a port clash."""
    retry_failures: Annotated[int, Field(ge=0)] = 0
    """Retries after a regression or a crash. A pass is then labelled flaky."""
    profile: Profile = "auto"
    """With `auto`, reinforcement learning and GANs are recognised from what the job logs and does."""
    checks: dict[str, Any] = {}
    """Checks to run besides the defaults for the stage's kind. `name: false` turns one off."""
    series: dict[Literal["loss", "eval_loss", "reward", "grad_norm", "lr", "step"], Text] = {}
    """The job's own names for the loss, the gradient norm and so on."""
    patterns: Annotated[
        list[Annotated[str, AfterValidator(check_pattern)]],
        BeforeValidator(as_list, json_schema_input_type=list[str] | str),
    ] = []
    """Regular expressions for log lines. Each named group is a metric."""
    metrics: Texts = []
    """Metric files to follow, as paths or globs."""
    probe: bool = True
    seed: Seed = None
    """Seeds Python, NumPy and torch as each process starts, for scripts that do not. `false` inherits none."""


class Stage(Shared):
    kind: StageKind
    run: Text
    """The command, for bash."""
    name: Text | None = None
    """The default is the stage's kind."""
    needs: Texts | None = None
    """The stages that must pass first. The default is the previous stage."""
    steps: Count | None = None
    """The last step that the stage must reach."""
    from_step: Annotated[int, Field(ge=0)] | None = None
    """The step whose checkpoint it resumes from."""
    exit_after: Count | None = None
    """Ends the stage once it has made this many steps."""
    checkpoint: Text | None = None
    """The final checkpoint that the stage must write."""
    outputs: Texts = []
    """The files that inference must write."""


class Defaults(Shared):
    setup: Text | None = None
    """A command that runs once on each node, before the job's first stage there."""
    container: Annotated[str, AfterValidator(_image)] | None = None
    """The image in which `setup` and the stages run, with Podman, Docker or Apptainer. Empty for none."""
    mounts: Texts = []
    """Further paths of the node that the container sees. One that ends in `:ro` is read-only."""
    python: str | None = None
    """The Python interpreter: a path, or a name on the node's PATH."""
    packages: Annotated[list[Text], BeforeValidator(_pip_arguments, json_schema_input_type=list[str] | str)] = []
    """Arguments for `pip install`, which installs into a separate virtual environment."""
    secrets: list[Variable] = []
    """Environment variables to pass to the job. Their values are masked in all output."""


class Job(Defaults):
    name: Text
    matrix: dict[str, Any] = {}
    """A list of values for each name, with `include` and `exclude`."""
    stages: Annotated[list[Stage], Field(min_length=1)]


class Wandb(Section):
    project: Text
    entity: Text | None = None
    mode: Literal["online", "offline"] | None = None
    checkpoint: bool = False
    """Upload each passing stage's final checkpoint, with the alias `final`."""


class Prune(Section):
    keep: Annotated[int, Field(ge=0)] | None = None
    """How many of the suite's latest runs stay."""
    older_than: Annotated[float, Field(gt=0), BeforeValidator(parse_age, json_schema_input_type=str)] | None = None
    """Only runs that ended at least this long ago go, such as 30d."""

    @model_validator(mode="after")
    def _has_a_limit(self) -> "Prune":
        if self.keep is None and self.older_than is None:
            raise ValueError("give `keep`, `older_than` or both")
        return self


class Header(Section):
    name: Text | None = None
    """The default is the file's name."""
    storage: Text | None = None
    """A path or s3:// URI through which `job.dir` passes between nodes."""
    concurrency: Text | None = None
    """A new run cancels any run in progress that has the same group name."""
    wandb: Wandb | None = None
    webhook: Variable | None = None
    """The name of the variable that holds a Slack-compatible URL."""
    prune: Prune | None = None
    """Removes the suite's old run folders after each run, as `farm prune` does."""


class Suite(Header):
    defaults: Defaults = Field(default_factory=Defaults)
    jobs: Annotated[list[Job], Field(min_length=1)]
