"""Finds causes that need no other run: where a NaN begins, what keeps memory, and where ranks wait."""

import re
from collections.abc import Iterator, Sequence

from farm.events import Stacks
from farm.judging.causes.run import Run
from farm.model.causes import Cause
from farm.model.verdict import Finding
from farm.util.text import show_names

_COLLECTIVE = re.compile(r'.*\n.*distributed_c10d\.py", line \d+ in (\w+)')


def causes_of(finding: Finding, run: Run | None, stacks: Sequence[Stacks]) -> Iterator[Cause]:
    if finding.stall:
        yield from _ranks_apart(finding, [each for each in stacks if each.top and each.rank is not None])
    if run is None:
        return
    if finding.code == "not-finite":
        yield from _first_not_finite(run)
    elif finding.check == "memory":
        for name, count in run.record.get("closing", {}).get("kept", {}).items():
            said = f"`{name}` keeps {count} tensors with their autograd graphs alive; store `.item()` or `.detach()`"
            yield Cause(part="backward", where=name, step=finding.step, message=said)
    elif finding.code == "zero-norm" and run.weights and not run.trainable:
        said = f"every parameter is frozen (requires_grad is False): {show_names(run.weights)}"
        yield Cause(part="model", where=next(iter(run.weights)), step=1, message=said)


def _ranks_apart(finding: Finding, stacks: list[Stacks]) -> Iterator[Cause]:
    places: dict[str, int | None] = {}
    for each in stacks:
        # Ranks on one line of the script may still be in different calls.
        collective = _COLLECTIVE.match(each.text)
        places.setdefault(f"{each.top}, inside {collective[1]}" if collective else each.top, each.rank)
    if len(set(places.values())) > 1:
        listed = " and ".join(f"rank {rank} is at {place}" for place, rank in list(places.items())[:4])
        said = f"the ranks hang in different places, as when only some enter a collective: {listed}"
        source = stacks[0].top.partition(" ")[0]
        yield Cause(part="ranks", where="collective", step=finding.step, message=said, source=source)


def _first_not_finite(run: Run) -> Iterator[Cause]:
    if broken := [name for name, each in run.weights.items() if not each.is_finite]:
        said = f"training begins with NaN or infinite weights in {show_names(broken)}"
        yield Cause(part="state", where=broken[0], step=1, message=said)
        return
    for update in run.updates:
        # A mask is infinite by design, so only an update whose loss is not finite is searched.
        if any(isinstance(each.fields["loss"], str) for each in update.of_kind("backward")):
            yield _in_forward_pass(run, update.number)
            return
    losses, updates = run.curve("loss"), run.curve("lr")
    gradients = [each for each in run.record["changes"] if each["what"] == "not finite"]
    first = min((each for each in updates if each not in losses), default=None) if losses else None
    # Loss scaling skips updates whose gradients overflow, so the one that counts is the last before the loss broke.
    latest = next((each for each in reversed(gradients) if first is None or each["update"] == first - 1), None)
    if latest:
        names, step = [run.name_of(key) for key in latest["keys"]], latest["update"]
        said = f"the backward pass gives NaN or infinite gradients to {show_names(names)} at update {step}"
        yield Cause(part="backward", where=names[-1], step=step, message=f"{said}, although the loss is finite")
        return
    if first:
        said = (
            f"the loss is not finite at update {first}, after finite gradients: look at that batch and its forward pass"
        )
        yield Cause(part="unknown", step=first, message=said)


def _in_forward_pass(run: Run, number: int) -> Cause:
    for item in run.updates[number - 1].of_kind("batch", "call"):
        names = [name for name, each in item.values.items() if not each.is_finite]
        if names and item.kind == "batch":
            return Cause(
                part="data",
                where="batch",
                step=number,
                message=f"the batch of update {number} has NaN or infinite values",
            )
        if names:
            while item.parent and not all(each.is_finite for key, each in item.inputs.items() if "mask" not in key):
                item = item.parent
            module = run.modules[item.name]
            given = not all(each.is_finite for key, each in item.inputs.items() if "mask" not in key)
            said = (
                f"the script gives `{module.label}` NaN or infinite values"
                if given
                else f"`{module.label}` makes NaN or infinite values from finite inputs"
            )
            source, last_line, _ = run.code_of(module).get("forward", (module.built, None, 0))
            cause = Cause(
                part="data" if given else "forward",
                where=module.label,
                step=number,
                message=f"{said}, at update {number}",
            )
            cause.source, cause.last_line = (item.line, None) if given else (source, last_line)
            return cause
    losses = run.updates[number - 1].of_kind("loss", "backward")
    said = f"the loss is not finite at update {number}, although the model's outputs are"
    return Cause(part="loss", where=losses[0].name or "the loss", step=number, message=said, source=losses[0].line)
