"""The rule of the `data` check for evaluation samples that are also trained on."""

from farm.checks.data_problems import Problem
from farm.checks.data_repeats import SameOnEachRank
from farm.events.data import EpochBegan, Evaluated, EvaluatedSet

_MIN_SHARED, _MIN_SHARE, _ABOVE_CHANCE = 4, 0.02, 4
_MIN_HELD_OUT, _NEARLY_ALL = 8, 0.9


class OverlapRule:
    def __init__(self) -> None:
        self.compared = False
        self._has_held_out_set = False
        self._subsets = SameOnEachRank()

    def on_epoch(self, epoch: EpochBegan) -> Problem | None:
        if not (ranks := self._subsets.ranks_that_differ(epoch, epoch.subset)):
            return None
        low, high = ranks
        return Problem(
            code="evaluation-leak",
            update=epoch.update,
            fault=f"ranks {low} and {high} have different splits of the dataset, so samples that one holds out leak "
            "into the other's training",
            fix="give `random_split` a generator with the same seed on every rank",
            source=epoch.source,
            observed=[low, high],
        )

    def on_evaluated(self, event: Evaluated, logs_evaluation: bool) -> Problem | None:
        """`logs_evaluation` is true if the stage gives a metric with a name such as `val_loss`."""
        sets = [each for each in event.sets if _is_evaluation(each, event)]
        self.compared |= bool(sets)
        self._has_held_out_set |= any(each["samples"] >= _MIN_HELD_OUT and not _overlaps(each) for each in sets)
        for each in sets:
            if _overlaps(each) and self._is_meant_to_be_held_out(each, event, logs_evaluation):
                count = f"{'' if event.complete else 'at least '}{each['shared']} of {each['samples']}"
                return Problem(
                    code="evaluation-leak",
                    update=event.update,
                    fault=f"{count} evaluation samples have also been trained on, so they leak into its score",
                    fix="split the data once, with no overlap, before shuffling or oversampling it",
                    source=each["source"],
                    lasts=False,
                    observed=each["shared"],
                    expected=0,
                )
        return None

    def _is_meant_to_be_held_out(self, each: EvaluatedSet, event: Evaluated, logs_evaluation: bool) -> bool:
        if each["purpose"]:
            return each["purpose"] == "held-out"
        # A script may score its training set beside a held-out one, or predict for all of its data.
        is_part_new = event.complete and each["mixed"] and each["shared"] < _NEARLY_ALL * event.trained
        return not self._has_held_out_set and (is_part_new or logs_evaluation)


def _is_evaluation(each: EvaluatedSet, event: Evaluated) -> bool:
    """False for a teacher's or a reference model's pass, a rollout, and a second look at the training batch."""
    is_training_batch = each["just_trained"] > each["samples"] / 2
    if each["purpose"] == "held-out":
        # Meta-learning trains on what it calls validation samples, but with new ones at each update.
        # A graph's nodes are all given to the model each time, and only their labels are split.
        is_all = each["shared"] == event.trained and each["just_trained"] == each["shared"]
        return not is_all and (event.complete or not is_training_batch)
    return each["own_model"] and each["eval_mode"] and not is_training_batch


def _overlaps(each: EvaluatedSet) -> bool:
    return each["shared"] >= max(_MIN_SHARED, max(_MIN_SHARE, _ABOVE_CHANCE * each["chance"]) * each["samples"])
