"""Cuts a plan down to the first steps of training, which is enough to compare two revisions' records."""

from dataclasses import replace

from farm.checks.registry import builtin_checks
from farm.model.plan import JobPlan, Plan, StagePlan
from farm.util.errors import InputError
from farm.util.text import plural, show_names


def first_steps(plan: Plan, steps: int) -> Plan:
    jobs = tuple(short for job in plan.jobs if (short := _short_job(job, steps)).stages)
    if not jobs:
        raise InputError("--quick and --exit-after compare the start of training, but there is no train stage")
    kept = {(job.name, stage.name) for job in jobs for stage in job.stages}
    left = [
        f"{job.name} / {each.name}" for job in plan.jobs for each in job.stages if (job.name, each.name) not in kept
    ]
    note = f"only the first {plural(steps, 'step')} of training ran, without the checks that need a whole run"
    note += f"; these did not run: {show_names(left)}" if left else ""
    return replace(plan, jobs=jobs, warnings=(*plan.warnings, note))


def _short_job(job: JobPlan, steps: int) -> JobPlan:
    """Keeps the train stages that need no other stage's training, and the stages that they do need."""
    after_training: set[str] = set()
    trains = {stage.name for stage in job.stages if stage.info.trains}
    for stage in job.stages:
        if not (after_training | trains).isdisjoint(stage.needs):
            after_training.add(stage.name)
    needed, stages = trains - after_training, []
    for stage in reversed(job.stages):
        if stage.name in needed:
            needed.update(stage.needs)
            stages.append(_short_stage(stage, steps) if stage.info.trains else stage)
    return replace(job, stages=tuple(reversed(stages)))


def _short_stage(stage: StagePlan, steps: int) -> StagePlan:
    # A check or a series that the suite names fails if it never shows, and it may show only later in the run.
    off = [name for name, check in builtin_checks().items() if "whole-run" in check.needs]
    off += [name for name in stage.checks if name != "baseline"]
    series = {kind: name for kind, name in stage.info.series.items() if kind == "step"}
    bound = min(steps, stage.info.exit_after or steps)
    info = replace(stage.info, exit_after=bound, series=series, checkpoint=None, outputs=())
    return replace(stage, info=info, checks=stage.checks | dict.fromkeys(off, False))
