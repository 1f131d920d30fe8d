import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from farm.runner.masking import Masker
from farm.runner.workspace import prune
from farm.util.errors import InputError


def test_users_text_stays_text_and_the_job_gets_the_users_home(run_suite, tmp_path):
    ran = run_suite("""
        jobs:
          - name: "it's <b>a</b> ../job"
            matrix: {v: ["$(touch hit); ' ${{ x }}"]}
            env: {V: "${{ matrix.v }}"}
            stages:
              - kind: command
                run: printf '%s\\n' ${{ matrix.v }} "$V" $HOME "$PWD" "$(ls -A ${{ job.dir }})" $(which python)
    """)
    value = "$(touch hit); ' ${{ x }}"
    log = (ran.folder / ran.result.jobs[0].stages[0].folder / "log.txt").read_text()
    assert log.splitlines() == [
        value,
        value,
        os.environ["HOME"],
        str(tmp_path),
        "",
        str(Path(sys.executable).with_name("python")),
    ]
    assert not (tmp_path / "hit").exists()


def test_setup_runs_once_for_all_stages_and_its_failure_is_a_crash(run_suite):
    ran = run_suite("""
        jobs:
          - name: good
            env: {WORD: hello}
            setup: echo $WORD loss=nan | tee -a ${{ job.dir }}/log
            stages:
              - {kind: train, run: python fake.py}
              - {kind: command, run: "cat ${{ job.dir }}/log"}
          - {name: bad, setup: exit 4, stages: [{kind: command, run: "true"}]}
    """)
    assert ran.statuses == {"good": "passed", "bad": "crashed"}
    assert ran.log("good/command") == "hello loss=nan\n" and "`setup` exited with status 4" in ran.says("bad")


def test_secrets_reach_the_job_and_no_file(run_suite, monkeypatch, tmp_path):
    suite = """
        jobs:
          - name: has
            secrets: [TOKEN]
            stages:
              - kind: train
                run: >
                  test ${#TOKEN} = 11 && printf %s ${TOKEN:0:4} && sleep 0.1 && echo ${TOKEN:4} &&
                  python -c "import farm, os; farm.report(1, **{os.environ['TOKEN']: 1}); raise ValueError(os.environ['TOKEN'])"
          - {name: has-not, stages: [{kind: command, run: 'test -z "$TOKEN"'}]}
    """
    with pytest.raises(InputError, match="TOKEN, which is not set"):
        run_suite(suite)
    monkeypatch.setenv("TOKEN", "hunter-2026")
    ran = run_suite(suite)
    assert (
        "ValueError: ***" in ran.says("has")
        and ran.log("has").startswith("***\n")
        and ran["has-not"].status == "passed"
    )
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter-2026" in file.read_bytes()]


def test_a_secret_is_masked_however_the_stream_is_split():
    for size in range(1, 12):
        masker, data = Masker(["abcabd"]), b"abcabcabd abcab"
        parts = [masker.stream(data[at : at + size]) for at in range(0, len(data), size)]
        assert b"".join(parts) + masker.stream(b"", last=True) == b"abc*** abcab"


def wheel(folder, version):
    with zipfile.ZipFile(folder / f"tiny-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr("tiny.py", f"version = {version}")
        info = f"tiny-{version}.dist-info"
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")


def test_packages_get_an_environment_that_is_built_once(run_suite, tmp_path):
    wheel(tmp_path, 1)
    wheel(tmp_path, 2)
    suite = """
        jobs:
          - name: j
            matrix: {tiny: [1, 2]}
            packages: [--no-index --disable-pip-version-check --find-links=., "tiny==${{ matrix.tiny }}"]
            stages: [{kind: command, run: 'python -c "import tiny, farm; farm.report(1, v=tiny.version)"', checks: {assert: "v == ${{ matrix.tiny }}"}}]
    """
    first = run_suite(suite)
    assert first.result.status == "passed" and "Successfully installed" in first.log("j[tiny=1]")
    assert run_suite(suite).log("j[tiny=1]") == ""


BACKEND = """
    import pathlib, shutil

    def build_wheel(folder, *others, **named):
        (pathlib.Path("build") / "lib").mkdir(parents=True, exist_ok=True)
        with open(pathlib.Path("build") / "count", "a") as count:
            count.write("x")
        return pathlib.Path(shutil.copy(next(pathlib.Path().glob("*.whl")), folder)).name
"""


def test_a_local_package_is_built_once_for_each_state_of_its_source(cluster, write, tmp_path):
    from farm.api import run

    write("project/pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]')
    write("project/backend.py", BACKEND)
    suite = write(
        "project/suite.yaml",
        """
        jobs:
          - name: j
            packages: [--no-index --disable-pip-version-check --no-build-isolation, "."]
            stages:
              - {name: first, kind: command, run: 'test -z "$WRITE" || date +%N > output.txt'}
              - {name: second, kind: command, run: 'cd / && python -c "import tiny; print(tiny.version)"'}
        """,
    )

    def builds_and_version():
        assert run(suite, out=tmp_path / "project/out").status == "passed"
        return len((suite.parent / "build/count").read_text()), (
            suite.parent / "out/stages/j/second/log.txt"
        ).read_text()

    wheel(suite.parent, 1)
    first = builds_and_version()
    assert first[1] == "1\n" and builds_and_version() == first
    next(suite.parent.glob("*.whl")).unlink()
    wheel(suite.parent, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WRITE", "1")
        assert builds_and_version() == (2 * first[0], "2\n")


def other_python(version):
    for path in [shutil.which(f"python{version}"), *Path.home().glob(f".pyenv/versions/{version}*/bin/python")]:
        if path and subprocess.run([path, "-V"], capture_output=True).returncode == 0:
            return path
    pytest.skip(f"needs python{version}")


@pytest.mark.parametrize(
    ("version", "notices"), [("3.9", []), ("3.8", ["the probe is off: it needs Python 3.9 or later"])]
)
def test_another_interpreter(run_suite, version, notices):
    reports = "import farm; farm.report(1, x=1);" * (not notices)
    ran = run_suite(f"""
        jobs:
          - name: j
            python: {other_python(version)}
            stages: [{{kind: train, run: 'python -c "{reports}import sys; print(sys.version)" && python fake.py'}}]
          - {{name: absent, python: python2.1, stages: [{{kind: command, run: x}}]}}
    """)
    assert ran.statuses == {"j": "passed", "absent": "error"}
    assert ran.log("j").startswith(version) and ran["j"].notices == notices


def test_every_probe_file_parses_on_the_oldest_python():
    package = Path(__file__).parents[2] / "farm"
    files = [package / "__init__.py", package / "channel.py", *package.glob("probe/**/*.py")]
    script = "import ast, sys; [ast.parse(open(name).read()) for name in sys.argv[1:]]"
    assert subprocess.run([other_python("3.9"), "-c", script, *files]).returncode == 0


def test_metric_files_patterns_and_the_users_own_check(run_suite, write):
    write(
        "mine.py",
        """
        from farm.checks import Check, Settings

        class Limit(Settings):
            above: float

        class Hot(Check):
            settings_model = Limit

            def follow(self, series):
                def add(step, value):
                    self.judged += 1
                    if value > self.settings.above:
                        self.fail(f"{value:.2f} is too hot", step=step)
                    1 / self.settings.above
                    while self.settings.above == 99:
                        pass
                return add if series.name == "loss" else None
        """,
    )
    ran = run_suite("""
        jobs:
          - name: file
            stages:
              - kind: train
                run: (echo step,loss; for i in {1..600}; do echo $i,$([ $i = 5 ] && echo nan || echo 1); sleep 0.1; done) > ${{ job.dir }}/m.csv
                metrics: ${{ job.dir }}/*.csv
          - name: pattern
            stages: [{kind: train, run: python fake.py nan=4 | tr = @, patterns: 'step@(?P<step>\\d+) loss@(?P<loss>\\S+)'}]
          - name: own
            matrix: {above: [9, 2, 0, 99]}
            stages: [{kind: train, run: python fake.py, checks: {"mine.py:Hot": {above: "${{ matrix.above }}"}}}]
    """)
    assert list(ran.statuses.values()) == ["regressed", "regressed", "passed", "regressed", "error", "error"]
    assert "took over 10 s" in ran.says("own[above=99]")
    assert (ran["file"].findings[0].step, ran["file"].stopped_early, ran["pattern"].findings[0].step) == (5, True, 4)
    assert ran.says("own[above=2]") == "Hot: 3.81 is too hot" and "ZeroDivisionError" in ran.says("own[above=0]")


def test_old_job_folders_go_and_failed_ones_later(tmp_path):
    ages = {"new/passed": 1, "old/passed": 3, "old/failed": 3, "ancient/failed": 15}
    for name, days in ages.items():
        (job := tmp_path / "jobs" / name).mkdir(parents=True)
        (job / job.name).touch()
        for path in (job, job.parent):
            os.utime(path, (time.time() - days * 86400,) * 2)
    prune(tmp_path)
    assert [name for name in ages if (tmp_path / "jobs" / name).exists()] == ["new/passed", "old/failed"]
