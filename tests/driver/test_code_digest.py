from farm.driver.code_digest import code_digest


def test_the_digest_follows_the_code_and_not_what_a_job_writes(tmp_path):
    (tmp_path / "train.py").write_text("lr = 1")
    (tmp_path / ".gitignore").write_text("out.json")
    first = code_digest(tmp_path, None, False)
    for name in ("train.log", "out.json"):
        (tmp_path / name).write_text("1")
    assert first and code_digest(tmp_path, None, False) == first != code_digest(tmp_path, "abc", False)
    (tmp_path / "train.py").write_text("lr = 2")
    assert code_digest(tmp_path, None, False) != first
