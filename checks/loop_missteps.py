"""What the `loop` check says of each thing that the probe can find amiss in a step, and how often it must see it."""

from dataclasses import dataclass

from farm.events.loop import Misstep
from farm.util.text import plural, show_names

# Missteps that are further apart than this are accidents, such as a batch that the script drops.
_NEAR = 8


@dataclass(frozen=True)
class Rule:
    code: str
    part: str
    where: str
    message: str
    fails: bool = False
    """True if it is a finding wherever the probe is certain. Otherwise it is a warning."""
    times: int = 2


_CLIP_IN_PLACE = "clip between backward() and the optimizer's step"
MISSTEPS = {
    "not-cleared": Rule(
        "gradients-not-cleared", "backward", "zero_grad",
        "the gradients{of} are not cleared between steps of {optimizer}{at}, so each update adds to those of the "
        "earlier ones; call zero_grad() on that optimizer once for each update",
    ),
    "model-not-cleared": Rule(
        "gradients-not-cleared", "backward", "zero_grad",
        "the model's own gradients{of} are not cleared between steps of {optimizer}{at}, so each update adds to those "
        "of the earlier ones; the optimizer's zero_grad() reaches only what it holds, so clear the model's too",
    ),
    "leak": Rule(
        "gradients-leak", "backward", "zero_grad",
        "{optimizer} also applies the gradients of the backward pass{at}, which was for another optimizer; call its "
        "zero_grad() just before its own backward pass, or detach what the other loss should not train",
    ),
    "passes-wiped": Rule(
        "gradients-discarded", "backward", "zero_grad",
        "the gradients of {passes} in each update are cleared{at} before {optimizer} steps, so they are thrown away "
        "and not accumulated; call zero_grad() once for each update, not for each micro-batch or loss",
        fails=True, times=3,
    ),
    "cleared-before-step": Rule(
        "gradients-discarded", "backward", "zero_grad",
        "the gradients are cleared{at} between backward() and the step of {optimizer}, so it has nothing to apply; "
        "call zero_grad() before backward() or after the step",
        fails=True,
    ),
    "epoch-tail": Rule(
        "epoch-tail-discarded", "backward", "zero_grad",
        "the gradients of the {passes} left over at an epoch's end are cleared by the time that the next one "
        "begins{at}, so those batches are thrown away; step on them too, or call zero_grad() only after a step",
        times=1,
    ),
    "step-before-backward": Rule(
        "step-before-backward", "optimizer", "step",
        "{optimizer} steps{at} before backward(), and the gradients are cleared before its next step, so it never "
        "has any to apply; call zero_grad(), backward() and step() in that order",
        fails=True,
    ),
    "stepped-twice": Rule(
        "stepped-twice", "optimizer", "step",
        "{optimizer} steps again{at} on gradients that it has already applied; step once for each backward pass, and "
        "remember that a GradScaler's step() steps the optimizer",
    ),
    "two-optimizers": Rule(
        "stepped-twice", "optimizer", "step",
        "{optimizer} steps{at} on gradients{of} that another optimizer has already applied; give each parameter to "
        "one optimizer",
    ),
    "optimizer-replaced": Rule(
        "optimizer-recreated", "optimizer", "optimizer state",
        "a new optimizer is made{at} for each step, so its momentum is lost every time; make it once, before the loop",
    ),
    "clip-after-step": Rule(
        "clipping-no-effect", "backward", "gradient clipping",
        f"the gradients are clipped{{at}} after {{optimizer}} has applied them, which has no effect; {_CLIP_IN_PLACE}",
        fails=True,
    ),
    "clip-before-backward": Rule(
        "clipping-no-effect", "backward", "gradient clipping",
        "gradient clipping{at} runs before backward() has made the update's gradients, so {optimizer} applies them "
        f"unclipped; {_CLIP_IN_PLACE}",
        fails=True,
    ),
    "clip-nothing": Rule(
        "clipping-no-effect", "backward", "gradient clipping",
        "gradient clipping{at} is given no parameters, as happens with a generator that is used up, so {optimizer} "
        "applies unclipped gradients; pass a list, or call parameters() anew each time",
    ),
    "clip-others": Rule(
        "clipping-no-effect", "backward", "gradient clipping",
        "gradient clipping{at} is given other parameters than those of {optimizer}, which applies its gradients "
        "unclipped; clip the parameters that are about to be stepped",
    ),
    "clip-every-pass": Rule(
        "clipping-every-micro-batch", "backward", "gradient clipping",
        "the gradients are clipped{at} after each of an update's {passes}, which shrinks the earlier micro-batches "
        "again and again; clip once, just before the optimizer's step",
    ),
    "clip-scaled": Rule(
        "clipping-before-unscale", "precision", "gradient clipping",
        "the gradients are clipped{at} while they still carry the loss scale of {scale}, so they end up far too "
        "small; call scaler.unscale_(optimizer) before clipping",
        fails=True, times=1,
    ),
    "step-scaled": Rule(
        "gradients-not-unscaled", "precision", "loss scaling",
        "{optimizer} steps{at} on gradients that still carry the loss scale of {scale}; call scaler.step(optimizer) "
        "and scaler.update() in place of optimizer.step()",
        fails=True, times=1,
    ),
    "loss-not-scaled": Rule(
        "loss-not-scaled", "precision", "loss scaling",
        "backward(){at} is called on a loss that was not scaled, but the GradScaler divides its gradients by the "
        "loss scale; call scaler.scale(loss).backward()",
    ),
    "scaler-not-updated": Rule(
        "scaler-not-updated", "precision", "loss scaling",
        "the GradScaler is used again{at} with no update() since it last unscaled; call scaler.update() after each "
        "step, even one that is skipped, and unscale only once for each",
        times=1,
    ),
    "scaler-replaced": Rule(
        "scaler-not-updated", "precision", "loss scaling",
        "each step{at} has a new GradScaler, so the loss scale never adapts; make one before the loop, and call its "
        "update() after each step",
    ),
}  # fmt: skip


def describe(event: Misstep) -> str:
    return MISSTEPS[event.kind].message.format(
        optimizer=event.optimizer_name,
        at=f" at {event.source}" if event.source else "",
        of=f" of {show_names(event.names, 3)}" if event.names else "",
        passes=plural(event.count, "backward pass"),
        scale=f"{event.scale:g}",
    )


class Repeats:
    """Tells a loop's habits from its accidents."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int | None, int, str], list[Misstep]] = {}

    def add(self, event: Misstep) -> list[Misstep]:
        """Returns the missteps like this one if there are enough to report, or else none."""
        key, times = (event.rank, event.optimizer, event.kind), MISSTEPS[event.kind].times
        # A script that drops bad batches clears gradients now and then, but not in the same way in every update.
        is_clearing = event.kind in ("passes-wiped", "cleared-before-step")
        seen = self._seen.get(key, [])
        if seen and not 0 <= event.nth_step - seen[-1].nth_step <= (1 if is_clearing else _NEAR):
            seen = []
        seen = self._seen[key] = [*seen[-_NEAR:], event]
        if is_clearing and len({each.count for each in seen}) > 1:
            times *= 2
        return seen if len(seen) >= times else []
