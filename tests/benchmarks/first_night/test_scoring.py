"""The benchmark's own bookkeeping. Its sweeps are not run here."""

import json
import re
from pathlib import Path
from typing import get_args

from farm.api.sweeps import plan_for
from farm.driver.options import Options
from farm.model.causes import Part
from tests.benchmarks.first_night.scoring import Score, score

CASES = Path(__file__).with_name("cases")
FAULT = {"parts": ["backward"], "pattern": "zero_grad", "onset": 2}
RIGHT = {"part": "backward", "where": "optimizer", "message": "Zero_grad is never called"}
OTHER = {"part": "data", "where": "loader", "message": "batches repeat"}


def alarm(step, cause=None):
    return {"check": "loop", "code": "code", "step": step, "message": "text", "cause": cause}


def stage(findings=(), warnings=(), causes=(), last_step=40):
    return {"findings": findings, "warnings": warnings, "causes": causes, "last_step": last_step}


def scored(*stages, status="passed"):
    return score({"status": status, "stages": list(stages)}, FAULT)


def test_the_delay_is_that_of_the_alarm_that_named_the_first_cause():
    found = scored(stage(warnings=[alarm(2, OTHER), alarm(5, RIGHT)], causes=[RIGHT, OTHER]))
    assert (found.outcome, found.alarm, found.delay) == ("right", "warning loop/code", 3)


def test_only_the_first_cause_counts_and_it_needs_both_the_part_and_the_words():
    for causes in ([OTHER, RIGHT], [RIGHT | {"part": "data"}], [OTHER | {"part": "backward"}], []):
        assert scored(stage(warnings=[alarm(2)], causes=causes)).outcome == "wrong cause"


def test_silence_and_crashes_catch_nothing():
    assert scored(stage(causes=[RIGHT])) == Score("missed")
    assert scored(stage([alarm(2)], causes=[RIGHT]), status="crashed").outcome == "crashed"


def test_a_failed_stage_with_no_steps_is_scored_at_the_last_update_before_it():
    train, infer = stage(warnings=[alarm(2)], causes=[OTHER]), stage([alarm(None)], causes=[RIGHT], last_step=None)
    assert scored(train, infer, status="regressed").delay == 38


def test_the_suite_has_a_job_for_each_case():
    cases = json.loads((CASES / "cases.json").read_text())
    jobs = plan_for(CASES / "suite.yaml", (), Options()).jobs
    assert [job.name for job in jobs] == [*cases["faults"], *cases["healthy"]]
    for fault in cases["faults"].values():
        assert set(fault["parts"]) <= set(get_args(Part))
        assert not re.search(fault["pattern"], "loss is above its baseline at step 3", re.IGNORECASE)
