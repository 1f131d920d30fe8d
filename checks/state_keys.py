"""Every state dict loads completely, except for the keys that the suite expects to differ."""

from collections import Counter
from collections.abc import Sequence

from farm.checks.base import Check, Patterns, Settings, matches
from farm.events import Load, Metrics
from farm.events.artifacts import Output
from farm.model.causes import Cause
from farm.model.context import Ending
from farm.util.text import plural, show_names


class StateKeysSettings(Settings):
    missing: Patterns = []
    """Keys that a load may lack, with `*` for any text. Each pattern must match in at least one load."""
    unexpected: Patterns = []
    """Keys that may be in the file but not in the model."""


class StateKeys(Check[StateKeysSettings]):
    name = "state_keys"
    settings_model = StateKeysSettings
    kinds = default_kinds = ("train", "resume", "infer")
    needs = ("loads",)
    events = (Load, Metrics, Output)
    order = 5
    looks_for = "the result of a state-dict load"

    def start(self) -> None:
        self._unmatched = list(self.settings.missing)
        self._tied: set[str] = set()
        self._probed: set[str] = set()
        self._pending: dict[tuple[str, int | None], Load] = {}

    def on_event(self, event: Load | Metrics | Output) -> None:
        if isinstance(event, Load):
            self._on_load(event)
        elif isinstance(event, Output) or event.step:
            self._judge_pending()

    def _on_load(self, load: Load) -> None:
        self.judged += 1
        if load.source == "probe":
            self._tied.update(load.tied)
            self._probed.update(load.missing, load.unexpected)
        earlier = self._pending.pop((load.source, load.rank), None)
        if earlier and not load.continues:
            self._judge(earlier)
        # A further shard may bring the keys that are missing, or a further part of the model take those left over.
        is_one_sided = bool(load.missing) != bool(load.unexpected)
        partial = load.source == "probe" and is_one_sided and not (load.mismatched or load.whole)
        if partial or load.raised:
            self._pending[load.source, load.rank] = load
        else:
            self._judge(load)

    def _judge_pending(self) -> None:
        while self._pending:
            self._judge(self._pending.popitem()[1])

    def _judge(self, load: Load) -> None:
        self._unmatched = [each for each in self._unmatched if not any(matches(key, [each]) for key in load.missing)]
        missing = [key for key in load.missing if key not in self._tied and not matches(key, self.settings.missing)]
        unexpected = [key for key in load.unexpected if not matches(key, self.settings.unexpected)]
        faults = [f"nothing was loaded ({load.failure})"] if load.failure else []
        if prefix := (missing or unexpected) and _prefix_mismatch(load.missing, load.unexpected):
            faults.append(prefix)
        for keys, what in ((load.mismatched, "mismatched"), (missing, "missing"), (unexpected, "unexpected")):
            if keys:
                faults.append(f"{plural(len(keys), f'{what} key')}: {show_names(keys)}")
        for hidden, listed, patterns, what in (
            (load.unlisted_missing, load.missing, self.settings.missing, "missing"),
            (load.unlisted_unexpected, load.unexpected, self.settings.unexpected, "unexpected"),
        ):
            if hidden and not patterns:
                faults.append(f"{hidden} more {what} that the log does not name")
            elif hidden and not (listed and self._probed.issuperset(listed)):
                self.note = (
                    f"{hidden} {what} keys are not named in the log, and could not be compared with the patterns"
                )
        if faults:
            step = self.stream.clock.step
            when = "before the first step" if step is None else f"at step {step}"
            self.fail(
                f"loading {load.what or 'a state dict'} {when}: {'; '.join(faults)}; expected every key to match "
                "(allow some with `state_keys: {missing: [...], unexpected: [...]}`)",
                code="load-failed" if load.failure else "keys-differ",
                step=step,
                cause=Cause(part="state", where=show_names([*load.mismatched, *missing, *unexpected], 3) or load.what),
                observed=[*load.mismatched, *missing, *unexpected],
                detail="\n".join([*load.mismatched, *missing, *unexpected][:500] if len(missing) > 5 else ()),
            )

    def finish(self, ending: Ending) -> None:
        self._judge_pending()
        if ending.complete and self.judged and self._unmatched:
            message = f"no load had a missing key like {show_names(map(repr, self._unmatched))}; expected at least one"
            cause = Cause(part="state", where=show_names(self._unmatched, 3))
            self.fail(message, code="pattern-unmatched", expected=self._unmatched, cause=cause)


def _prefix_mismatch(missing: Sequence[str], unexpected: Sequence[str]) -> str | None:
    for longer, shorter, side in ((unexpected, set(missing), "file"), (missing, set(unexpected), "model")):
        prefixes = Counter(
            key[: index + 1]
            for key in longer
            for index, character in enumerate(key)
            if character == "." and key[index + 1 :] in shorter
        )
        for prefix, count in prefixes.most_common(1):
            if 2 * count >= len(longer):
                return f"a prefix mismatch: the {side}'s keys begin with {prefix!r}"
    return None
