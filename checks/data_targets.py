"""The rules of the `data` check for targets that do not fit their inputs."""

from farm.checks.data_problems import Problem
from farm.events.data import LabelsCompared, LossBroadcast, NoTargets, Targets, TargetsOfLoss

_UPDATES, _EMPTY_UPDATES = 2, 3
_MIN_PADDING, _PADDING_SHARE = 4, 0.05
_MIN_CHANCE, _CHANGED_SHARE = 0.2, 0.6
_EMPTY_FIX = "check the label masking, `ignore_index`, and whether truncation cuts off the part to be learned"


class TargetRule:
    """Judges the first updates together, since a script may take turns between several losses."""

    def __init__(self) -> None:
        self.losses: list[TargetsOfLoss] = []
        self._by_rank: dict[int | None, list[Targets]] = {}

    def on_targets(self, targets: Targets) -> list[Problem]:
        updates = self._by_rank.setdefault(targets.rank, [])
        updates.append(targets)
        self.losses += targets.losses
        losses, first = [loss for each in updates for loss in each.losses], updates[0].update
        if len(updates) < _UPDATES or not losses:
            return []
        problems = [_misaligned(losses, first), _padding(losses, first)]
        if len(updates) >= _EMPTY_UPDATES and not any(each["counted"] for each in self.losses):
            fault = "the loss ignores every target, so nothing is learned from it"
            source = losses[0]["source"]
            problems.append(Problem(code="no-targets", update=first, fault=fault, fix=_EMPTY_FIX, source=source))
        return [each for each in problems if each]


def _misaligned(losses: list[TargetsOfLoss], update: int) -> Problem | None:
    aligned = [each for each in losses if each.get("offset") is not None]
    # A model that predicts several tokens, or reads in both directions, has several offsets.
    if len(aligned) < _UPDATES or len({each["offset"] for each in aligned}) > 1:
        return None
    loss = aligned[0]
    offset = loss["offset"] or 0
    # Autoencoders and masked models give a token back at its own position too, but do not hide the later ones.
    if offset == 1 or (offset < 1 and not (loss["direct"] and (loss["causal"] or offset < 0))):
        return None
    if offset > 1:
        fault = f"each position is trained to predict the token {offset} ahead, so the labels are shifted too often"
        fix = "shift them once: in the dataset, the model or the loss"
    elif offset == 0:
        fault = "each position of a causal model is trained to copy its own input token, as the labels are not shifted"
        fix = "compare `logits[:, :-1]` with `tokens[:, 1:]`"
    else:
        fault = "each position is trained to predict the token before it, as the labels are shifted the wrong way"
        fix = "compare `logits[:, :-1]` with `tokens[:, 1:]`"
    return Problem(
        code="targets-misaligned",
        update=update,
        fault=fault,
        fix=fix,
        source=loss["source"],
        part="loss",
        certain=all(each.get("shifts") for each in losses) and offset > 1,
        observed=offset,
        expected=1,
    )


def _padding(losses: list[TargetsOfLoss], update: int) -> Problem | None:
    padded = [each for each in losses if each.get("padding")]
    if not padded:
        return None
    source = padded[0]["source"]
    padding = sum(each["padding"] or 0 for each in padded if each["source"] == source)
    counted = sum(each["counted"] for each in losses if each["source"] == source)
    if padding < max(_MIN_PADDING, _PADDING_SHARE * counted):
        return None
    return Problem(
        code="padding-in-loss",
        update=update,
        fault=f"{padding / counted:.0%} of the targets that the loss counts are padding",
        fix="set the labels of padded positions to -100, or give the loss the pad id as `ignore_index`",
        source=source,
        part="loss",
        observed=round(padding / counted, 3),
        expected=0,
    )


def explain_no_targets(event: NoTargets) -> Problem:
    fault = "the loss ignores every target of a batch, and so is NaN"
    return Problem(
        code="no-targets",
        update=event.update,
        fault=fault,
        fix=_EMPTY_FIX,
        source=event.source,
        certain=True,
        lasts=False,
    )


def explain_broadcast(event: LossBroadcast) -> Problem:
    predictions, targets, table = map(tuple, (event.predictions, event.targets, event.table))
    return Problem(
        code="loss-broadcasts",
        update=event.update,
        fault=f"{event.function or 'the loss'} broadcasts predictions of shape {predictions} and targets of shape "
        f"{targets} to {table}, so it pairs every prediction with every target",
        fix="give both the same shape, as with `squeeze`",
        source=event.source,
        where=event.function,
        part="loss",
        certain=bool(event.function),
        observed=event.predictions,
        expected=event.targets,
    )


def judge_labels(labels: LabelsCompared) -> Problem | None:
    is_random = labels.chance >= _MIN_CHANCE and labels.borrowed >= _CHANGED_SHARE * labels.chance * labels.again
    if not is_random:
        return None
    return Problem(
        code="labels-change",
        update=labels.update,
        fault=f"{labels.borrowed} of {labels.again} samples that come round again have another sample's label, so "
        "inputs and labels are misaligned",
        fix="shuffle both with the same permutation, or keep them in one dataset",
        source=labels.source,
        observed=labels.borrowed,
        expected=0,
    )
