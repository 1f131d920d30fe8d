"""Chooses which series of a resumed run to compare with which of the original's, and at which steps."""

from collections.abc import Iterator

from farm.checks.resume_curves import Comparison
from farm.checks.resume_state import Restored
from farm.model.context import Context, Trace
from farm.model.curve import Curve
from farm.series.names import Kind
from farm.series.stream import PROBE_PREFIX, Series, Stream


class Pairing:
    def __init__(self, context: Context, stream: Stream, tolerance: float) -> None:
        self.state: Restored | None = None
        """Places the probe's series, if the probe knows which update the run continues."""
        self.shift: int | None = None
        """Places the script's series, as in `Start`."""
        self._stream, self._tolerance = stream, tolerance
        self._original, self._has_original = context.original or Trace(), context.original is not None
        self._from_step, self._origin = context.stage.from_step, context.stage.from_step or 0
        self._comparisons: dict[tuple[Kind, bool], Comparison] = {}

    def original_loss(self) -> Curve | None:
        """The original's training loss, as the script printed it if that can be compared."""
        loss = self._comparisons.get((Kind.LOSS, False)) or self._comparisons.get((Kind.LOSS, True))
        return loss.original if loss else None

    def _script_series(self, kind: Kind) -> tuple[Series, Curve] | None:
        """The series that the original took for this kind, or its replacement, with the original's curve."""
        name, lead = self._original.leads.get(kind.value, PROBE_PREFIX), self._stream.lead(kind)
        if name.startswith(PROBE_PREFIX) or name not in self._original.curves:
            return None
        series = self._stream.series.get(name) or (lead if lead and lead.name not in self._original.curves else None)
        if series is None or series.probe or not series.curve.steps:
            return None
        return series, self._original.curves[name]

    def numbered_series(self) -> tuple[Series, Curve] | None:
        """The series whose steps show where the run starts. An evaluation may be printed at any time."""
        # An RL trainer may log each loss one rollout later than its reward.
        kinds = (Kind.REWARD, Kind.LOSS, Kind.LR) if self._stream.family.rl else (Kind.LOSS, Kind.REWARD, Kind.LR)
        if not self._has_original:
            leads = (self._stream.lead(kind) for kind in kinds)
            choices = [(lead, Curve()) for lead in leads if lead and lead.curve.steps and not lead.probe]
        else:
            choices = [each for kind in kinds if (each := self._script_series(kind))]
        return next((each for each in choices if not each[0].counted), None)

    def has_two_steps(self) -> bool:
        choices = [self.numbered_series() or self._script_series(Kind.LOSS) or self._script_series(Kind.EVAL_LOSS)]
        return any(len(each[0].curve.steps) > 1 for each in choices if each)

    def is_ready(self, expects_probe: bool, waited: bool) -> bool:
        """A run's first line may be an evaluation or a progress bar's, so the runs are aligned after two steps."""
        updates = self._stream.series.get("probe/lr")
        if expects_probe and (updates is None or updates.count < 2):
            return waited and self.has_two_steps()
        names = [self._original.leads.get(kind.value, PROBE_PREFIX) for kind in (Kind.LOSS, Kind.REWARD, Kind.LR)]
        prints_nothing = self._has_original and all(name.startswith(PROBE_PREFIX) for name in names)
        return self.has_two_steps() or (prints_nothing and updates is not None)

    def drop_unmatched_loss(self) -> None:
        """If the two runs never printed the same step, the probe's loss decides alone."""
        printed = self._comparisons.get((Kind.LOSS, False))
        if printed and not printed.compared:
            del self._comparisons[Kind.LOSS, False]

    def keep(self, comparison: Comparison) -> None:
        series, original, first = comparison.series, comparison.original, comparison.series.curve.steps[0]
        resumed_at = self._origin if self.state is None else self.state.update
        is_sparse = original.at(first + comparison.shift - 1) is None and original.steps[0] < resumed_at
        if series.kind is Kind.LOSS and not series.probe and is_sparse and original.at(resumed_at) is None:
            # A sparse log may print the mean since its last line, which covers fewer steps just after a resume.
            comparison.skip_to = max(comparison.skip_to, first)
        self._comparisons[series.kind, series.probe] = comparison

    def comparisons(self, compares_losses: bool) -> Iterator[Comparison]:
        for kind in (Kind.LR, Kind.LOSS, Kind.EVAL_LOSS) if compares_losses else (Kind.LR,):
            for probe in (True, False):
                known = self._comparisons.get((kind, probe))
                if known is None or self._stream.series[known.series.name] is not known.series:
                    self._open_comparison(kind, probe, compares_losses)
                if comparison := self._comparisons.get((kind, probe)):
                    yield comparison

    def _open_comparison(self, kind: Kind, probe: bool, compares_losses: bool) -> None:
        name, state, shift = PROBE_PREFIX + kind.value, self.state, self.shift
        if probe:
            series, original = self._stream.series.get(name), self._original.curves.get(name)
            both = (series, original) if series and series.curve.steps and original else None
            if state:
                in_step = compares_losses or abs(state.update - self._origin) <= 1
                shift = state.update - self._origin if in_step else None
            else:
                # `from_step` is taken for a count of updates only where there is nothing else to go by.
                alone = self._original.leads.get(kind.value) == name and self._from_step is not None
                shift = 0 if alone and self.numbered_series() is None else None
        elif (both := self._script_series(kind)) and both[0].counted:
            # Lines without steps are numbered from `from_step`, which is right only if each update prints one.
            updates = self._original.curves.get("probe/lr")
            if state and updates and self.numbered_series() is None:
                loss = self._script_series(Kind.LOSS)
                shift = state.update - self._origin if loss and loss[1].steps[-1] == updates.steps[-1] else None
            elif self._from_step is None:
                shift = None
        if both and shift is not None:
            self.keep(Comparison(*both, self._tolerance, shift))

    def losses(self) -> list[Comparison]:
        """The comparisons of the training loss that have any pairs to show, the script's first."""
        both = (self._comparisons.get((Kind.LOSS, probe)) for probe in (False, True))
        return [each for each in both if each and each.series.curve.steps[0] + each.shift <= each.original.steps[-1]]
