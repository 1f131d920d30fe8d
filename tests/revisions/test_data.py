import os
import subprocess
import sys
from pathlib import Path

import pytest

from farm.driver.options import Options
from farm.revisions import data
from farm.revisions.compare import compare
from farm.revisions.repository import Repository as Opened
from farm.revisions.trials import Trials
from farm.suite.loader import load_plan
from tests.revisions.repository import Repository
from tests.revisions.test_revisions import bisect

TRAINER = """
import os
scale = 1.0
for name in ("data/train.txt", "../corpus/text", "tables/extra.csv", "linked/file"):
    scale *= float(open(name).read())
assert not os.path.exists("out/weights"), "resumed"
os.makedirs("out", exist_ok=True), open("out/weights", "w").write("new"), open("data/cache", "w").write("new")
for step in range(1, 31):
    print(f"step={step} loss={(1 + 3 * 0.9**step) * scale:.5f}")
"""
SUITE = "jobs: [{name: toy, stages: [{kind: train, run: python train.py, checks: {speed: false}}]}]"
DATA = ["data/train.txt", "data/cache", "data/logs/day.txt", "tables/extra.csv", "../corpus/text", "../disk/file"]
DATA[:0] = [
    "out/tokenized/train.bin",
    "saved_tokenizer/vocab.json",
    "checkpoints/pretrained/bert.bin",
    "exp_demos/a.npz",
    "data/HDFS/latest/train.txt",
    "data/episodes/step_0.npz",
    "data/state_0.pkl",
    "data/code/a.py",
]
NOT_DATA = [
    "checkpoints/step_5/tokenizer/vocab.json",
    "checkpoints/model.bin",
    "out/finetune_pretrained/model.bin",
    "data/checkpoints/model.bin",
    "data/last.pt",
    "data/mine/step_100.pt",
    "out/data_aug/model.bin",
    "data/native/fast.so",
    "data/loaders/__init__.py",
    "out/weights",
    "data/prepare.py",
    "fast.so",
    "env/pyvenv.cfg",
    "build/lib/a.txt",
    "mine/ckpt.pt",
    "../other/a",
]


@pytest.fixture
def repository(tmp_path, write):
    repository = Repository(tmp_path / "work/repository")
    ignored = "data\nout\nenv\nbuild\n*.so\n*.csv\nmine\nlinked\nsaved_*\ncheckpoints\nexp_*\nresults\n"
    repository.commit({".gitignore": ignored, "train.py": TRAINER, "suite.yaml": SUITE, "tables/README": ""})
    for name in DATA + NOT_DATA:
        write(f"work/repository/{name}", "1")
    (repository.path / "linked").symlink_to(tmp_path / "work/disk")
    return repository


def contents(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize("budget", [0, 1000])
def test_a_copy_has_the_data_and_neither_code_nor_outputs(repository, tmp_path, monkeypatch, budget):
    monkeypatch.setattr(data, "MAX_COPIED_BYTES", budget)
    plan, before = load_plan(repository.path / "suite.yaml"), contents(tmp_path / "work")
    with Trials(None, Options(), Opened(repository.path), plan, tmp_path) as trials:
        root = trials.on_copy(plan, "HEAD", "one").folder
        assert all((root / name).exists() for name in [*DATA[:-1], "linked/file"])
        assert not any((root / name).exists() for name in NOT_DATA)
        assert (root / "data/cache").is_symlink() == (budget == 0)
        isolate = f"from farm.probe.isolation import prefer_copy; prefer_copy({str(repository.path)!r}, {str(root)!r})"
        script = f"{isolate}; import train; open('linked/file', 'a').write('0')"
        subprocess.run([sys.executable, "-c", script], cwd=root, check=True, capture_output=True)
        assert ((root / "data/cache").read_text(), (root / "linked/file").read_text()) == ("new", "10")
    assert contents(tmp_path / "work") == before


def test_the_working_trees_copy_has_its_changes(repository, tmp_path):
    (repository.path / "new.py").write_text("new")
    (repository.path / "train.py").write_text("changed")
    os.remove(repository.path / "tables/README")
    plan = load_plan(repository.path / "suite.yaml")
    with Trials(None, Options(), Opened(repository.path), plan, tmp_path) as trials:
        head, base = trials.on_copy(plan, None, "head").folder, trials.on_copy(plan, "HEAD", "base").folder
        assert [Path(head, name).read_text() for name in ("new.py", "train.py")] == ["new", "changed"]
        assert not (head / "tables/README").exists() and not (base / "new.py").exists()


def test_compare_and_bisect_find_the_data_and_a_failing_base_is_named(cluster, repository, tmp_path):
    worse = repository.commit({"train.py": TRAINER.replace("scale = 1.0", "scale = 1.1")})
    repository.commit({"train.py": "raise KeyError('broken')"})
    (repository.path / "train.py").write_text(TRAINER)
    plan, before = load_plan(repository.path / "suite.yaml"), contents(tmp_path / "work")
    assert compare(plan, Options(), "HEAD~2", None, None).exit_status == 0
    assert bisect(repository, "--good", "HEAD~2", "--bad", "HEAD~1", exit_status=0)["first_bad"] == worse
    result = compare(plan, Options(), "HEAD", None, None)
    message = result.jobs[0].stages[0].findings[0].message
    assert result.exit_status == 3 and message.startswith("the base does not pass") and "KeyError: 'broken'" in message
    assert contents(tmp_path / "work") == before


def test_what_looks_like_output_is_given_if_the_base_asks_for_it(cluster, repository, write):
    for name in ("results/a.txt", "results/b.txt", "results/ckpt.pt"):
        write(f"work/repository/{name}", "1")
    reads = 'open("results/a.txt"), open("results/b.txt")\n'
    repository.commit({"train.py": f'{reads}{TRAINER}assert not os.path.exists("results/ckpt.pt")'})
    result = compare(load_plan(repository.path / "suite.yaml"), Options(), "HEAD", None, None)
    assert result.exit_status == 0 and any("results/a.txt" in each for each in result.notices)


def test_a_crash_is_the_heads_fault_only_if_the_base_does_not_share_it(cluster, repository):
    repository.commit({"train.py": "import os\nopen(os.path.abspath('missing/train.txt'))"})
    plan = load_plan(repository.path / "suite.yaml")
    result = compare(plan, Options(), "HEAD", None, None)
    assert result.exit_status == 3 and result.jobs[0].stages[0].findings[0].message.startswith("the base does not pass")
    (repository.path / "train.py").write_text("raise KeyError('new')")
    assert compare(plan, Options(), "HEAD", None, None).exit_status == 1
