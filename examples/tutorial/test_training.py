from pathlib import Path

from farm.api import run

SUITE = Path(__file__).with_name("farm.yaml")


def test_training_has_not_regressed():
    result = run(SUITE, select=["train"])
    assert result.status == "passed", result.jobs[0].stages[0].findings
