from farm.model.result import StageResult
from farm.model.verdict import CheckReport, Finding
from farm.reports.review import review


def sections(stage):
    text = "\n".join(line for line, _ in review(stage)).replace("\n  - ", "|")
    return {title.rstrip(":"): lines for title, *lines in (part.split("|") for part in text.strip().splitlines())}


def test_each_check_is_listed_once_under_what_it_found():
    stage = StageResult(
        name="train",
        status="regressed",
        last_step=5,
        findings=[Finding(check="finite", message="loss is NaN at step 5")],
        warnings=[Finding(check="weights", message="a layer is idle")],
        checks=[
            CheckReport(name="finite", status="failed"),
            CheckReport(name="weights", status="passed"),
            CheckReport(name="grad_norm", status="passed"),
            CheckReport(name="Mine", status="passed", note="it read 5 batches"),
            CheckReport(name="rank_sync", status="not run"),
            CheckReport(name="baseline", status="learning", note="0 of 3 runs"),
        ],
    )
    assert sections(stage) == {
        "Found right, up to step 5": ["the size of the gradients (grad_norm)", "Mine: it read 5 batches"],
        "Could not be seen": [
            "agreement between ranks (rank_sync): the run never gave the parameters of two replicas",
            "the curves, against earlier runs (baseline): it takes a suite, and `farm run --repeat 3`",
        ],
        "Usually wrong, but may be meant": ["whether every parameter trains (weights): a layer is idle"],
        "Found wrong": ["whether the loss and the gradients are finite (finite): loss is NaN at step 5"],
    }


def test_a_whole_healthy_run_has_nothing_wrong_and_one_that_was_not_judged_has_no_list():
    healthy = StageResult(
        name="train", status="passed", last_step=9, checks=[CheckReport(name="finite", status="passed")]
    )
    assert list(sections(healthy)) == ["Found right"]
    assert not list(review(StageResult(name="train", status="error")))
