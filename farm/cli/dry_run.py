"""A plan, and what it needs, as `--dry-run` prints it."""

from farm.checks.registry import choose_checks
from farm.model.context import Context, Trace
from farm.model.plan import Plan
from farm.suite.template import NODE_NAMES, render_text
from farm.util.text import plural


def print_plan(plan: Plan) -> None:
    lines = [f"{plan.name}: {plural(len(plan.jobs), 'job')}, in {plan.folder}"]
    for job in plan.jobs:
        values = {name: f"<{name}>" for name in NODE_NAMES} | {"job.name": job.name}
        values |= {f"matrix.{name}": value for name, value in job.matrix.items()}
        lines.append(f"\n{job.name}" + (f", in the image {job.container}" if job.container else ""))
        for stage in job.stages:
            original = Trace() if stage.resumes else None
            checks = choose_checks(
                Context(stage=stage.info, checks=stage.checks, custom_checks=plan.custom_checks, original=original)
            )
            facts = [stage.info.kind, str(stage.resources)]
            facts += [plural(stage.processes, "process")] if stage.processes else []
            facts += [f"seed {stage.seed}"] if stage.seed is not None else []
            facts += [f"after {', '.join(stage.needs)}"] if stage.needs else []
            lines.append(f"  {stage.name} ({'; '.join(facts)})")
            lines += [f"    $ {line}" for line in render_text(stage.run, values).strip().splitlines()]
            lines.append(f"    checks: {', '.join(checks) or 'exit status and timeout only'}")
    shapes = [[stage.resources for stage in job.stages] for job in plan.jobs]
    largest = max((each for own in shapes for each in own), key=lambda each: (each.gpus * each.nodes, each.cpus))
    gpus, cpus = (
        sum(max(getattr(each, name) * each.nodes for each in own) for own in shapes) for name in ("gpus", "cpus")
    )
    lines.append(f"\nthe largest stage needs {largest}")
    lines.append(f"all jobs at once would take {plural(gpus, 'GPU')} and {plural(cpus, 'CPU')}")
    print("\n".join([*lines, *(f"note: {warning}" for warning in plan.warnings)]))
