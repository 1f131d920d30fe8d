import json

import jsonschema
import pytest
from ruamel.yaml import YAML

import farm.jobs
from farm.model.plan import Resources
from farm.suite.loader import load_plan
from farm.suite.schema import suite_schema
from farm.util.errors import InputError

SUITE = """
name: nightly
x-shared: &shared {timeout: 1h30m}
defaults:
  resources: {cpus: 2}
  stall: 5m
  env: {A: no, B: 3.10}
  checks: {assert: loss < 9, speed: false}
jobs:
  - name: gpt
    matrix:
      zero: [1, 3]
      python: [3.10, 1e-4]
      exclude: [{zero: 3, python: 1e-4}]
      include: [{zero: 1, gpus: 2}, {zero: 3, gpus: 4}, {zero: 2, python: x, gpus: 1}]
    resources: {gpus: "${{ matrix.gpus }}"}
    stages:
      - {kind: infer, run: c, needs: [convert]}
      - <<: *shared
        kind: train
        needs: []
        run: a ${{ matrix.zero }}
        checkpoint: ${{ job.dir }}/${{ matrix.zero }}
        checks: {assert: [lr > 0]}
      - {kind: resume, run: b, from_step: 5, env: {A: yes}}
      - {kind: convert, run: c, resources: {gpus: 0}}
"""


def test_a_suite_becomes_a_plan(write):
    plan = load_plan(write("s.yaml", SUITE))
    names = [
        "gpt[zero=1,python=3.10]",
        "gpt[zero=1,python=1e-4]",
        "gpt[zero=3,python=3.10]",
        "gpt[zero=2,python=x,gpus=1]",
    ]
    assert [job.name for job in plan.jobs] == names
    train, resume, convert, infer = plan.jobs[2].stages
    assert (train.resources, convert.resources) == (Resources(cpus=2, gpus=4), Resources(cpus=2))
    assert (train.timeout, train.info.stall, infer.info.stall) == (5400, 300, None)
    assert (train.env, resume.env) == ({"A": "no", "B": "3.10"}, {"A": "yes", "B": "3.10"})
    assert train.checks == {"assert": ["loss < 9", "lr > 0"], "speed": False}
    assert "assert" not in infer.checks
    assert (resume.resumes, train.info.resumed_at) == ("train", (5,))
    assert convert.info.source_checkpoint == "${{ job.dir }}/3"
    assert train.run == "a ${{ matrix.zero }}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_saved_on_windows_it_is_the_same_plan(write, encoding):
    path = write("s.yaml", SUITE)
    plan = load_plan(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert load_plan(path) == plan


def test_selection_and_cpu(write):
    plan = load_plan(write("s.yaml", SUITE), select=["zero=3"], cpu=True)
    assert [(job.name, job.stages[0].resources.gpus) for job in plan.jobs] == [("gpt[zero=3,python=3.10]", 0)]
    assert plan.jobs[0].stages[0].gpus_written == 4
    with pytest.raises(InputError, match="no job's name contains 'bert'"):
        load_plan(plan.path, select=["bert"])


def stage(*lines):
    return "jobs:\n  - name: a\n    stages:\n      - kind: train\n        run: x\n" + "".join(
        f"        {x}\n" for x in lines
    )


BOMB = "x-0: &a0 [1,1,1,1,1,1,1,1,1]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
WIDE = "jobs:\n  - name: a\n    matrix:\n" + "".join(f"      m{n}: [1,2,3,4,5,6,7,8,9]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (stage("stepz: 5"), r"s.yaml:6: jobs\[0\].stages\[0\].stepz: unknown key; did you mean 'steps'"),
        (stage("resources: {gpu: 1}"), ":6: .*did you mean 'gpus'"),
        (stage("resources: {gpus: 1.5}"), "GPUs come whole"),
        (stage("steps: many"), ":6: .*valid integer, not 'many'"),
        (stage("timeout: soon"), "not a duration"),
        (stage("run: y"), ":6: .*duplicate key; it is also on line 5"),
        (stage("checks: {finit: true}"), ":6: .*did you mean 'finite'"),
        (stage("checks:", "  grad_sync: {evry: 2}"), ":7: .*did you mean 'every'"),
        (stage("checks: {grad_sync: true}"), "every: this key is required"),
        (stage("checks: {assert: ['loss = 1']}"), "not of the form"),
        (stage("checks: {'mine.py:X': true}"), "mine.py was not found"),
        (stage("patterns: '(?P<loss>'"), "not a regular expression"),
        (stage("needs: [trian]"), "no stage 'trian'; did you mean 'train'"),
        (stage("needs: [train]"), ":6: .*a cycle: train needs train"),
        (stage("from_step: 5", "steps: 5"), "must be above from_step"),
        (stage("checkpoint: ${{ job.dri }}"), ":6: .*did you mean 'job.dir'"),
        (stage("checkpoint: ${{ job.dir"), "not closed"),
        (stage() + "      - {kind: train, run: y}\n", "two stages are called 'train'"),
        (stage().replace("train", "trian"), "did you mean 'train'"),
        (stage() + stage().removeprefix("jobs:\n"), "two jobs are called 'a'"),
        ("job: []", "did you mean 'jobs'"),
        ("", "a suite is a mapping"),
        ("jobs: [5]", "expected keys with values"),
        ("jobs:\n\t- a", ":2: not valid YAML.*tabs"),
        ("jobs: &a [*a]", "refers to a value that contains it"),
        ("jobs: " + "[" * 5000, "nested deeper"),
        (BOMB, "more than 200,000 values"),
        (WIDE, "the limit is 4,096"),
        ("#" * 1_000_001, "larger than the limit"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_wrong_suite_is_refused_with_its_place(write, text, expected):
    with pytest.raises(InputError, match=expected):
        load_plan(write("s.yaml", text))


def stages_that_need(**needs):
    stages = [{"name": name, "kind": "command", "run": "x", "needs": list(each)} for name, each in needs.items()]
    return json.dumps({"jobs": [{"name": "job", "stages": stages}]})


def test_of_the_stages_that_are_ready_the_first_in_the_file_comes_first(write):
    plan = load_plan(write("s.yaml", stages_that_need(a="c", b="", c="b", d="")))
    assert [each.name for each in plan.jobs[0].stages] == ["b", "c", "a", "d"]


def test_a_cycle_is_named_in_the_direction_of_its_needs(write):
    with pytest.raises(InputError, match="a cycle: a needs c needs b needs a"):
        load_plan(write("s.yaml", stages_that_need(a="c", b="a", c="b")))


def test_killing_by_name_is_warned_about(write):
    assert "ray stop" in load_plan(write("s.yaml", stage().replace("run: x", "run: x; ray stop"))).warnings[0]
    assert not load_plan(write("s.yaml", stage().replace("run: x", "run: python no_pkill.py"))).warnings


def test_the_schema_takes_good_suites_and_refuses_a_wrong_key():
    schema = json.loads(json.dumps(suite_schema()))
    bundled = [open(f"{farm.jobs.__path__[0]}/{name}.yaml").read() for name in ("demo", "nightly")]  # noqa: SIM115
    for text in (SUITE, *bundled):
        jsonschema.validate(YAML(typ="safe").load(text), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(YAML(typ="safe").load(stage("checks: {finite: {nope: 1}}")), schema)
