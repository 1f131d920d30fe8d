"""A check that uses every name that `farm.checks` exports, and every documented member."""

from farm.checks import Check, Ending, Kind, Series, Settings


class FinalLossSettings(Settings):
    at_most: float


class FinalLoss(Check[FinalLossSettings]):
    settings_model = FinalLossSettings
    looks_for = "a loss to end on"

    def start(self):
        self.last = None

    def follow(self, series: Series):
        assert isinstance(series, Series)
        if series.kind is not Kind.LOSS or not series.leads:
            return None

        def add(step, value):
            self.judged += 1
            self.last = series.name, step, value

        return add

    def finish(self, ending: Ending):
        assert isinstance(ending, Ending)
        if ending.complete and self.last:
            name, step, value = self.last
            if value > self.settings.at_most:
                self.fail(
                    f"{name} ends at {value:.2f}; expected at most {self.settings.at_most}", step=step, series=name
                )
