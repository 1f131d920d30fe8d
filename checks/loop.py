"""The training loop's calls come in the right order and number, and each has the effect that it is called for."""

from farm.checks.loop_missteps import MISSTEPS, Repeats, describe
from farm.checks.loop_schedules import SCHEDULE_CODES, Fault, Schedules
from farm.checks.rules import RuleCheck, RuleSettings
from farm.events.loop import Misstep, Schedule, StepExamined, StepsUnseen
from farm.model.causes import Cause
from farm.model.context import Ending
from farm.series.stream import Listener, Series
from farm.util.text import plural


class LoopSettings(RuleSettings):
    codes = (*dict.fromkeys(rule.code for rule in MISSTEPS.values()), *SCHEDULE_CODES)


class Loop(RuleCheck[LoopSettings]):
    name = "loop"
    settings_model = LoopSettings
    default_kinds = ("train", "resume")
    needs = ("steps", "loop")
    events = (Misstep, Schedule, StepExamined, StepsUnseen)
    order = 22
    looks_for = "an optimizer step that the probe could see"

    def start(self) -> None:
        self._repeats = Repeats()
        self._schedules = Schedules(self.stage, self.stream, self._warn_of_schedule)
        self._examined, self._unseen = 0, ""
        self._seen = {"clipping": False, "loss scaling": False}

    def follow(self, series: Series) -> Listener | None:
        def note_rate(step: int, rate: float) -> None:
            self.judged += 1
            self._schedules.note_rate(step, rate)

        if series.name == "probe/lr":
            return note_rate
        return self._schedules.note_logged_step if series.leads and not series.probe else None

    def on_event(self, event: Misstep | Schedule | StepExamined | StepsUnseen) -> None:
        if isinstance(event, Misstep):
            self._judge(event)
        elif isinstance(event, Schedule):
            self._schedules.note_schedule(event)
        elif isinstance(event, StepsUnseen):
            self._unseen = event.reason
        else:
            self.judged += 1
            self._examined += not event.rank
            self._seen["clipping"] |= event.clipped
            self._seen["loss scaling"] |= event.scaled

    def _step(self, update: int) -> int:
        return (self.stage.from_step or 0) + update

    def _judge(self, event: Misstep) -> None:
        family, rule = self.stream.family, MISSTEPS[event.kind]
        # A trunk that several heads share takes all of their gradients on purpose, but an adversary never does.
        if event.kind == "leak" and not (event.certain or family.names_an_adversary):
            return
        repeats = self._repeats.add(event)
        if not repeats:
            return
        self.judged += 1
        message, step = describe(event), self._step(event.update)
        cause = Cause(part=rule.part, where=rule.where, source=event.source, step=self._step(repeats[0].update))
        if rule.fails and all(each.certain and each.count == event.count for each in repeats):
            self.fail(message, code=rule.code, step=step, observed=event.names or None, cause=cause)
        else:
            message = f"{message} ({self.how_to_allow(rule.code)})"
            self.warn(message, code=rule.code, step=step, observed=event.names or None, cause=cause)

    def _warn_of_schedule(self, fault: Fault) -> None:
        step = self._step(fault.update)
        cause = Cause(part="schedule", where=fault.where, source=fault.source, step=step)
        self.warn(f"{fault.message} ({self.how_to_allow(fault.code)})", code=fault.code, step=step, cause=cause)

    def finish(self, ending: Ending) -> None:
        if ending.how == "finished":
            self._schedules.finish()
        self.note = self._describe_work()

    def _describe_work(self) -> str:
        if not self.judged:
            return "the probe saw no optimizer step"
        examined = [what for what, seen in self._seen.items() if seen]
        if self._examined:
            examined.insert(0, f"the gradients of {plural(self._examined, 'optimizer step')}")
        examined += self._schedules.examined
        said = "examined " + " and ".join(filter(None, [", ".join(examined[:-1]), examined[-1]]))
        if self._examined and not self._unseen:
            return said
        return f"{said}; could not follow the gradients" + f": {self._unseen}" * bool(self._unseen)

    def concerns_this_stage(self) -> bool:
        """A saved log never shows the loop."""
        return bool(self.judged) or self.asked or self.stage.caller not in ("check", "python")
