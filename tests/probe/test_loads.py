from pathlib import Path

from tests.helpers.judging import judge, said
from tests.probe.test_hook_failures import failures, probed


def test_only_weights_that_no_part_of_the_model_takes_are_unexpected(tmp_path):
    _, events = probed(tmp_path, Path(__file__).parents[1] / "programs" / "mixed_loads.py")
    titan, pipeline, half, extra, wrapped = (
        said(judge([each for each in events if each.rank == rank], kind="infer"), "state_keys") for rank in range(5)
    )
    assert not failures(events) and titan == pipeline == ""
    assert "2 unexpected keys: second.weight, second.bias;" in half
    assert "2 unexpected keys: other.weight, other.bias;" in extra
    assert "2 missing keys" in wrapped and "unexpected keys: model, optimizer" in wrapped
