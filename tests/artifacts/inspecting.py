from pathlib import Path

from farm.artifacts.inspection import Inspection
from farm.model.context import Context, StageInfo
from tests.helpers.judging import judge


def inspected(write, checks=None, ranks=1, repeat=None, baseline=None, **stage):
    """The verdict on a stage whose command is `write`."""
    inspection = Inspection(Context(stage=StageInfo(**stage), checks=checks or {}), Path, str, ranks)
    write()
    return judge(inspection.inspect(repeat), checks, baseline=baseline, **stage)
