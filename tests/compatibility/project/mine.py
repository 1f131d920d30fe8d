from farm.checks import Check, Settings


class EntropySettings(Settings):
    floor: float = 0.05


class Entropy(Check[EntropySettings]):
    settings_model = EntropySettings
    looks_for = "an entropy"

    def follow(self, series):
        if series.name != "actor/entropy":
            return None

        def add(step, value):
            self.judged += 1
            if value < self.settings.floor:
                self.fail(f"entropy is {value} at step {step}; expected {self.settings.floor} or more", step=step)

        return add
