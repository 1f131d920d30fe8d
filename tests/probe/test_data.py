"""The `data` check on real training scripts. Each rule has faulty scripts, and healthy ones that look like them."""

import dataclasses
from pathlib import Path

import pytest

from farm.events.data import WorkerBatches
from farm.events.probe import HookFailed
from tests.helpers.judging import judge, report
from tests.probe.test_hook_failures import probed

PROGRAMS = Path(__file__).parents[1] / "programs" / "data"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """For each case's name, the code that it must give and its events."""
    process, events = probed(tmp_path_factory.mktemp("data"), PROGRAMS / "run.py")
    assert not [each for each in events if isinstance(each, HookFailed)]
    found = {}
    for number, line in enumerate(process.stdout.splitlines()):
        name, code = line.split()
        own = [
            dataclasses.replace(e, rank=e.rank % 10) for e in events if e.rank is not None and e.rank // 10 == number
        ]
        found[name] = None if code == "None" else code, own
    return found


def said(events, checks=None, **stage):
    verdict = judge(events, checks, **stage)
    return [each for each in verdict.findings + verdict.warnings if each.check == "data"]


def line_of(source):
    file, number = source.rsplit(":", 1)
    return (PROGRAMS / Path(file).name).read_text().splitlines()[int(number) - 1].strip()


def test_each_fault_gives_its_code_and_no_other(cases):
    faulty = {name: [code] for name, (code, _) in cases.items() if code}
    assert {name: [each.code for each in said(cases[name][1])] for name in faulty} == faulty


def test_healthy_look_alikes_are_examined_and_pass(cases):
    healthy = {name: events for name, (code, events) in cases.items() if not code}
    assert {name: each.message for name, events in healthy.items() for each in said(events)} == {}
    assert {report(judge(events), "data").status for events in healthy.values()} == {"passed"}


def test_allow_silences_each_rule(cases):
    for code, events in cases.values():
        assert not code or not said(events, {"data": {"allow": [code]}})


def test_only_what_is_certainly_wrong_fails_the_stage(cases):
    failed = {name for name, (_, events) in cases.items() if report(judge(events), "data").status == "failed"}
    assert failed == {"streamed_by_workers-unsharded", "all_ignored-mean", "regression-mse"}


@pytest.mark.parametrize(
    ("name", "step", "part", "code", "advice"),
    [
        ("loader_epochs-no_set_epoch", 7, "data", "for x, y in loader", "set_epoch(epoch)"),
        ("loader_epochs-global_seed", 7, "data", "torch.manual_seed(", "seed once"),
        ("permutation_from_a_new_generator", 21, "data", "manual_seed(3)", "20 steps before"),
        ("own_batching-True", 7, "data", "random.Random(seed)", "seed once"),
        ("iterator_at_every_step-unshuffled", 2, "data", "next(iter(loader))", "outside the loop"),
        ("dropout_masks-evaluation", 6, "data", "torch.manual_seed(5)", "fork_rng"),
        ("augmented_by_workers-own_generator", 1, "data", "for x, y in loader", "Noisy.rng"),
        ("on_two_ranks-same_seed", 1, "data", "self.model(x)", "shard"),
        ("shifted-twice", 1, "loss", "F.cross_entropy(", "2 ahead"),
        ("regression-mse", 1, "loss", "nn.MSELoss()", "(8, 1)"),
        ("split_at-32", 6, "data", "self.model(x)", "16 of 32"),
    ],
)
def test_the_cause_gives_the_step_the_line_and_the_fix(cases, name, step, part, code, advice):
    (finding,) = said(cases[name][1])
    assert (finding.step, finding.cause.step, finding.cause.part) == (step, step, part)
    assert code in line_of(finding.cause.source)
    assert advice in finding.message and finding.cause.source in finding.message


def test_a_warning_and_its_cause_have_the_same_words_so_that_reports_say_it_once(cases):
    verdict = judge(cases["shifted-twice"][1], {"loss_drop": False})
    assert verdict.causes[0].message == verdict.warnings[0].message


def test_a_resumed_stage_counts_from_its_own_first_step(cases):
    assert [each.step for each in said(cases["shifted-twice"][1], kind="resume", from_step=20)] == [21]


def test_rollouts_of_an_rl_stage_are_not_taken_for_evaluations(cases):
    assert not said(cases["split_twice_with_no_names"][1], profile="rl")


def test_the_verdict_does_not_depend_on_when_workers_report(cases):
    events = sorted(cases["streamed_by_workers-unsharded"][1], key=lambda each: isinstance(each, WorkerBatches))
    assert [each.code for each in said(events)] == ["workers-share-batches"]


def test_the_note_says_what_was_examined_and_what_was_not_seen(cases):
    def note(name):
        return report(judge(cases[name][1]), "data").note

    assert note("padding-ignore_index") == "examined batches, targets, label shift, padding; did not see an evaluation"
    assert "evaluation samples" in note("split_at-48")
    assert "which ranks are data-parallel" in note("on_two_ranks-tensor_parallel")
