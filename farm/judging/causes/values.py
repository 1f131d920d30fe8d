"""Judges each recorded tensor of a run against the same tensor of the trusted runs."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from statistics import median

from farm.judging.causes.run import Item, Run
from farm.judging.causes.summary import FEW, REPEATABLE, Likeness, Summary, furthest, liken

# How far apart two implementations of the same forward pass may come, by the narrowest dtype in use.
_NOISE = {"bfloat16": 3e-2, "float16": 4e-3, "tf32": 4e-3}
FLOAT32_NOISE, _ROUNDING = 2e-5, {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1.2e-7}
# Backward passes add to the noise, and so does each update that was not bit-identical.
_GRADIENT_FACTOR, _LATER_FACTOR, _MOST_NOISE = 10, 30, 0.2
# The least factor by which random values must grow or shrink to count as changed.
_SHIFTS = {"weights": 1.1, "batch": 1.25, "call": 2.0, "loss": 2.0, "backward": 1.5, "gradients": 3.0, "step": 3.0}

Likenesses = dict[str, Likeness]


def noise_of(run: Run) -> float:
    dtypes = {each.dtype for each in run.weights.values()}
    dtypes |= {item.fields.get("autocast", "") for item in run.updates[0].of_kind("call")}
    on_gpu = "the GPU" in run.record.get("environment", {})
    if on_gpu and any(each in ("tf32", "high", "medium", True) for each in run.record.get("precision", {}).values()):
        dtypes.add("tf32")
    return max(_NOISE.get(each, FLOAT32_NOISE) for each in [*dtypes, ""])


def _repeat_each_other(one: Run, other: Run, noise: float) -> bool:
    pairs = [(value, other.weights.get(name)) for name, value in one.weights.items()]
    for key, item in one.updates[0].items.items():
        if same := other.updates[0].items.get(key):
            if item.kind == "batch" or (item.kind == "call" and not item.parent):
                pairs += [(value, same.values.get(name)) for name, value in item.values.items()]
            elif item.kind == "backward" and None not in (losses := (item.fields["loss"], same.fields["loss"])):
                pairs.append((Summary.of_number(losses[0]), Summary.of_number(losses[1])))
    return all(value.distance(second) <= noise for value, second in pairs if second)


class Values:
    def __init__(self, run: Run, trusted: Sequence[Run], exact: bool = True) -> None:
        """`trusted` is newest first. Without `exact`, the run is taken to have had other random numbers."""
        self.run, self.trusted, self._exact = run, trusted, exact
        self.noise = noise_of(trusted[0])
        self.repeats = _repeat_each_other(trusted[0], trusted[:2][-1], max(REPEATABLE, self.noise))
        """False if the last two trusted runs drew other random numbers."""
        self._places = {update.number: place for place, update in enumerate(run.updates)}
        self._judged: dict[tuple[int, bool], Likenesses] = {}
        self._noise_at = cache(self._find_noise)

    def earlier(self, item: Item) -> list[Item]:
        """The same item in each trusted run. Empty if the newest lacks it."""
        place = self._places[item.update]
        found = [
            each.updates[place].items.get(item.key) if place < len(each.updates) else None for each in self.trusted
        ]
        return [each for each in found if each] if found[0] else []

    def _find_noise(self, update: int) -> float:
        before = [item for each in self.run.updates if each.number < update for item in each.of_kind("step")]
        same = all(
            item.fields.get("weights") == then.fields.get("weights")
            for item in before
            for then in self.earlier(item)[:1]
        )
        return self.noise if same else min(self.noise * _LATER_FACTOR, _MOST_NOISE)

    def weights(self) -> Likenesses:
        return self._each(
            self.run.weights, [each.weights for each in self.trusted], lambda _: self.noise / 10, "weights"
        )

    def inputs(self, item: Item) -> Likenesses:
        if (id(item), True) not in self._judged:
            kind = "call" if item.parent else "batch"
            noise = self._noise_at(item.update)
            earlier = [each.inputs for each in self.earlier(item)]
            self._judged[id(item), True] = self._each(item.inputs, earlier, lambda _: noise, kind)
        return self._judged[id(item), True]

    def of(self, item: Item) -> Likenesses:
        """By the name of each field, output, argument or parameter that both runs have."""
        if (id(item), False) not in self._judged:
            self._judged[id(item), False] = self._judge(item, self.earlier(item))
        return self._judged[id(item), False]

    def overall(self, item: Item) -> Likeness:
        return furthest(list(self.of(item).values()))

    def _judge(self, item: Item, earlier: list[Item]) -> Likenesses:
        noise = self._noise_at(item.update)
        gradient_noise = min(noise * _GRADIENT_FACTOR, _MOST_NOISE)
        if item.kind == "gradients" and item.values:
            # A gradient that is 0 but for rounding, as a bias's before a norm is, has no direction to compare.
            usual = 0.05 * median(each.size or 0 for each in item.values.values())
            return self._each(
                item.values,
                [each.values for each in earlier],
                lambda name: gradient_noise * max(usual / (item.values[name].size or usual or 1), 1),
                item.kind,
            ) | self._missing(item, earlier)
        number = "loss" if item.kind == "backward" else "norm"
        totals = [
            {"": Summary.of_number(each.fields[number])}
            for each in (item, *earlier)
            if each.fields.get(number) is not None
        ]
        found = {}
        if len(totals) == 1 + len(earlier):
            found = self._each(
                totals[0], totals[1:], lambda _: noise if number == "loss" else gradient_noise, item.kind
            )
        if item.kind == "step":
            return found | self._moves(item, earlier)
        return found or self._each(item.values, [each.values for each in earlier], lambda _: noise, item.kind)

    def _missing(self, item: Item, earlier: list[Item]) -> Likenesses:
        """A gradient that only one side has differs, unless the trusted runs disagree on that too, as for experts."""
        if not earlier or not earlier[0].values or not (self._exact and self.repeats):
            return {}
        names = (
            (item.values.keys() ^ earlier[0].values.keys()) & self.run.weights.keys() & self.trusted[0].weights.keys()
        )
        return {name: Likeness("differs", math.inf) for name in sorted(names)}

    def _moves(self, item: Item, earlier: list[Item]) -> Likenesses:
        update = self.run.updates[self._places[item.update]]
        gradients = [each for each in update.of_kind("gradients") if each.values]
        is_exact = self._noise_at(item.update) == self.noise
        is_exact &= bool(gradients) and all(self.overall(each).state == "identical" for each in gradients)

        def noise(name: str) -> float:
            weights, move = self.run.weights[name], item.values[name]
            return 1e-3 + 4 * _ROUNDING.get(weights.dtype, 0) * (weights.size or 0) / (move.size or math.inf)

        found = self._each(item.values, [each.values for each in earlier], noise, item.kind)
        if not is_exact:
            # Adam blows rounding noise in a gradient up to a whole step, so only the steps' usual size is judged.
            ratios = [(item.values[name].size or 0) / size for name in found if (size := earlier[0].values[name].size)]
            is_usual = not ratios or abs(median(ratios) - 1) < max(0.02, self.noise * _GRADIENT_FACTOR)
            noisy = Likeness("noise", self.noise)
            found = {name: noisy if is_usual and each.differs else each for name, each in found.items()}
        weights = [each.fields.get("weights") for each in (item, *earlier[:1])]
        if None not in weights and len(set(weights)) > 1 and furthest(list(found.values())).state == "identical":
            found[" "] = Likeness("noise" if self.repeats else "varies")
        return found

    def _each(
        self, now: dict[str, Summary], earlier: list[dict[str, Summary]], noise: Callable[[str], float], kind: str
    ) -> Likenesses:
        found = {}
        for name, value in now.items() if earlier else ():
            # Gradients that overflow in both runs, as under loss scaling, have nothing to compare.
            if name in earlier[0] and (kind != "gradients" or value.is_finite or earlier[0][name].is_finite):
                # In random runs, a few values may agree by chance.
                exact = self._exact and (self.repeats or value.count >= FEW)
                found[name] = liken(
                    value, [each[name] for each in earlier if name in each], noise(name), _SHIFTS[kind], exact
                )
        return found
