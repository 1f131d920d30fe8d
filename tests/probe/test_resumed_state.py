"""A resume that loses state names it, on real training under the probe."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from farm.checks.resume_state import Checkpoints, are_other_weights
from farm.events.probe import Fingerprint
from tests.helpers.judging import findings, judge
from tests.probe.test_hook_failures import failures, probed

PROGRAM = Path(__file__).parents[1] / "programs" / "resumed_state.py"
ORIGINALS = ["ema", "list", "swa", "ended"]
# For each resume: its original, the code of its first finding or else warning, whether it fails, and what is named.
RESUMES = {
    "whole": ("ema", None, False, None),
    "whole-list": ("list", None, False, None),
    "whole-swa": ("swa", None, False, None),
    "half": ("ema", None, False, None),
    "other-batches": ("ema", "not-exact", False, "the data order and the RNG"),
    "ema": ("ema", "state-not-restored", True, "ema"),
    "ema-and-rng": ("ema", "state-not-restored", True, "ema"),
    "list": ("list", "state-not-restored", True, "smooth.shadow_params"),
    "swa": ("swa", "state-not-restored", True, "smooth"),
    "count": ("list", "state-differs", False, "smooth.num_updates"),
    "buffer": ("ema", "state-differs", False, "model.0.centre"),
    "buffer-and-rng": ("ema", "state-differs", False, "model.0.centre"),
    "batch-norm": ("ema", "state-differs", False, "the batch norm statistics of model"),
    "reset": ("ema", "state-differs", False, "the batch norm statistics of model"),
    "frozen": ("ema", "differs-from-original", True, "which parameters are frozen"),
    "temp": ("ema", "state-not-restored", True, "the weights of temp"),
    "target": ("ema", "state-differs", False, "target"),
    "quantised": ("ema", "state-differs", False, "quantised"),
    "scaler": ("ema", "state-differs", False, "scaler"),
    "plateau": ("ema", "state-differs", False, "plateau"),
    "critic": ("ema", "state-not-restored", True, "the weights of critic"),
    "critic-optimizer": ("ema", "state-not-restored", True, "the optimizer critic_optimizer"),
}


def by_case(events, cases):
    assert not failures(events)
    return {case: [dataclasses.replace(e, rank=None) for e in events if e.rank == n] for n, case in enumerate(cases)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    _, originals = probed(first, PROGRAM, ",".join(ORIGINALS), is_resumed=True, resumed_at=[6])
    for file in first.glob("*.pt"):
        shutil.copy(file, second)
    _, resumes = probed(second, PROGRAM, ",".join(RESUMES), "resume", resumes=True, from_step=6, resumed_at=[])
    return by_case(originals, ORIGINALS), by_case(resumes, RESUMES)


def verdict_of(runs, case, original=None, **settings):
    trace = judge(runs[0][original or RESUMES[case][0]]).trace
    return judge(runs[1][case], {"resume": settings}, original=trace, kind="resume", from_step=6)


def reported(verdict):
    return [each for each in (*verdict.findings, *verdict.warnings) if each.check == "resume"]


@pytest.mark.parametrize("case", RESUMES)
def test_what_was_lost_is_named_as_the_script_names_it(runs, case):
    _, code, fails, where = RESUMES[case]
    verdict = verdict_of(runs, case)
    first = next(iter(reported(verdict)), None)
    assert (first and first.code, bool(findings(verdict, "resume"))) == (code, fails), reported(verdict)
    if first:
        assert (first.cause.part, first.cause.where) == ("state", where), first.message
        assert where.partition(" and")[0] in first.message
        assert all(each.cause.where == where for each in reported(verdict))


def test_an_average_is_compared_where_training_ended_at_the_checkpoint(runs):
    assert not reported(verdict_of(runs, "whole", "ended"))
    assert "ema (a moving average of the weights)" in reported(verdict_of(runs, "ema", "ended"))[0].message


def test_a_buffer_that_was_seen_only_after_another_batch_is_no_evidence(runs):
    trace = judge(runs[0]["ema"]).trace
    for piece in (piece for each in trace.facts["fingerprints"] for piece in each["held"].values()):
        piece["digests"] = {moment: digest for moment, digest in piece["digests"].items() if moment == "step"}
    verdict = judge(runs[1]["other-batches"], original=trace, kind="resume", from_step=6)
    assert [each.code for each in reported(verdict)] == ["not-exact"]


def test_state_can_be_ignored_by_name(runs):
    assert not reported(verdict_of(runs, "ema", ignore="ema*"))


def test_fingerprints_that_were_stored_without_held_state_still_load(runs):
    trace = judge(runs[0]["ema"]).trace
    for each in trace.facts["fingerprints"]:
        del each["held"]
    assert any(event.held for event in runs[1]["ema"] if isinstance(event, Fingerprint))
    assert not reported(judge(runs[1]["ema"], original=trace, kind="resume", from_step=6))


def test_a_layer_that_was_unfrozen_on_schedule_is_not_taken_for_lost_weights(runs):
    trace = judge(runs[0]["list"]).trace
    then, now = (
        Fingerprint(**trace.facts["fingerprints"][2]),
        next(e for e in runs[1]["whole-list"] if type(e) is Fingerprint),
    )
    assert then.step == now.step and then.weights != now.weights
    assert not Checkpoints([then], 6).compare(then, now, 0.002, []).lost and not are_other_weights(then, now)
