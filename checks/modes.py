"""A model trains in train mode, evaluates in eval mode without randomness, and does not see the token to predict."""

from collections.abc import Callable

from farm.checks.rules import RuleCheck, RuleSettings
from farm.events import Metrics
from farm.events.modes import EvalModeUsed, EvalPass, ModeEvent, NextTokenPass, TrainingMode, TrainModePass
from farm.model.causes import Cause
from farm.model.context import Ending
from farm.series.names import HELD_OUT, Kind, words_of
from farm.series.stream import Listener, Series
from farm.util.text import plural

# The probe's events and the log's lines arrive apart, so each waits this many updates for the other.
_PATIENCE = 2
_MAX_WAITING = 64
_RANDOMNESS = {
    "dropout": "applies dropout in eval mode{at}, so its output is random; pass `training=self.training` to F.dropout",
    "attention dropout": "applies attention dropout in eval mode{at}, so its output is random; pass "
    "`dropout_p=p if self.training else 0.0`",
    "train-mode layer": "applies dropout{at} although its model is in eval mode, so the output is random; make it a "
    "submodule in `__init__`, and call `eval()` after adding it",
    "noise": "draws random numbers in eval mode{at}, so inference does not repeat; draw them only `if self.training`",
}
_LEAKS = {
    "no mask": "attends with no causal mask{at}; pass `is_causal=True` or a causal mask",
    "wrong mask": "has an attention mask that leaves later positions visible{at}; check the mask's diagonal, its "
    "dtype and whether True hides or shows a position",
    "softmax": "gives attention weight to later positions{at}; apply a causal mask before a softmax over the keys",
    "bidirectional": "is bidirectional{at}; set `bidirectional=False`",
    "convolution": "is a convolution that is padded on both sides{at}; pad it on the left only, to make it causal",
    "outputs": "gives other outputs at the first position for samples that begin with the same token{at}; look for a "
    "missing causal mask, a wrong `batch_first`, or a mean or a norm over the sequence",
    "gradients": "makes outputs depend on later positions{at}; look for a mean, a norm, a softmax or a router over the "
    "sequence, or a wrong `batch_first`",
}


class ModesSettings(RuleSettings):
    codes = ("trains-in-eval-mode", "evaluates-in-train-mode", "random-at-inference", "sees-future-tokens")


class Modes(RuleCheck[ModesSettings]):
    name = "modes"
    settings_model = ModesSettings
    kinds = default_kinds = ("train", "resume", "infer")
    needs = ("modules",)
    events = (TrainingMode, TrainModePass, EvalModeUsed, EvalPass, NextTokenPass, Metrics)
    order = 12
    looks_for = "a call of a torch module that the probe could see"

    def start(self) -> None:
        self._waiting: list[Callable[[], None]] = []
        """Rules that need the names of the script's metrics, which show what kind of training this is."""
        self._unexplained: TrainModePass | None = None
        self._updates = 0
        self._logged = self._has_probe = self._used_eval_mode = False
        self._evaluation: tuple[str, int] | None = None
        """The first held-out metric, and the number of updates when it came."""
        self._examined: dict[type[ModeEvent], str] = {}

    def concerns_this_stage(self) -> bool:
        return self.asked or self._has_probe or self.stream.updates > 0

    def follow(self, series: Series) -> Listener | None:
        is_held_out = series.kind in (Kind.EVAL_LOSS, Kind.EVAL) and not HELD_OUT.isdisjoint(words_of(series.name))
        if is_held_out and self._evaluation is None:
            self._evaluation = series.name, self._updates
        return None

    def on_event(self, event: ModeEvent | Metrics) -> None:
        if isinstance(event, Metrics):
            if event.source == "probe":
                self._updates += not event.rank
                self._judge_waiting(ended=False)
            else:
                self._logged = True
            return
        self._has_probe = True
        if isinstance(event, EvalModeUsed):
            self._used_eval_mode = True
            return
        self.judged += 1
        if isinstance(event, NextTokenPass):
            self._judge_causality(event)
        elif isinstance(event, TrainingMode):
            said = f"the mode of {event.layers} in training" if event.layers else "training (no dropout or batch norm)"
            self._examined.setdefault(TrainingMode, said)
            if event.module:
                self._when_family_is_known(lambda: self._judge_training(event))
        elif isinstance(event, TrainModePass):
            self._examined[TrainModePass] = "passes without gradients in train mode"
            self._when_family_is_known(lambda: self._judge_train_mode_pass(event))
        elif isinstance(event, EvalPass):
            self._examined[EvalPass] = "randomness in eval mode" + " (not inside compiled code)" * event.compiled
            if event.random == "noise":
                self._when_family_is_known(lambda: self._judge_randomness(event))
            elif event.random:
                self._judge_randomness(event)

    def _when_family_is_known(self, judge: Callable[[], None]) -> None:
        if self._logged:
            judge()
        elif len(self._waiting) < _MAX_WAITING:
            self._waiting.append(judge)

    def _judge_waiting(self, ended: bool) -> None:
        while self._waiting and (self._logged or ended):
            self._waiting.pop(0)()
        passes, evaluation = self._unexplained, self._evaluation
        if passes and evaluation and (ended or self._updates >= evaluation[1] + _PATIENCE):
            self._unexplained = None
            if not (self._used_eval_mode or self._plays_or_generates):
                self._warn_of_train_mode(passes, f"the script logs {evaluation[0]} and never calls `eval()`: ")

    @property
    def _plays_or_generates(self) -> bool:
        """Agents and GANs act, sample and are scored in train mode by custom."""
        return bool(self.stream.family.rl or self.stream.family.adversarial)

    def finish(self, ending: Ending) -> None:
        self._judge_waiting(ended=True)
        if not self._examined:
            self.note = "the probe saw no module being trained or evaluated"
            return
        self.note = f"it examined {', '.join(self._examined.values())}"
        if EvalPass not in self._examined:
            self.note += "; it saw no pass in eval mode"

    def _report(self, event: ModeEvent, message: str, *, code: str, step: int, certain: bool = False) -> None:
        at = (self.stage.from_step or 0) + step if self.stage.trains else None
        cause = Cause(part="forward", where=event.module, source=event.source, step=at)
        if certain:
            self.fail(message, code=code, step=at, cause=cause)
        else:
            self.warn(f"{message} ({self.how_to_allow(code)})", code=code, step=at, cause=cause)

    def _judge_training(self, event: TrainingMode) -> None:
        family = self.stream.family
        # Dropout is turned off on purpose where two passes must give the same probabilities.
        compares_passes = bool(family.rl or family.name_with("preference") or event.has_reference)
        was_left = event.trained_before and event.after_evaluation
        if compares_passes and not was_left:
            return
        step = (self.stage.from_step or 0) + event.update + 1
        said = f"{event.module} trains in eval mode from step {step}, which turns off its {event.layers}"
        if was_left:
            message = f"{said}: it was left so by the evaluation{_at(event)}; call `train()` after evaluating"
        else:
            message = f"{said}; it was put in eval mode{_at(event)}, so call `train()` before the training loop"
        certain = was_left and event.whole and "dropout" in event.layers and not self._plays_or_generates
        self._report(event, message, code="trains-in-eval-mode", step=event.update + 1, certain=certain)

    def _judge_train_mode_pass(self, event: TrainModePass) -> None:
        if not self.stage.trains:
            if not event.trains:
                self._warn_of_train_mode(event)
        elif self._plays_or_generates:
            return
        elif event.named or (event.scored and not event.recurring):
            self._warn_of_train_mode(event)
        elif not event.recurring and (self._unexplained is None or not self._unexplained.update):
            self._unexplained = event

    def _warn_of_train_mode(self, event: TrainModePass, reason: str = "") -> None:
        said = f"{event.module} is evaluated in train mode{_at(event)}, with its {event.layers} still active"
        message = f"{reason}{said}; call `eval()` before evaluating, and `train()` after"
        self._report(event, message, code="evaluates-in-train-mode", step=event.update)

    def _judge_randomness(self, event: EvalPass) -> None:
        if event.random != "noise" or not self._plays_or_generates:
            message = f"{event.module} {_RANDOMNESS[event.random].format(at=_at(event))}"
            certain = event.random == "attention dropout"
            self._report(event, message, code="random-at-inference", step=event.update, certain=certain)

    def _judge_causality(self, event: NextTokenPass) -> None:
        seen = [plural(event.layers, "layer")] * bool(event.layers) + ["samples that begin alike"] * event.compared
        seen += ["gradients"] * event.traced
        self._examined[NextTokenPass] = f"causality ({' and '.join(seen) or 'no layer that it can read'})"
        if event.leak:
            said = "the model is trained to predict the next token and can see future tokens"
            message = f"{said}: {event.module} {_LEAKS[event.leak].format(at=_at(event))}"
            self._report(event, message, code="sees-future-tokens", step=event.update + 1, certain=event.certain)


def _at(event: ModeEvent) -> str:
    return f" at {event.source}" if event.source else ""
