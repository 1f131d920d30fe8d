"""The fault zoo: faults from public bug reports, and healthy runs that look broken."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

FOLDER = Path(__file__).parent
DIR = "${{ job.dir }}"


@dataclass(frozen=True)
class Case:
    name: str
    checks: tuple = ()
    """Those that may catch it. None for a healthy case."""
    says: str = ""
    onset: int | None = None
    """The first step that it affects, where it shows during training."""
    stages: str = "train"
    baseline: bool = False
    """It needs three healthy nights first."""
    train: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)


TWO_RANKS = {"processes": 2}
EVERY_TWO = {"checks": {"grad_sync": {"every": 2}}}
FAULTS = [
    Case("loss-not-divided", ("baseline",), "above", 1, baseline=True),
    Case("one-micro-batch-kept", ("baseline", "loop"), "", 1, baseline=True),
    Case("steps-every-micro-batch", ("grad_sync",), "1 micro-batch", 1, train=EVERY_TWO),
    Case("all-frozen", ("grad_norm",), "has been 0", 1),
    Case("detached-layers", ("weights",), "mlp.1.weight", 1),
    Case("layer-left-out", ("weights",), "qkv.weight", 1),
    Case("nan-gradients", ("finite",), "NaN", 25),
    Case("bf16-optimizer-state", ("weights",), "bfloat16", 1, baseline=True),
    Case("bypasses-ddp", ("rank_sync",), "different weights", 1, train=TWO_RANKS),
    Case("scheduler-twice", ("baseline",), "", 2, baseline=True),
    Case("resume-loses-scheduler", ("resume",), "scheduler", 21, "train resume"),
    Case("resume-loses-moments", ("resume",), "optimizer", 21, "train resume"),
    Case("resume-corrupts-optimizer", ("resume",), "optimizer", 21, "train resume"),
    Case("resume-loses-rng", ("resume",), "RNG", 21, "train resume", baseline=True),
    Case("resume-reshuffles", ("resume",), "data order", 21, "train resume", baseline=True),
    Case("resume-makes-no-step", ("progress", "resume"), "step", None, "train resume"),
    Case("checkpoint-not-found", ("resume",), "starts at step 1", 1, "train resume"),
    Case("wrapper-prefix", ("state_keys",), "_orig_mod.", None, "train convert infer"),
    Case("tied-not-loaded", ("state_keys",), "head.weight", None, "train convert infer"),
    Case("saved-ungathered", ("checkpoint",), "empty", None, "zero-weights"),
    Case("shard-elsewhere", ("checkpoint",), "rank 1", None, "zero-shards"),
    Case("no-final-checkpoint", ("checkpoint",), "step 45"),
    Case("converter-skips", ("checkpoint",), "mlp.3", None, "train convert"),
    Case("normalisation-skipped", ("inference",), "differs", None, "train convert infer"),
    Case("dropout-in-eval", ("inference",), "differs", None, "train convert infer"),
    Case(
        "stale-rollout-weights",
        ("assert",),
        "logprob_gap",
        25,
        train={"checks": {"assert": ["max(logprob_gap) < 0.01"]}},
        env={"ROLLOUT": "1"},
    ),
    Case("mask-lost", ("modes",), "no causal mask", 1),
    Case("graph-kept", ("memory",), "grows", 1),
    Case("slower", ("speed",), "times the usual", 1, baseline=True),
    Case("lone-collective", ("progress",), "rank 1 is at", 25, train=TWO_RANKS | {"stall": "5s"}),
]
# For the faults in train and resume stages, the parts that the first cause may have, and what it must name.
CAUSES = {
    "loss-not-divided": ("loss backward", "2 times|divided"),
    "one-micro-batch-kept": ("backward", "zero_grad"),
    "steps-every-micro-batch": ("backward optimizer", "micro-batch"),
    "all-frozen": ("model backward", "frozen"),
    "detached-layers": ("backward forward", r"mlp\b"),
    "layer-left-out": ("optimizer", "qkv.weight"),
    "nan-gradients": ("backward", "position"),
    "bf16-optimizer-state": ("precision", "bfloat16"),
    "bypasses-ddp": ("ranks", "DDP"),
    "scheduler-twice": ("schedule", "schedul"),
    "resume-loses-scheduler": ("state schedule", "scheduler"),
    "resume-loses-moments": ("state", "optimizer"),
    "resume-corrupts-optimizer": ("state", "optimizer"),
    "resume-loses-rng": ("state", "RNG"),
    "resume-reshuffles": ("state data", "data order"),
    "resume-makes-no-step": ("state data", "step"),
    "checkpoint-not-found": ("state", "checkpoint|starts"),
    "saved-ungathered": ("state", "empty"),
    "shard-elsewhere": ("state", "rank 1"),
    "no-final-checkpoint": ("state", "step 45"),
    "stale-rollout-weights": ("state", "rollout"),
    "mask-lost": ("forward", "is_causal"),
    "graph-kept": ("backward", "`kept`"),
    "slower": ("environment", "sleep"),
    "lone-collective": ("ranks", "collective"),
}
HEALTHY = [
    Case("loss-scaling"),
    Case("reinforcement", stages="reinforce"),
    Case("warm-up-from-zero"),
    Case("tied-weights", stages="train resume convert infer"),
    Case("short-window", train=EVERY_TWO),
    Case("fourth-digit", baseline=True),
    Case("slow-evaluations", baseline=True),
    Case("pipeline-ranks", train=TWO_RANKS),
    Case("frozen-on-purpose"),
    Case("idle-experts"),
    Case("one-spike"),
    Case("two-optimizers"),
    Case("zero-gathered", stages="zero-weights"),
    Case("zero-sharded", stages="zero-shards"),
]

_ZERO = {"kind": "train", "run": f"python zero.py {DIR}", "steps": 25, **TWO_RANKS}
_STAGES = {
    "train": {"kind": "train", "run": f"python train.py {DIR}", "steps": 60, "checkpoint": f"{DIR}/final.pt"},
    "resume": {"kind": "resume", "run": f"python train.py {DIR} {DIR}/middle.pt", "from_step": 20, "steps": 60},
    "convert": {"kind": "convert", "run": f"python export.py convert {DIR}", "checkpoint": f"{DIR}/model.safetensors"},
    "infer": {
        "kind": "infer",
        "run": f"python export.py infer {DIR}",
        "outputs": f"{DIR}/out.json",
        "checks": {"inference": {"matches": f"{DIR}/expected.json"}},
    },
    "reinforce": {"kind": "train", "run": "python reinforce.py", "steps": 60, "profile": "rl"},
    "zero-weights": _ZERO | {"checkpoint": f"{DIR}/weights.pt"},
    "zero-shards": _ZERO | {"checkpoint": f"{DIR}/shards"},
}


def job_for(case, planted=True, watched=True, step_seconds=0.05):
    """The case as a job of a suite. Unwatched, each stage is a bare command that runs to its end, or for a minute."""
    stages = [_STAGES[name] | (case.train if name == "train" else {}) for name in case.stages.split()]
    stages = [stage | {"run": f"cd {json.dumps(str(FOLDER))} && {stage['run']}"} for stage in stages]
    if not watched:
        bare = {"kind": "command", "timeout": "60s"}
        stages = [{"name": s["kind"], "run": s["run"], "processes": s.get("processes"), **bare} for s in stages]
    env = case.env | {"FAULT": case.name * planted, "STEP_SECONDS": step_seconds, "PYTHONDONTWRITEBYTECODE": 1}
    return {"name": case.name, "env": env, "resources": {"gpus": 1, "cpus": 1}, "stages": stages}


def suite(cases, **options):
    """A suite with one job for each case. It is written as JSON, which is also YAML."""
    return json.dumps({"name": "zoo", "jobs": [job_for(case, **options) for case in cases]})


def first_finding(job):
    """The stage that failed and its first finding, from result.json."""
    return next(((stage, stage["findings"][0]) for stage in job["stages"] if stage["findings"]), (None, None))


def is_caught(case, job):
    stage, _ = first_finding(job)
    findings = stage["findings"] if job["status"] == "regressed" else []
    return any(each["check"] in case.checks and case.says in each["message"] for each in findings)


def is_explained(case, job):
    stage, _ = first_finding(job)
    parts, words = CAUSES[case.name]
    first = (stage["causes"] if stage else [])[:1]
    return any(
        each["part"] in parts.split() and re.search(words, f"{each['where']} {each['message']}") for each in first
    )
