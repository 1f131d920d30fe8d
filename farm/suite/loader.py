"""Loads a suite file, validates it and turns it into a plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from farm.model.plan import JobPlan, Plan, Retention, WandbPlan
from farm.suite.checks import read_checks
from farm.suite.document import Document, KeyPath, SuiteError, read_document
from farm.suite.matrix import fill
from farm.suite.model import Defaults, Header, Job, Shared, Suite
from farm.suite.size import Combinations, expand_within_limits
from farm.suite.stages import kill_warning, plan_stages
from farm.suite.validation import validate
from farm.util.errors import InputError, did_you_mean
from farm.util.text import show_names


def load_plan(path: Path, *, select: Sequence[str] = (), cpu: bool = False) -> Plan:
    document = read_document(path)
    with document.locate_errors():
        plan = _Planner(document, path.absolute()).plan()
    jobs = _selected(plan.jobs, select)
    return replace(plan, jobs=tuple(map(_without_gpus, jobs)) if cpu else jobs)


def _selected(jobs: tuple[JobPlan, ...], texts: Sequence[str]) -> tuple[JobPlan, ...]:
    names = [job.name for job in jobs]
    for text in texts:
        if not any(text in name for name in names):
            advice = did_you_mean(text, names) or f"; the jobs are {show_names(names, 12)}"
            raise InputError(f"no job's name contains {text!r}{advice}")
    return tuple(job for job in jobs if not texts or any(text in job.name for text in texts))


def _without_gpus(job: JobPlan) -> JobPlan:
    stages = (replace(stage, resources=replace(stage.resources, gpus=0, accelerator=None)) for stage in job.stages)
    return replace(job, stages=tuple(stages))


class _Planner:
    def __init__(self, document: Document, path: Path) -> None:
        self._document, self._path = document, path
        self._sources: dict[str, str] = {}
        self._warnings = dict.fromkeys(document.warnings)

    def plan(self) -> Plan:
        data = self._document.data
        if not isinstance(data, dict):
            raise SuiteError((), "a suite is a mapping with a list of `jobs`")
        header = validate(Header, {key: data[key] for key in data if key not in ("jobs", "defaults")}, (), Suite)
        if not data.get("jobs") or not isinstance(data["jobs"], list):
            raise SuiteError(("jobs",), "expected a list of at least one job")
        jobs: dict[str, JobPlan] = {}
        defaults = data.get("defaults") or {}
        for index, combinations in enumerate(expand_within_limits(data["jobs"], defaults)):
            for job in self._jobs(data["jobs"][index], combinations, defaults, ("jobs", index)):
                if jobs.setdefault(job.name, job) is not job:
                    raise SuiteError(("jobs", index, "name"), f"two jobs are called {job.name!r}")
        secrets = {*(name for job in jobs.values() for name in job.secrets), *filter(None, [header.webhook])}
        return Plan(
            name=header.name or self._path.stem,
            folder=self._path.parent,
            path=self._path,
            jobs=tuple(jobs.values()),
            custom_checks=self._sources,
            storage=header.storage,
            concurrency=header.concurrency,
            wandb=WandbPlan(**header.wandb.model_dump()) if header.wandb else None,
            webhook=header.webhook,
            prune=Retention(**header.prune.model_dump()) if header.prune else None,
            secrets=tuple(sorted(secrets)),
            warnings=tuple(self._warnings),
        )

    def _jobs(
        self, written: Any, combinations: Combinations, written_defaults: Any, key_path: KeyPath
    ) -> Iterator[JobPlan]:
        if not isinstance(written, dict) or not isinstance(written.get("name"), str):
            # This always raises, with the same wording as any other invalid job gets.
            validate(Job, written, key_path)
        body = {key: value for key, value in written.items() if key not in ("matrix", "name")}
        for suffix, matrix in combinations:
            values = {f"matrix.{key}": value for key, value in matrix.items()}
            name = fill(written["name"], values, (*key_path, "name"))
            # A name that uses matrix values is already unique, so it gets no suffix.
            values["job.name"] = name + ("" if name != written["name"] else suffix)
            job = validate(Job, fill(body, values, key_path) | {"name": name}, key_path)
            defaults = validate(Defaults, fill(written_defaults, values, ("defaults",)), ("defaults",))
            self._validate_level(defaults, ("defaults",), "setup")
            self._validate_level(job, key_path, "setup")
            for index, stage in enumerate(job.stages):
                self._validate_level(stage, (*key_path, "stages", index), "run")
            yield JobPlan(
                name=values["job.name"],
                stages=plan_stages(job, defaults, (*key_path, "stages"), self._sources),
                matrix=matrix,
                setup=job.setup or defaults.setup,
                container=(job if "container" in job.model_fields_set else defaults).container or None,
                mounts=tuple(dict.fromkeys(defaults.mounts + job.mounts)),
                python=(job if "python" in job.model_fields_set else defaults).python or None,
                packages=tuple((job if "packages" in job.model_fields_set else defaults).packages),
                secrets=tuple(dict.fromkeys(defaults.secrets + job.secrets)),
            )

    def _validate_level(self, level: Shared, key_path: KeyPath, command_key: str) -> None:
        """Validates the checks of the defaults, a job or a stage, and warns if its command kills by name."""
        if level.checks:
            level.checks = read_checks(level.checks, (*key_path, "checks"), self._path.parent, self._sources)
        if warning := kill_warning(getattr(level, command_key)):
            self._warnings[self._document.describe((*key_path, command_key), warning)] = None
