"""Scores a job in result.json against its entry in cases.json."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Score:
    outcome: str
    """`right`, `wrong cause` or `missed`; or the job's status if it could not be judged, such as `crashed`."""
    alarm: str = ""
    """The finding or warning that was scored, as in `warning loop/gradients-not-cleared`."""
    delay: int | None = None
    """Updates from the fault's onset to the step that the alarm gives. Only a right cause has one."""
    cause: str = ""


def alarms_of(stage):
    return [("finding", each) for each in stage["findings"]] + [("warning", each) for each in stage["warnings"]]


def label(kind, alarm):
    return f"{kind} {alarm['check']}/{alarm['code']}"


def alarm_behind(cause, stage):
    """The alarm that named this cause. A cause that came from a baseline explains the first alarm."""
    alarms = alarms_of(stage)
    for kind, alarm in alarms:
        own = alarm.get("cause")
        if own and (own["part"], own["where"]) == (cause["part"], cause["where"]):
            return kind, alarm
    return alarms[0]


def score(job, fault):
    if job["status"] not in ("passed", "regressed"):
        return Score(job["status"], cause=next((each["message"] for s in job["stages"] for each in s["findings"]), ""))
    # A reader looks at the stage that failed before one that only warned.
    stages = [stage for key in ("findings", "warnings") for stage in job["stages"] if stage[key]]
    if not stages:
        return Score("missed")
    stage = stages[0]
    if not stage["causes"]:
        return Score("wrong cause", label(*alarms_of(stage)[0]), cause="no cause was given")
    cause = stage["causes"][0]
    kind, alarm = alarm_behind(cause, stage)
    text = f"{cause['where']} {cause['message']}".strip()
    shown = f"{cause['part']}: {text}"
    if cause["part"] not in fault["parts"] or not re.search(fault["pattern"], text, re.IGNORECASE):
        return Score("wrong cause", label(kind, alarm), cause=shown)
    # An alarm with no step came at the end of its stage, and an infer stage follows the last update before it.
    ends = [each["last_step"] for each in reversed(job["stages"][: job["stages"].index(stage) + 1])]
    step = next((step for step in (alarm["step"], *ends) if step is not None), None)
    return Score("right", label(kind, alarm), None if step is None else max(step - fault["onset"], 0), shown)
