"""Batches do not repeat, targets fit their inputs, and evaluation samples are not trained on."""

from typing import Any

from farm.checks import data_repeats, data_targets
from farm.checks.data_overlap import OverlapRule
from farm.checks.data_problems import Problem
from farm.checks.rules import RuleCheck, RuleSettings
from farm.events import data as seen
from farm.events.probe import Replica
from farm.model.causes import Cause
from farm.model.context import Ending
from farm.model.verdict import Finding
from farm.series.names import HELD_OUT, words_of


class DataSettings(RuleSettings):
    codes = (
        "epochs-repeat", "batch-repeats", "seed-reset", "ranks-share-batches", "workers-share-batches",
        "augmentations-repeat", "targets-misaligned", "padding-in-loss", "no-targets", "loss-broadcasts",
        "labels-change", "evaluation-leak", "ranks-share-noise", "shards-overlap",
    )  # fmt: skip


class Data(RuleCheck[DataSettings]):
    name = "data"
    settings_model = DataSettings
    default_kinds = ("train", "resume")
    needs = ("batches", "modules")
    events = (
        seen.BatchDigest, seen.EpochBegan, seen.WorkerBatches, seen.Repeat, seen.Targets, seen.NoTargets,
        seen.LossBroadcast, seen.LabelsCompared, seen.Evaluated, Replica,
    )  # fmt: skip
    order = 5
    looks_for = "a batch that the probe could see"

    @classmethod
    def signature(cls, finding: Finding) -> object:
        return finding.code

    @classmethod
    def limits_of(cls, finding: Finding) -> list[float]:
        return []

    def start(self) -> None:
        self._ranks, self._workers = data_repeats.RankRule(), data_repeats.WorkerRule()
        self._targets, self._overlap = data_targets.TargetRule(), OverlapRule()
        self._epochs: dict[tuple[int | None, str], int] = {}
        self._saw_batches = self._saw_labels_again = self._is_compiled = self._has_ranks = False

    def concerns_this_stage(self) -> bool:
        """A saved log holds nothing about its data."""
        return bool(self.asked or self.judged or any(name.startswith("probe/") for name in self.stream.series))

    def on_event(self, event: Any) -> None:
        if isinstance(event, Replica):
            self._ranks.on_replica(event)
            return
        is_evidence = not (isinstance(event, seen.WorkerBatches) or getattr(event, "compiled", False))
        self.judged += is_evidence
        for problem in self._problems_in(event):
            if problem is not None:
                self._report(problem)
        self.note = self._describe()

    def _problems_in(self, event: Any) -> list[Problem] | list[Problem | None]:
        match event:
            case seen.BatchDigest():
                self._saw_batches, self._has_ranks = True, event.world > 1
                return [self._ranks.on_digest(event)]
            case seen.EpochBegan():
                key = event.rank, event.loader
                self._epochs[key] = self._epochs.get(key, 0) + 1
                return [*self._workers.on_epoch(event), self._overlap.on_epoch(event), self._ranks.on_epoch(event)]
            case seen.WorkerBatches():
                return self._workers.on_worker(event)
            case seen.Repeat():
                return [data_repeats.explain_repeat(event)]
            case seen.Targets():
                self._is_compiled |= event.compiled
                return self._targets.on_targets(event)
            case seen.NoTargets():
                return [data_targets.explain_no_targets(event)]
            case seen.LossBroadcast():
                return [data_targets.explain_broadcast(event)]
            case seen.LabelsCompared() if not self.stream.family.rl:
                self._saw_labels_again = True
                return [data_targets.judge_labels(event)]
            case seen.Evaluated() if not self.stream.family.rl:
                logs_evaluation = any(not HELD_OUT.isdisjoint(words_of(name)) for name in self.stream.series)
                return [self._overlap.on_evaluated(event, logs_evaluation)]
        return []

    def _report(self, problem: Problem) -> None:
        step = (self.stage.from_step or 0) + problem.update
        place = f" ({problem.source})" if problem.source else ""
        when = f"from step {step} on" if problem.lasts else f"at step {step}"
        message = f"{when}, {problem.fault}{place}; {problem.fix}"
        cause = Cause(part=problem.part, where=problem.where, source=problem.source, step=step)
        report = self.fail if problem.certain else self.warn
        if not problem.certain:
            message += f" ({self.how_to_allow(problem.code)})"
        report(message, code=problem.code, step=step, observed=problem.observed, expected=problem.expected, cause=cause)

    def _describe(self) -> str:
        losses = self._targets.losses
        examined = {
            "batches": self._saw_batches,
            "epoch order": max(self._epochs.values(), default=0) > 1,
            "ranks": self._ranks.compared,
            "loader workers": self._workers.compared,
            "targets": bool(losses),
            "label shift": any(each.get("offset") is not None for each in losses),
            "padding": any(each.get("padding") is not None for each in losses),
            "labels across epochs": self._saw_labels_again,
            "evaluation samples": self._overlap.compared,
        }
        missed = {
            "the model's inputs": not self._saw_batches,
            "a second epoch": max(self._epochs.values(), default=0) == 1,
            "which ranks are data-parallel": self._has_ranks and not self._ranks.compared,
            "targets under torch.compile": self._is_compiled and not losses,
            "an evaluation": not self._overlap.compared and not self.stream.family.rl,
        }
        parts = (("examined", examined), ("did not see", missed))
        lists = ((verb, ", ".join(name for name, is_so in names.items() if is_so)) for verb, names in parts)
        return "; ".join(f"{verb} {names}" for verb, names in lists if names)

    def finish(self, ending: Ending) -> None:
        if not self.judged:
            hidden = "torch.compile hides" if self._is_compiled else "the probe saw none of"
            self.note = f"{hidden} the model's inputs, and no DataLoader was trained on"
