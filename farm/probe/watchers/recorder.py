"""Decides when the recorder listens: for the first updates, and once more when a check has failed."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import threading
import time
from typing import Any

import torch

from ... import channel
from .. import functional_calls, loader_calls, loop_calls, module_calls, sources
from ..hooks import Hook, failure_listeners, send
from ..recording import settings
from ..recording.kept_graphs import kept_graphs
from ..recording.model_tree import ModelTree
from ..recording.timeline import Timeline
from ..recording.trail import MAX_HASHES, Trail
from ..stage import STAGE
from ..topics import Topic
from ..training import Update, tracker

HOOK = Hook("recorder", "record")
UPDATES = 3
# Updates after the first are recorded in detail only within this many summaries, which keeps a record under 1 MB.
_BUDGET = 5000
# Once it has all that it needs, the job waits this long for its stop, so that it takes no further step.
_STOP_WAIT = 0.1


class Recorder:
    def __init__(self) -> None:
        self._tree = ModelTree()
        self._trail = Trail(self._tree)
        self._timeline: Timeline | None = None
        self._pid: int | None = None
        """The process that records, once it has begun to train."""
        self._spent = 0
        self._wanted = self._again = self._closed = False
        self._built_at: dict[int, str] = {}
        self._stepped: list[int] = []
        self._gradient_hooks: list[Any] = []
        self._subscriptions: list[tuple[Topic, Any]] = []
        self._registration: Any = None

    def start(self) -> None:
        self._registration = torch.nn.modules.module.register_module_module_registration_hook(self._note_module)
        if hasattr(torch.nn.utils.clip_grad, "_clip_grads_with_norm_"):
            HOOK.wrap(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", self._clip_with_norm)
        failure_listeners.append(lambda: None if HOOK.on else self._stop())
        for topic, listener in self._lasting():
            topic.subscribe(HOOK, listener)
        self._open(each_module=True, each_parameter=True)
        atexit.register(HOOK.run, self._close, was_stopped=False)

    def _lasting(self) -> list[tuple[Topic, Any]]:
        trail = [(loader_calls.FETCHED, self._trail.see_batch), (module_calls.ENTERED, self._trail.see_pass)]
        return [*trail, (loop_calls.STEP, self._before_step)]

    def _note_module(self, *built: Any) -> None:
        if not module_calls.is_in_compiled_code():
            HOOK.run(self._tree.note_built, *built)

    def _note_built(self, built: Any) -> None:
        self._built_at[id(built)] = sources.user_line()

    def _clip_with_norm(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not module_calls.is_in_compiled_code() and len(args) > 2:
            HOOK.run(self._trail.see_norm, tracker.updates + 1, args[2])
        return original(*args, **kwargs)

    def _open(self, each_module: bool, each_parameter: bool) -> None:
        timeline = self._timeline = Timeline(self._tree, each_module, each_parameter)
        self._subscriptions = [
            (loader_calls.FETCHED, timeline.see_batch),
            (module_calls.ENTERED, self._enter),
            (module_calls.LEFT, timeline.leave),
            (module_calls.ENTERED_INNER, timeline.enter_inner),
            (module_calls.LEFT_INNER, timeline.leave),
            (loop_calls.NEW_OPTIMIZER, self._note_built),
            (loop_calls.NEW_SCHEDULER, self._note_built),
            (loop_calls.BACKWARD, self._before_backward),
            (loop_calls.BACKWARD_DONE, self._after_backward),
            (loop_calls.UNSCALE, self._before_unscale),
            (loop_calls.CLIP, self._before_clip),
            (loop_calls.ZERO_GRAD, lambda _: timeline.see_loop_call("zero_grad")),
            (loop_calls.SCHEDULER, self._after_scheduler),
            (loop_calls.STEP_DONE, self._after_step),
        ]
        for topic, listener in self._subscriptions:
            topic.subscribe(HOOK, listener)

    def _leave_timeline(self) -> None:
        for topic, listener in self._subscriptions:
            topic.unsubscribe(listener)
        for hook in self._gradient_hooks:
            hook.remove()
        if self._timeline:
            functional_calls.stop_listening(self._timeline.see_function)
        self._timeline, self._subscriptions, self._gradient_hooks = None, [], []

    def _stop(self) -> None:
        self._leave_timeline()
        self._registration.remove()
        for topic, listener in self._lasting():
            topic.unsubscribe(listener)

    def _begin(self) -> Timeline | None:
        """Only the first rank records, and a process may not know its rank until it trains."""
        if self._pid is None and channel.rank():
            self._stop()
        elif self._pid is None:
            self._pid = os.getpid()
            listens = threading.current_thread() is threading.main_thread()
            for number in (channel.RECORD_SIGNAL, channel.SNAPSHOT_SIGNAL) if listens else ():
                signal.signal(number, self._on_signal)
            send("RecorderStarted", pid=self._pid, listens=listens)
        return self._timeline

    def _enter(self, call: module_calls.Call) -> None:
        if timeline := self._begin() if torch.is_grad_enabled() else self._timeline:
            timeline.enter(call)
            if timeline.trains:
                functional_calls.listen(HOOK, timeline.see_function)

    def _add_modules(self, timeline: Timeline, update: Update | None = None) -> None:
        model = tracker.model
        trained = [root for root in (each() for each in model.roots) if root is not None] if model else []
        held = [each for group in update.groups for each in group.parameters] if update else []
        if not trained:
            trained = [each for each in timeline.called() if any(p.requires_grad for p in each.parameters())]
        self._tree.add(timeline.called(), trained, held)

    def _before_backward(self, roots: Any, loss: Any) -> None:
        if timeline := self._begin():
            timeline.see_backward(roots, loss)
            if tracker.model and tracker.model.managed and not self._gradient_hooks:
                self._add_modules(timeline)
                self._gradient_hooks = [
                    each.register_hook(functools.partial(HOOK.run, timeline.see_gradient, key))
                    for key, each in self._tree.parameters.items()
                    if each.requires_grad
                ]

    def _after_backward(self) -> None:
        """A script with no optimizer may update its weights by hand, and then its first pass is its whole record."""
        timeline = self._timeline
        if timeline is None or tracker.has_optimizer or tracker.updates:
            return
        if tracker.backwards == 1:
            self._add_modules(timeline)
            timeline.see_gradients()
            trained = {id(each) for each in self._tree.parameters.values() if each.requires_grad}
            content = self._content(timeline, 1, False, trained) | {"stepless": True}
            send("Recorded", part="pass", content=content)
        if self._wanted:
            self._close()

    def _before_changing_gradients(self, name: str, **options: Any) -> None:
        if timeline := self._timeline:
            self._add_modules(timeline)
            timeline.see_gradients()
            timeline.see_loop_call(name, **options)

    def _before_unscale(self, scaler: Any, optimizer: Any) -> None:
        if scaler.is_enabled():
            self._before_changing_gradients("unscale_")

    def _before_clip(self, function: str, parameters: list[Any], limit: Any) -> None:
        given = settings.plain_settings({"limit": limit, "parameters": len(parameters)})
        self._before_changing_gradients(function.lstrip("_"), **given)

    def _after_scheduler(self, scheduler: Any) -> None:
        if self._timeline:
            options = settings.settings_of_scheduler(scheduler)
            self._timeline.see_loop_call("scheduler.step", **options, built=self._built_at.get(id(scheduler), ""))

    def _before_step(self, update: Update) -> None:
        if timeline := self._timeline and self._begin():
            self._add_modules(timeline, update)
            timeline.before_step(update, self._describe(update))
        if update.leads and self._pid is not None:
            self._trail.before_update(tracker.updates + 1, update.optimizers)
            if update.norms:
                self._trail.see_norm(tracker.updates + 1, update.norms[0])
            if tracker.updates == MAX_HASHES:
                loader_calls.FETCHED.unsubscribe(self._trail.see_batch)
                module_calls.ENTERED.unsubscribe(self._trail.see_pass)
        if not (self._wanted and update.leads):
            return
        if timeline and timeline.trains:
            self._send_update(timeline, update, whole=False)
            self._close()
            time.sleep(_STOP_WAIT)
        else:
            self._record_again()

    def _describe(self, update: Update) -> dict[str, Any]:
        optimizer = update.optimizer
        if id(optimizer) not in self._stepped:
            self._stepped.append(id(optimizer))
        groups = list(map(settings.settings_of_group, getattr(optimizer, "param_groups", ())))
        return {
            "optimizer": self._stepped.index(id(optimizer)),
            "class": "" if optimizer is None else type(optimizer).__name__,
            "groups": groups if len(groups) == len(update.groups) else [{"lr": each.lr} for each in update.groups],
            "built": self._built_at.get(id(optimizer), ""),
        }

    def _after_step(self, update: Update) -> None:
        timeline = self._timeline
        if timeline is None:
            return
        timeline.after_step(update)
        if update.leads and not self._again:
            self._send_update(timeline, update, whole=True)
            self._spent += (cost := len(timeline.summaries))
            if tracker.updates < UPDATES:
                has_room = self._spent + cost <= _BUDGET
                # The first step that moves anything may come later, after a warm-up or from another optimizer.
                is_pending = not update.lr or len(self._stepped) < len(update.optimizers)
                self._open(each_module=has_room and tracker.updates < 2, each_parameter=has_room and is_pending)
            else:
                self._registration.remove()

    def _send_update(self, timeline: Timeline, update: Update, whole: bool) -> None:
        self._leave_timeline()
        content = self._content(timeline, tracker.updates + (not whole), whole, update.held)
        send("Recorded", part="again" if self._again else "update", content=content)

    def _content(self, timeline: Timeline, number: int, whole: bool, trained: set[int]) -> dict[str, Any]:
        content = {"number": number, "whole": whole, **timeline.read(trained), **self._tree.take_new()}
        if number == 1:
            content.update(environment=settings.environment(), precision=settings.precision())
        return content | {"compiled": module_calls.state.compiled, "cut": self._tree.is_cut}

    def _on_signal(self, number: int, _: Any) -> None:
        if os.getpid() == self._pid:
            HOOK.run(self._on_request, number == channel.RECORD_SIGNAL)

    def _on_request(self, whole_pass: bool) -> None:
        """This may interrupt anything, so it only reads, or leaves the work to the next step."""
        timeline = self._timeline
        has_time = 2 * tracker.step_seconds < STAGE.get("record_seconds", 0)
        is_between_updates = timeline is not None and not timeline.trains
        # With no update recorded yet, even a snapshot waits for the first.
        if not has_time or (tracker.updates and (is_between_updates or not whole_pass)):
            self._close()
            return
        self._wanted = True
        if timeline is None and not tracker.backwards and module_calls.state.thread is None:
            self._record_again()

    def _record_again(self) -> None:
        self._leave_timeline()
        self._again = True
        self._open(each_module=self._spent + len(self._tree.modules) <= _BUDGET, each_parameter=False)

    def _close(self, was_stopped: bool = True) -> None:
        if self._pid != os.getpid() or self._closed:
            return
        self._closed = True
        self._trail.close(was_stopped)
        send("Recorded", part="closing", content={"settings": self._tree.changed_settings(), "kept": kept_graphs()})


def attach() -> None:
    HOOK.run(Recorder().start)
