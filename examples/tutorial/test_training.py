from pathlib import Path

from farm.api import run


def test_training_has_not_regressed():
    result = run(Path(__file__).with_name("farm.yaml"), select=["train"])
    messages = [finding.message for _, stage in result.all_stages() for finding in stage.findings]
    assert result.status == "passed", "\n".join(messages)
