"""What a process sees of its stage's GPUs, when a launcher or the script sets CUDA_VISIBLE_DEVICES."""

import itertools
import os
import sys

import pytest

from tests.probe.test_hook_failures import probed


@pytest.fixture
def confine(monkeypatch):
    monkeypatch.setenv("FARM_STAGE", "{}")
    from farm.probe import stage

    def confine(own, asked):
        monkeypatch.setitem(stage.STAGE, "devices", own.split(","))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", asked)
        stage.confine_gpus()
        return os.environ["CUDA_VISIBLE_DEVICES"]

    return confine


def test_ranks_that_ask_for_distinct_gpus_get_distinct_ones(confine):
    for ids in itertools.chain.from_iterable(itertools.combinations("012345", count) for count in (2, 3, 4)):
        own, counted = ",".join(ids), list(map(str, range(len(ids))))
        rotations = [",".join(counted[rank:] + counted[:rank]) for rank in range(len(ids))]
        for asked in (counted, ids, rotations):
            given = [confine(own, each) for each in asked]
            assert sorted(each[0] for each in given) == list(ids), (own, asked)
            # It is corrected again when torch is imported, and in each child process.
            assert [confine(own, each) for each in given] == given


@pytest.mark.parametrize(
    ("own", "asked", "given"),
    [
        ("10,2,3", "0,1,2", "2,3,10"),
        ("2,3", "0,1,2,3", "2,3"),
        ("2,3", "1", "3"),
        ("1,2,5,6", "0,3", "5,6"),
        ("2,3", "6", "2"),
        ("2,3", "7", "3"),
        ("1,2,3", "0,6", "1,2"),
        ("GPU-a,GPU-b", "1", "GPU-b"),
        ("2,3", "GPU-z", "2,3"),
        ("2,3", "", ""),
        ("2,3", "-1", "-1"),
    ],
)
def test_a_process_stays_on_its_stages_gpus(confine, own, asked, given):
    assert confine(own, asked) == given


def test_a_launcher_that_gives_each_rank_its_number(tmp_path):
    show = f"{sys.executable} -c 'import os; print(os.environ[\"CUDA_VISIBLE_DEVICES\"])'"
    script = f"CUDA_VISIBLE_DEVICES=0 {show}; CUDA_VISIBLE_DEVICES=1 {show}"
    process, _ = probed(tmp_path, "-c", script, python="sh", devices=["1", "2"])
    assert sorted(process.stdout.split()) == ["1", "2"]
