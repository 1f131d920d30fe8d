"""The `data` check where the probe saw little or nothing. Its rules are tested on real scripts in tests/probe."""

from farm.events.data import Targets
from tests.helpers.judging import falling, findings, judge, report, steps


def test_a_saved_log_does_not_list_the_check():
    assert "data" not in [each.name for each in judge(steps(loss=falling())).checks]


def test_it_is_not_run_if_the_probe_saw_no_batch():
    events = [*steps(source="probe", loss=falling()), Targets(update=1, compiled=True)]
    listed = report(judge(events), "data")
    assert listed.status == "not run" and listed.note.startswith("torch.compile hides the model's inputs")


def test_a_suite_that_names_it_fails_if_it_saw_nothing():
    assert [each.code for each in findings(judge(steps(loss=falling()), {"data": True}), "data")] == ["nothing-judged"]


def test_a_second_shift_is_certain_only_inside_a_loss_that_is_known_to_shift():
    def verdict(shifts):
        loss = {"source": "train.py:9", "counted": 90, "offset": 2, "direct": True, "causal": True, "shifts": shifts}
        return judge([Targets(update=update, losses=[loss]) for update in (1, 2)])

    assert [each.code for each in findings(verdict(True), "data")] == ["targets-misaligned"]
    assert not findings(verdict(False), "data") and verdict(False).warnings[0].code == "targets-misaligned"
