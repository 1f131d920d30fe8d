"""`rank_sync` compares the weights, and the buffers that are learned state, on two real ranks."""

import dataclasses
from pathlib import Path

import pytest

from farm.events.probe import Replica, ReplicaBuffers
from tests.helpers.judging import findings, judge, report
from tests.probe.test_hook_failures import failures, probed

PROGRAM = Path(__file__).parents[1] / "programs" / "replica_buffers.py"
CASES = {"unsynced": True, "outside": True, "reduced": False, "broadcast": False, "after-the-step": False}
APART = {"averager": ("not run", 0), "by-hand": ("passed", 1), "never": ("failed", 0)}
# For each case, the code and some words of what is reported.
WEIGHTS = {
    "not-broadcast": ("replicas-differ", "began with different weights"),
    "own-rate": ("replicas-differ", "their learning rates are 0.1 and 0.2"),
    "head": ("not-wrapped", "in head.weight, head.bias, which no DDP wrapper holds"),
} | dict.fromkeys(("ensemble", "reduced-head", "sharded-head", "uneven"))


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    _, events = probed(tmp_path_factory.mktemp("buffers"), PROGRAM, ",".join(CASES | APART | WEIGHTS))
    assert not failures(events)
    return {
        case: [dataclasses.replace(e, rank=e.rank % 2) for e in events if e.rank // 2 == number]
        for number, case in enumerate(CASES | APART | WEIGHTS)
    }


def warnings(verdict):
    return [each for each in verdict.warnings if each.check == "rank_sync"]


@pytest.mark.parametrize("case", CASES)
def test_only_learned_buffers_that_nothing_keeps_equal_are_reported(events, case):
    verdict = judge(events[case])
    seen = [(each.code, each.step, each.cause.part, each.cause.where) for each in warnings(verdict)]
    assert seen == [("buffers-differ", 1, "ranks", "quantiser.codebook")] * CASES[case]
    assert report(verdict, "rank_sync").status == "passed"


@pytest.mark.parametrize("settings", [{"allow": "buffers-differ"}, {"ignore": "*.codebook"}])
def test_buffers_may_be_meant_to_differ(events, settings):
    assert not warnings(judge(events["unsynced"], {"rank_sync": settings}))


@pytest.mark.parametrize("case", APART)
def test_ranks_may_drift_apart_only_under_local_sgd(events, case):
    verdict = judge(events[case])
    assert (report(verdict, "rank_sync").status, len(warnings(verdict))) == APART[case]


@pytest.mark.parametrize("case", WEIGHTS)
def test_weights_that_are_meant_to_be_equal_are_told_from_those_that_are_not(events, case):
    verdict = judge(events[case])
    seen = findings(verdict, "rank_sync") + warnings(verdict)
    code, words = WEIGHTS[case] or (None, "")
    assert [each.code for each in seen] == [code] * bool(code) and all(words in each.message for each in seen)


def test_the_buffers_of_shards_are_not_compared():
    start = [Replica(update=0, rank=rank, checksums={"w": rank}) for rank in (0, 1)]
    later = [ReplicaBuffers(update=n, rank=rank, checksums={"b": n + rank}) for n in (1, 2, 3) for rank in (0, 1)]
    assert not warnings(judge(start + later))


def test_weights_that_differ_name_their_cause_and_can_be_allowed():
    events = [Replica(update=1, rank=rank, group="0-1", checksums={"w": rank}) for rank in (0, 1)]
    (finding,) = findings(judge(events), "rank_sync")
    assert (finding.cause.part, finding.cause.where) == ("ranks", "w")
    assert not findings(judge(events, {"rank_sync": {"allow": "replicas-differ"}}), "rank_sync")
