"""Finds where a run shows less than its trusted runs did: fewer steps, or a series that is gone or stops."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import inf
from typing import Any

from farm.events import Metrics
from farm.model.context import MIN_RUNS, Ending, StageInfo
from farm.model.curve import Curve
from farm.series.lengths import Span, log_the_same_steps, usual_length
from farm.series.names import Kind
from farm.series.outliers import may_be_thinned
from farm.series.stream import PLACEHOLDER_LOSS, PROBE_PREFIX, Series, Stream

# Where the next value's step is in doubt, a series must be late by this many of its intervals.
_INTERVALS = 3
# While the stage runs, a series must also have been absent from this many logged steps.
_LIVE_STEPS = 10
# Loss scaling skips a few updates, so their number differs a little from run to run.
_SHARE_OF_UPDATES = 0.9


@dataclass(frozen=True)
class Shortfall:
    series: str
    message: str
    step: int | None = None
    expected: int | None = None
    is_excused: bool = False
    """True if it only keeps the run from being trusted."""
    code: str = field(kw_only=True)


@dataclass
class Expected:
    """A series that the latest trusted runs all had."""

    name: str
    curves: list[Curve]
    """Its curve in each trusted run that has it, oldest first."""
    sets_length: bool
    """True if the run's length is read from it."""
    origin: int | None

    @cached_property
    def spans(self) -> list[Span]:
        return [Span.of(curve, self.origin) for curve in self.curves]

    @cached_property
    def interval(self) -> int:
        return max(span.interval for span in self.spans[-MIN_RUNS:])

    @cached_property
    def is_regular(self) -> bool:
        return log_the_same_steps(self.curves[-MIN_RUNS:])

    @property
    def ends(self) -> list[int]:
        return [curve.steps[-1] for curve in self.curves]


class Coverage:
    def __init__(
        self, stage: StageInfo, stream: Stream, expected: list[Expected], find: Callable[[str], Series | None]
    ) -> None:
        """`find` takes the name that trusted runs used, and returns this run's series, which may have another."""
        self._stage, self._stream, self._expected, self._find = stage, stream, expected, find
        self.names = [past.name for past in expected]
        self._steps_logged: Counter[str] = Counter()
        self._latest_step: dict[str, int] = {}
        self._counts_before: dict[str, int] = {}

    def on_metrics(self, event: Metrics) -> Shortfall | None:
        """Looks for a series that has stopped while its source goes on. Sources lag, so each is taken by itself."""
        source, step = event.source, event.step or 0
        if source == "probe" or step <= self._latest_step.get(source, -1):
            return None
        self._latest_step[source] = step
        self._steps_logged[source] += 1
        if self._steps_logged[source] % _LIVE_STEPS:
            return None
        for past in self._expected:
            own = self._find(past.name)
            if own is None or own.source != source or own.counted:
                continue
            if event.values.get(own.name, PLACEHOLDER_LOSS) != PLACEHOLDER_LOSS:
                continue
            is_silent, self._counts_before[own.name] = self._counts_before.get(own.name) == own.count, own.count
            # Under pipeline parallelism, the ranks that print a placeholder may run ahead of the one with the loss.
            shares_a_pipe = self._stream.first_placeholder.get(own.name, inf) <= own.last_step
            if is_silent and len(own.curve.steps) >= 3 and not shares_a_pipe and not self._lost_by_hook(past):
                overdue = own.last_step + _INTERVALS * max(self._span(own).interval, past.interval)
                if past.is_regular and overdue < min(step, *past.ends):
                    return self._stopped(past, own, step)
        return None

    def at_end(self, ending: Ending, past_stages: list[dict[str, Any]], blanks: set[str]) -> Iterator[Shortfall]:
        """`past_stages` has the facts that were stored with each trusted run.

        `blanks` has the names that this run gave with `None` or a placeholder for a value.
        """
        # A script may always print `None` between evaluations, and then sparser logging looks the same.
        new_blanks = blanks.difference(past_stages[-1].get("blanks", blanks))
        present = [(past, own) for past in self._expected if (own := self._find(past.name)) and own.curve.steps]
        bounded = ending.how == "bounded" or any(self._ends_at_bound(own) for past, own in present if past.sets_length)
        shortened = bounded or self._has_fewer_steps_on_purpose(past_stages[-1].get("steps"))
        for past, own in present:
            if (found := self._stops_early(past, own, bounded) or self._has_hole(past, own)) or (
                own.name.endswith(tuple(new_blanks)) and (found := self._has_blanks(past, own))
            ):
                yield found
        bound = self._stage.exit_after or 0
        if not (bounded and all((each.get("exit_after") or inf) <= bound for each in past_stages)):
            for past, own in present:
                if past.sets_length and (found := self._is_short(past, own, shortened)):
                    yield found
        for past in self._expected:
            is_probes = past.name.startswith(PROBE_PREFIX)
            if self._find(past.name) is None and not is_probes and (not shortened or self._was_due(past, present)):
                message = f"the stage never gave {past.name}; expected it, as in its trusted runs"
                yield Shortfall(past.name, message, is_excused=self._lost_by_hook(past), code="series-missing")

    def _span(self, own: Series) -> Span:
        span = Span.of(own.curve, self._stage.from_step)
        # The curve has no NaN or infinite values, which other rules judge.
        return span._replace(length=span.length + max(own.last_step - own.curve.steps[-1], 0))

    def _lost_by_hook(self, past: Expected) -> bool:
        signals = {"steps", "loss", "grad_norm"} if past.name.startswith(PROBE_PREFIX) else {"script_metrics"}
        return not signals.isdisjoint(self._stream.lost_signals)

    def _ends_at_bound(self, own: Series) -> bool:
        """A script may obey `exit_after` and not log its last steps."""
        span = self._span(own)
        return span.length < (self._stage.exit_after or 0) < span.length + span.interval

    def _has_fewer_steps_on_purpose(self, steps_before: int | None) -> bool:
        steps, reached = self._stage.steps, self._stream.clock.step or 0
        if steps is None or reached < steps:
            return False
        return reached <= 1.1 * steps + 1 if steps_before is None else steps < steps_before

    def _is_short(self, past: Expected, own: Series, shortened: bool) -> Shortfall | None:
        span, stage = self._span(own), self._stage
        if own.probe:
            span = span._replace(length=span.length / _SHARE_OF_UPDATES)
        # How far a run gets between `exit_after` and its stop is chance.
        length = usual_length(past.spans, inf if shortened else stage.exit_after or inf)
        if not span.misses(length.to_trust) or self._is_renumbered(past, own):
            return None
        is_allowed = not length.is_fixed and stage.steps is not None and (self._stream.clock.step or 0) >= stage.steps
        is_excused = shortened or is_allowed or self._lost_by_hook(past) or not span.misses(length.to_pass)
        step, usual = own.curve.steps[-1], round(length.usual + past.ends[-1] - past.spans[-1].length)
        what = "the optimizer's updates end" if own.probe and own.kind is not Kind.LOSS else f"{own.name} ends"
        message = f"{what} at step {step}; its trusted runs {'' if length.is_fixed else 'usually '}reach step {usual}"
        return Shortfall(own.name, message, step, usual, is_excused, code="fewer-steps")

    def _is_renumbered(self, past: Expected, own: Series) -> bool:
        """True if the run has as many values and as many optimizer updates as before, under lower step numbers."""
        counts = [each for each in self._expected if each.name.startswith(PROBE_PREFIX) and each.sets_length]
        updates = self._find(counts[0].name) if counts else None
        has_all_updates = updates is not None and updates.last_step >= counts[0].ends[-1]
        return has_all_updates and not own.probe and len(own.curve.steps) == len(past.curves[-1].steps)

    def _stops_early(self, past: Expected, own: Series, bounded: bool) -> Shortfall | None:
        """A value was due at a step that this run reached, and at which trusted runs still had the series."""
        clock, span = self._stream.clock, self._span(own)
        source = own.source_key.preference
        reached = max(each.last_step for each in self._stream.series.values() if each.source_key.preference == source)
        if past.sets_length and clock.basis == "script" and own.name in self._stream.first_placeholder:
            reached = max(reached, clock.step or 0)
        last = max(own.last_step, own.curve.steps[-1])
        late = span.interval
        if bounded or own.probe or not past.is_regular:
            late = _INTERVALS * max(span.interval, past.interval)
        # A series that is logged only now and then, such as on a new best score, may end at any step.
        if last + late > min(reached, max(past.ends) if past.is_regular else min(past.ends)):
            return None
        return self._stopped(past, own, reached)

    def _stopped(self, past: Expected, own: Series, reached: int) -> Shortfall:
        last, usual = own.last_step, past.ends[-1]
        message = (
            f"{own.name} has no value after step {last}, though the stage went on to step {reached}; "
            f"in its last trusted run it goes on to step {usual}"
        )
        return Shortfall(own.name, message, last, usual, self._lost_by_hook(past), code="series-stopped")

    def _has_hole(self, past: Expected, own: Series) -> Shortfall | None:
        """A hole is much longer than the gaps on both sides of it, which sparser logging is not."""
        steps = own.curve.steps
        if own.kind not in (Kind.LOSS, Kind.EVAL_LOSS) or own.probe or not past.is_regular or len(steps) < 3:
            return None
        start = max(past.curves[-1].steps[0], self._stage.from_step or 0)
        if steps[0] - start > (steps[-1] - start) / 10:
            steps = [start, *steps]
        gaps = [0, *(later - earlier for earlier, later in pairwise(steps)), 0]
        for index in range(1, len(gaps) - 1):
            after = gaps[index + 1]
            # A log may have a few first steps and then only the last one.
            if (after or index > _LIVE_STEPS) and gaps[index] > _INTERVALS * max(gaps[index - 1], after, past.interval):
                first, last = steps[index - 1], steps[index]
                message = (
                    f"{own.name} has no value between steps {first} and {last}; its trusted runs have values there"
                )
                return Shortfall(own.name, message, first, last, self._lost_by_hook(past), code="series-stopped")
        return None

    def _has_blanks(self, past: Expected, own: Series) -> Shortfall | None:
        if not past.is_regular or may_be_thinned(own.curve):
            return None
        due = [step for step in past.curves[-1].steps if step <= own.last_step]
        if not (lacking := sorted(set(due).difference(own.curve.steps))):
            return None
        message = (
            f"{own.name} is None or a placeholder at {len(lacking)} of the {len(due)} steps where its trusted runs "
            f"have a value, first at step {lacking[0]}"
        )
        return Shortfall(own.name, message, lacking[0], due[-1], self._lost_by_hook(past), code="series-stopped")

    def _was_due(self, past: Expected, present: list[tuple[Expected, Series]]) -> bool:
        """True if a shortened run got well past the series' first value. Some count epochs, so shares are compared."""
        if not present:
            return False
        densest, own = max(present, key=lambda pair: len(pair[0].curves[-1].steps))
        share_run = min(self._span(own).length / (densest.spans[-1].length or 1), 1)
        length, steps = past.spans[-1].length, past.curves[-1].steps
        return 1.5 * (length - (steps[-1] - steps[0])) / (length or 1) <= share_run
