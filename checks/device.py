"""A stage that holds real GPUs does its work on them."""

from farm.checks.base import Check, Settings
from farm.events.resources import Device
from farm.model.causes import Cause
from farm.model.context import Context, Ending


class DeviceCheck(Check[Settings]):
    name = "device"
    kinds = default_kinds = ("train", "resume", "infer")
    needs = ()
    events = (Device,)
    order = 1
    looks_for = "a torch model that the probe could see"

    @classmethod
    def on_by_default(cls, context: Context) -> bool:
        return context.has_real_gpus and super().on_by_default(context)

    def start(self) -> None:
        self._on_gpu, self._problem = False, ""
        if not self.context.has_real_gpus:
            self.asked, self.note = False, "the stage holds no real GPU"

    def on_event(self, event: Device) -> None:
        if not self.context.has_real_gpus:
            return
        self.judged += 1
        self._on_gpu |= event.on_gpu
        self._problem = self._problem or event.problem
        # A helper that prepares data or evaluates may be on the CPU. A rank may not, whatever the others are on.
        if event.problem and event.trains and (event.rank is not None or not self._on_gpu):
            self._fail(event.problem, f" on rank {event.rank}" if event.rank else "")

    def _fail(self, problem: str, where: str = "") -> None:
        message = f"the stage asked for GPUs, but torch ran on the CPU{where}: {problem}; expected a GPU"
        cause = Cause(part="environment", where="the device", message=problem)
        self.fail(message, code="cpu-fallback", step=self.stream.clock.step, cause=cause)

    def finish(self, ending: Ending) -> None:
        if self._problem and not self._on_gpu:
            self._fail(self._problem)
        elif self.judged and not self._on_gpu and ending.complete:
            message = "the stage holds GPUs that torch could have used, and never did; if that is meant, ask for none"
            self.warn(message, code="gpu-unused", cause=Cause(part="environment", where="the device"))
