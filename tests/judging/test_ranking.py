import pytest

from farm.checks.registry import builtin_checks
from farm.judging.causes.ranking import rank_causes
from farm.model.causes import Cause, Comparison, other_differences
from farm.model.verdict import Finding


def ranked(where, part):
    seen = Finding(check="data", code="padding-in-loss", step=1, message="padding is counted", cause=Cause(part=part))
    found = Comparison(outcome="different", causes=[Cause(part="data", where=where, step=1, message="it differs")])
    causes = rank_causes([seen], [], checks=builtin_checks(), comparison=found, symptoms=[], usual_warnings=[])
    assert not other_differences(found, causes)
    return [each.message for each in causes]


@pytest.mark.parametrize("where", ["batch: labels", "batch: attention_mask, labels", "batch: 1"])
def test_labels_that_differ_in_the_batch_come_before_what_the_loss_shows(where):
    assert ranked(where, "loss") == ["it differs; that would explain `padding-in-loss`", "padding is counted"]


@pytest.mark.parametrize(("where", "part"), [("batch: input_ids, labels", "loss"), ("batch: labels", "backward")])
def test_any_other_difference_comes_after_what_a_check_saw(where, part):
    assert ranked(where, part) == ["padding is counted", "it differs"]
