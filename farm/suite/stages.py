"""Plans one job's stages: their order, and what each inherits."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from farm.checks.registry import find_check
from farm.model.context import StageInfo
from farm.model.plan import Resources, StagePlan
from farm.suite.document import Mistake, Place
from farm.suite.model import Defaults, Job, Shared, Stage
from farm.util.errors import did_you_mean

_TRAINS = ("train", "resume")
_ONLY_TRAINING_INHERITS = {"stall", "startup", "profile", "series", "metrics"}
_KILLS_BY_NAME = re.compile(r"(?:^|[\s;&|(/])(ray\s+stop|pkill|killall)\b")


def plan_stages(job: Job, defaults: Defaults, place: Place, sources: dict[str, str]) -> tuple[StagePlan, ...]:
    names = [stage.name or stage.kind for stage in job.stages]
    needs = {name: _needs(index, job.stages[index], names, place) for index, name in enumerate(names)}
    planned: dict[str, StagePlan] = {}
    for name in _in_order(needs, names, place):
        index = names.index(name)
        stage = job.stages[index]
        earlier = _nearest_first(needs[name], planned)
        _refuse_contradictions(stage, (*place, index))
        planned[name] = _plan(name, stage, _inherit(stage, [defaults, job], sources), needs[name], earlier)
    for stage_plan in list(planned.values()):
        if stage_plan.resumes and stage_plan.info.from_step is not None:
            original = planned[stage_plan.resumes]
            info = replace(original.info, resumed_at=(*original.info.resumed_at, stage_plan.info.from_step))
            planned[original.name] = replace(original, info=info)
    return tuple(planned.values())


def kill_warning(command: str | None) -> str | None:
    found = _KILLS_BY_NAME.search(command or "")
    return found and (
        f"`{found[1]}` ends processes by name across the node, other jobs and the farm's Ray among them; "
        "remove it, since the farm ends all that a stage started"
    )


def _needs(index: int, stage: Stage, names: list[str], place: Place) -> tuple[str, ...]:
    if names.index(names[index]) != index:
        raise Mistake((*place, index), f"two stages are called {names[index]!r}; give one a `name`")
    for need in stage.needs or ():
        if need not in names:
            choices = did_you_mean(need, names) or f"; it has {', '.join(names)}"
            raise Mistake((*place, index, "needs"), f"this job has no stage {need!r}{choices}")
    return tuple(names[max(index - 1, 0) : index] if stage.needs is None else dict.fromkeys(stage.needs))


def _in_order(needs: dict[str, tuple[str, ...]], names: list[str], place: Place) -> list[str]:
    done: dict[str, None] = {}
    while waiting := [name for name in names if name not in done]:
        ready = next((name for name in waiting if all(need in done for need in needs[name])), None)
        if ready is None:
            path = waiting[:1]
            while path[-1] not in path[:-1]:
                path.append(next(need for need in needs[path[-1]] if need not in done))
            cycle = path[path.index(path[-1]) :]
            raise Mistake((*place, names.index(cycle[0]), "needs"), f"a cycle: {' needs '.join(cycle)}")
        done[ready] = None
    return list(done)


def _nearest_first(needs: Sequence[str], planned: dict[str, StagePlan]) -> list[StagePlan]:
    found = list(reversed(needs))
    for name in found:
        found += [need for need in reversed(planned[name].needs) if need not in found]
    return [planned[name] for name in found]


def _refuse_contradictions(stage: Stage, place: Place) -> None:
    if stage.from_step is not None and stage.steps is not None and stage.steps <= stage.from_step:
        raise Mistake((*place, "steps"), f"it is the last step, so it must be above from_step, {stage.from_step}")


def _inherit(stage: Stage, above: list[Shared], sources: dict[str, str]) -> dict[str, Any]:
    settings: dict[str, Any] = {key: getattr(stage, key) for key in Shared.model_fields} | {"resources": {}}
    merged: dict[str, Any] = {}
    for level in [*above, stage]:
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
            if key == "checks" and merged.get(key, {}).get("assert") and value.get("assert"):
                value = value | {"assert": merged[key]["assert"] + value["assert"]}
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    return settings | merged


def _plan(name: str, stage: Stage, has: dict[str, Any], needs: tuple[str, ...], earlier: list[StagePlan]) -> StagePlan:
    source = next((each.info.checkpoint for each in earlier if each.info.checkpoint), None)
    original = next((each.name for each in earlier if each.info.trains), None)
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
            **{key: has[key] for key in ("profile", "stall", "startup", "series")},
        ),
        needs=needs,
        resumes=original if stage.kind == "resume" else None,
        resources=Resources(**has["resources"]),
        gpus_written=has["resources"].get("gpus", 0),
        patterns=tuple(has["patterns"]),
        metrics=tuple(has["metrics"]),
        **{key: has[key] for key in ("processes", "env", "timeout", "grace", "retries", "retry_failures")},
        checks=has["checks"],
        probe=has["probe"],
    )
