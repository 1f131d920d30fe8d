"""A part of the zoo that touches every check that needs the probe or a file. tests/benchmarks/zoo.py runs it all."""

from dataclasses import asdict

from tests.zoo.cases import FAULTS, HEALTHY, is_caught, suite

QUICK = {
    "layer-left-out",
    "bypasses-ddp",
    "resume-loses-moments",
    "resume-loses-rng",
    "resume-reshuffles",
    "graph-kept",
}
QUICK |= {"shard-elsewhere", "loss-scaling", "idle-experts", "two-optimizers", "warm-up-from-zero", "tied-weights"}


def test_faults_are_caught_and_look_alikes_pass(run_suite):
    cases = [case for case in FAULTS + HEALTHY if case.name in QUICK]
    ran = run_suite(suite(cases, step_seconds=0.005))
    outcomes = {
        case.name: is_caught(case, asdict(job)) if case.checks else job.status == "passed"
        for case, job in zip(cases, ran.result.jobs, strict=True)
    }
    assert outcomes == dict.fromkeys(QUICK, True)
