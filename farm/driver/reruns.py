"""Carries the jobs that `--rerun-failed` does not run again into the new result of the same folder."""

from collections.abc import Collection

from farm.driver.dead_runs import DRIVER_DIED
from farm.model.paths import RunFolder
from farm.model.result import RunResult
from farm.util.text import show_names


def keep_jobs(result: RunResult, folder: RunFolder, names: Collection[str]) -> None:
    """Adds these jobs of the folder's result to `result`, each in its old place."""
    if not names:
        return
    earlier = folder.read_result()
    earlier.close_unfinished("error", DRIVER_DIED)
    earlier.update_job_statuses()
    kept = [job for job in earlier.jobs if job.name in names]
    by_origin: dict[str, list[str]] = {}
    for job in kept:
        if job.kept_from is None:
            job.kept_from, job.kept_commit = earlier.run, earlier.commit
        other_commit = (
            f", at commit {job.kept_commit[:10]}" if job.kept_commit and job.kept_commit != result.commit else ""
        )
        by_origin.setdefault(f"{job.kept_from}{other_commit}", []).append(job.name)
    result.notices += [f"not run again, but kept from run {run}: {show_names(jobs)}" for run, jobs in by_origin.items()]
    places = {job.name: index for index, job in enumerate(earlier.jobs)}
    result.jobs = sorted(result.jobs + kept, key=lambda job: places.get(job.name, len(places)))
