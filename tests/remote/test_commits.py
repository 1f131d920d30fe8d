import os

import pytest

from farm.remote import commits
from farm.revisions.repository import Repository as Received
from farm.util.errors import InputError
from tests.revisions.repository import Repository


def send(folder, tmp_path):
    commits.pack_commits(folder, tmp_path / "commits.zip")
    commits.unpack_commits(tmp_path / "commits.zip", tmp_path / "head")
    return Received(tmp_path / "head")


def test_earlier_commits_arrive_with_their_submodules_and_without_the_users_settings(tmp_path):
    library, repository = Repository(tmp_path / "library"), Repository(tmp_path / "repo")
    library.commit({"version": "1"})
    repository.git("submodule", "add", str(library.path), "vendor/library")
    repository.git("remote", "add", "origin", "https://user:password@localhost/repo")
    good = repository.commit({"ci/suite.yaml": ""})
    library.commit({"version": "2"})
    repository.git("submodule", "update", "--remote")
    bad = repository.commit({})
    received = send(repository.path / "ci", tmp_path)
    assert list(received.between(good, bad)) == [bad]
    for commit, version in ((good, "1"), (bad, "2")):
        received.copy(commit, tmp_path / commit)
        assert (tmp_path / commit / "vendor/library/version").read_text() == version
    assert "password" not in (tmp_path / "head/.git/config").read_text()


def test_a_shallow_clone_sends_what_it_has(tmp_path):
    repository = Repository(tmp_path / "repo")
    made = [repository.commit({"notes": str(number)}) for number in range(3)]
    repository.git("clone", "--depth=2", f"file://{repository.path}", "../shallow")
    assert list(map(send(tmp_path / "shallow", tmp_path).has, made)) == [False, True, True]


def test_fewer_commits_go_if_all_would_be_too_large(tmp_path, monkeypatch):
    repository = Repository(tmp_path / "repo")
    made = [repository.commit({"data": text}) for text in (os.urandom(50_000).hex(), *"0123456789")]
    monkeypatch.setattr(commits, "MAX_BYTES", 40_000)
    assert list(map(send(repository.path, tmp_path).has, made[:2])) == [False, True]
    monkeypatch.setattr(commits, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="--address auto"):
        send(repository.path, tmp_path)
