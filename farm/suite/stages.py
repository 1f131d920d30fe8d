"""Plans one job's stages: their order, and what each inherits."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from typing import Any

from farm.checks.registry import find_check, parse_settings
from farm.model.context import StageInfo
from farm.model.plan import Resources, StagePlan
from farm.suite.document import KeyPath, SuiteError
from farm.suite.model import Defaults, Job, Shared, Stage
from farm.util.errors import did_you_mean

_TRAINS = ("train", "resume")
_ONLY_TRAINING_INHERITS = {"stall", "startup", "profile", "series", "metrics"}
_KILLS_BY_NAME = re.compile(r"(?:^|[\s;&|(/])(ray\s+stop|pkill|killall)\b")


def plan_stages(job: Job, defaults: Defaults, key_path: KeyPath, sources: dict[str, str]) -> tuple[StagePlan, ...]:
    names = [stage.name or stage.kind for stage in job.stages]
    places: dict[str, int] = {}
    for index, name in enumerate(names):
        if places.setdefault(name, index) != index:
            raise SuiteError((*key_path, index), f"two stages are called {name!r}; give one a `name`")
    needs = {name: _needs(index, job.stages[index], names, places, key_path) for name, index in places.items()}
    planned: dict[str, StagePlan] = {}
    savers, trainers = _Nearest(), _Nearest()
    for name in _in_order(needs, places, key_path):
        index = places[name]
        stage = job.stages[index]
        source = savers.find(name, needs[name], stage.checkpoint)
        trainer = trainers.find(name, needs[name], name if stage.kind in _TRAINS else None)
        if stage.from_step is not None and stage.steps is not None and stage.steps <= stage.from_step:
            message = f"it is the last step, so it must be above from_step, {stage.from_step}"
            raise SuiteError((*key_path, index, "steps"), message)
        planned[name] = _plan(name, stage, _inherit(stage, [defaults, job], sources), needs[name], source, trainer)
    for stage_plan in list(planned.values()):
        if stage_plan.resumes:
            original = planned[stage_plan.resumes]
            from_steps = () if stage_plan.info.from_step is None else (stage_plan.info.from_step,)
            info = replace(original.info, is_resumed=True, resumed_at=original.info.resumed_at + from_steps)
            planned[original.name] = replace(original, info=info)
    return tuple(planned.values())


def kill_warning(command: str | None) -> str | None:
    found = _KILLS_BY_NAME.search(command or "")
    return found and (
        f"`{found[1]}` ends processes by name across the node, including other jobs and the farm's Ray; "
        "remove it, since the farm ends everything that a stage started"
    )


def _needs(index: int, stage: Stage, names: list[str], places: dict[str, int], key_path: KeyPath) -> tuple[str, ...]:
    for need in stage.needs or ():
        if need not in places:
            choices = did_you_mean(need, names) or f"; it has {', '.join(names)}"
            raise SuiteError((*key_path, index, "needs"), f"this job has no stage {need!r}{choices}")
    return tuple(names[max(index - 1, 0) : index] if stage.needs is None else dict.fromkeys(stage.needs))


def _in_order(needs: dict[str, tuple[str, ...]], places: dict[str, int], key_path: KeyPath) -> Iterator[str]:
    """Puts each stage after those that it needs. Of the stages that are ready, the first in the file comes first."""
    sorter = TopologicalSorter(needs)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        raise SuiteError((*key_path, places[cycle[0]], "needs"), f"a cycle: {' needs '.join(cycle)}") from None
    ready: list[tuple[int, str]] = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heappush(ready, (places[name], name))
        _, name = heappop(ready)
        yield name
        sorter.done(name)


class _Nearest:
    """Finds a value, such as a checkpoint, in the nearest stage that a stage needs, directly or not."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[int, str]] = {}
        """For each stage, the distance to the nearest value, which may be its own, and that value."""

    def find(self, name: str, needs: Sequence[str], own: str | None) -> str | None:
        """Of two that are equally near, the one that is listed last wins."""
        candidates = (self._found[need] for need in reversed(needs) if need in self._found)
        distance, value = min(candidates, key=lambda each: each[0], default=(0, ""))
        if own or value:
            self._found[name] = (0, own) if own else (distance + 1, value)
        return value or None


def _inherit(stage: Stage, parents: list[Shared], sources: dict[str, str]) -> dict[str, Any]:
    """Merges the shared keys of the defaults, the job and the stage, in that order."""
    settings: dict[str, Any] = {key: getattr(stage, key) for key in Shared.model_fields} | {"resources": {}}
    merged: dict[str, Any] = {}
    for level in [*parents, stage]:
        for key in level.model_fields_set & settings.keys():
            value = getattr(level, key)
            if level is not stage and stage.kind not in _TRAINS and key in _ONLY_TRAINING_INHERITS:
                continue
            if key == "resources":
                value = {name: getattr(value, name) for name in value.model_fields_set}
            elif key == "checks" and level is not stage:
                value = {
                    name: each
                    for name, each in value.items()
                    if each is False or stage.kind in find_check(name, sources).kinds
                }
            if key == "checks":
                value = value | {
                    name: inherited + value[name]
                    for name, inherited in merged.get(key, {}).items()
                    if inherited and value.get(name) and find_check(name, sources).list_setting
                }
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    if "seed" in merged and "seed" not in stage.model_fields_set and _runs_twice(merged.get("checks", {}), sources):
        # With one seed for both runs, dropout that was left on would give the same outputs twice.
        del merged["seed"]
    return settings | merged


def _runs_twice(checks: dict[str, Any], sources: dict[str, str]) -> bool:
    chosen = ((find_check(name, sources), written) for name, written in checks.items() if written is not False)
    requests = (check.artifact_request(parse_settings(check, written)) for check, written in chosen)
    return any(request and request.repeat for request in requests)


def _plan(
    name: str, stage: Stage, shared: dict[str, Any], needs: tuple[str, ...], source: str | None, original: str | None
) -> StagePlan:
    return StagePlan(
        name=name,
        run=stage.run,
        info=StageInfo(
            kind=stage.kind,
            steps=stage.steps,
            from_step=stage.from_step,
            exit_after=stage.exit_after,
            checkpoint=stage.checkpoint,
            source_checkpoint=source if stage.kind == "convert" else None,
            outputs=tuple(stage.outputs),
            **{key: shared[key] for key in ("profile", "stall", "startup", "series")},
        ),
        needs=needs,
        resumes=original if stage.kind == "resume" else None,
        resources=Resources(**shared["resources"]),
        gpus_written=shared["resources"].get("gpus", 0),
        cpus_written="cpus" in shared["resources"],
        patterns=tuple(shared["patterns"]),
        metrics=tuple(shared["metrics"]),
        **{key: shared[key] for key in ("processes", "env", "timeout", "grace", "retries", "retry_failures")},
        checks=shared["checks"],
        probe=shared["probe"],
        seed=shared["seed"],
    )
