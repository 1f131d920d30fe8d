from farm.model.result import JobResult, RunResult, StageResult
from farm.model.verdict import Finding
from farm.reports import github


def job(name, status, *codes, message="it broke"):
    findings = [Finding(check="c", code=code, message=message) for code in codes]
    return JobResult(name=name, status=status, stages=[StageResult(name="train", status=status, findings=findings)])


def test_the_ten_annotations_go_to_the_worst_stages_one_each():
    jobs = [job(f"lost{n}", "error", "lost") for n in range(12)]
    jobs += [
        job("crash", "crashed", "exit"),
        job("many", "regressed", *"abcdefghijkl"),
        job("nan", "regressed", "not-finite"),
    ]
    *errors, notice = github.annotations(RunResult(status="regressed", jobs=jobs))
    assert [each.split("=")[1].split()[0] for each in errors] == [
        "nan",
        "many",
        "crash",
        *(f"lost{n}" for n in range(7)),
    ]
    assert notice.startswith("::notice::") and "16 more" in notice
    assert len(github.annotations(RunResult(status="error", jobs=jobs[:10]))) == 10


def test_a_summary_fits_with_the_worst_first_and_says_what_it_leaves_out():
    jobs = [job(f"lost{n}", "error", *"abc", message="<é>" * 500) for n in range(600)]
    result = RunResult(status="regressed", jobs=[job("fine", "passed"), *jobs, job("nan", "regressed", "not-finite")])
    for room in (1 << 20, 20_000):
        text = github.job_summary(result) if room == 1 << 20 else github.job_summary(result, room)
        rows = [line for line in text.splitlines() if line.startswith("| ")][1:]
        assert len(text.encode()) <= room and rows[0].startswith("| nan ")
        assert f"leaves out {602 - len(rows)} stages" in text
    assert github.job_summary(result, 10) == ""
    assert "leaves out" not in github.job_summary(RunResult(status="error", jobs=jobs[:5]))
