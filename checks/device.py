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
        self._on_gpu = False
        if not self.context.has_real_gpus:
            self.asked, self.note = False, "the stage holds no real GPU"

    def on_event(self, event: Device) -> None:
        if not self.context.has_real_gpus:
            return
        self.judged += 1
        self._on_gpu |= event.on_gpu
        if event.problem and not self._on_gpu:
            message = f"the stage asked for GPUs, but torch ran on the CPU: {event.problem}; expected a GPU"
            cause = Cause(part="environment", where="the device", message=event.problem)
            self.fail(message, code="cpu-fallback", step=self.stream.clock.step, cause=cause)

    def finish(self, ending: Ending) -> None:
        if self.judged and not self._on_gpu and ending.complete:
            message = "the stage holds GPUs that torch could have used, and never did; if that is meant, ask for none"
            self.warn(message, code="gpu-unused", cause=Cause(part="environment", where="the device"))
