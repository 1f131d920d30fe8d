"""The few numbers that stand for a tensor, and what can be told from two of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

State = Literal["identical", "noise", "varies", "differs"]
"""`varies` means that the trusted runs do not agree, and that the value is of their usual size."""
_ORDER: tuple[State, ...] = ("identical", "noise", "varies", "differs")
# Trusted runs that are further apart than this do not repeat each other.
REPEATABLE = 0.01
FEW = 32


@dataclass(frozen=True, slots=True)
class Summary:
    dtype: str
    shape: str
    hash: int | None = None
    """None if the values could not be read."""
    is_finite: bool = True
    size: float | None = None
    """The root mean square. None for so few values that it would give them away."""
    mean: float = 0.0
    direction: tuple[float, ...] = ()

    @classmethod
    def read(cls, row: list[Any]) -> "Summary":
        dtype, _, shape = row[0].partition("[")
        shape = f"[{shape.replace(',', ', ')}"
        if len(row) < 4:
            return cls(dtype, shape, row[1] if row[1:] else None, is_finite=len(row) < 3)
        return cls(dtype, shape, row[1], True, row[2], row[3], tuple(row[4:]))

    @classmethod
    def of_number(cls, value: float | str) -> "Summary":
        """NaN and the infinities are written as text."""
        if isinstance(value, str):
            return cls("", "[]", 0, is_finite=False)
        return cls("", "[]", hash(value), True, abs(value), value, (math.copysign(1, value),))

    @property
    def count(self) -> int:
        return math.prod(int(each) for each in self.shape.strip("[]").split(",") if each.strip().isdecimal())

    @property
    def spread(self) -> float:
        """The standard deviation."""
        return math.sqrt(max((self.size or 0) ** 2 - self.mean**2, 0))

    def distance(self, other: "Summary") -> float:
        """About how far apart the two tensors are, as a share of their size. A reshaped tensor is the same one."""
        if self.dtype != other.dtype or self.count != other.count or self.is_finite != other.is_finite:
            return math.inf
        if self.size is None or other.size is None:
            return 0.0 if self.hash == other.hash else math.inf
        turned = max(abs(one - two) for one, two in zip(self.direction, other.direction, strict=True))
        apart = max(turned, abs(self.size - other.size) / (max(self.size, other.size) or 1))
        # Ids and masks have no rounding.
        return math.inf if self.hash != other.hash and self.dtype and "float" not in self.dtype else apart

    def scale_against(self, other: "Summary") -> float | None:
        """The factor, if this is the other tensor times a number other than 1."""
        if not (self.size and other.size) or self.count != other.count:
            return None
        for sign in (1, -1):
            factor = sign * self.size / other.size
            turned = max(abs(one - sign * two) for one, two in zip(self.direction, other.direction, strict=True))
            if turned < 1e-3 * min(abs(factor - 1), 1):
                return factor
        return None

    def describe_against(self, other: "Summary") -> str:
        """Says how it differs, where that can be put in a few words."""
        if not self.is_finite:
            return "NaN or infinite" if other.is_finite else ""
        if self.shape != other.shape or self.dtype != other.dtype:
            now, then = (self.dtype, other.dtype) if self.shape == other.shape else (self.shape, other.shape)
            return f"{'dtype' if self.shape == other.shape else 'shape'} {now}, was {then}"
        if self.size is None or other.size is None:
            return ""
        if self.count == 1:
            return f"{self.mean:.6g}, was {other.mean:.6g}"
        if factor := self.scale_against(other):
            return f"{factor:.4g} times what it was"
        parts = []
        if abs(self.mean - other.mean) > 0.1 * max(self.size, other.size):
            parts.append(f"mean {self.mean:.3g}, was {other.mean:.3g}")
        if abs(self.spread - other.spread) > 0.05 * max(self.spread, other.spread):
            parts.append(f"standard deviation {self.spread:.3g}, was {other.spread:.3g}")
        return "; ".join(parts)


@dataclass(frozen=True, slots=True)
class Likeness:
    state: State = "identical"
    distance: float = 0.0
    is_exact: bool = True
    """False if only the size of the values could be judged, since the values themselves are random."""

    @property
    def differs(self) -> bool:
        return self.state == "differs"


def furthest(likenesses: Sequence[Likeness]) -> Likeness:
    return max(likenesses, key=lambda each: (_ORDER.index(each.state), each.distance), default=Likeness())


def liken(now: Summary, trusted: Sequence[Summary], noise: float, shift: float, exact: bool = True) -> Likeness:
    """`trusted` is newest first. Random values differ only if their size has changed by the factor `shift`."""
    if not trusted or now.hash is None or trusted[0].hash is None:
        return Likeness()
    distance = now.distance(trusted[0])
    usual = trusted[0].distance(trusted[1]) if trusted[1:] else 0.0
    if distance <= noise and now.hash == trusted[0].hash:
        return Likeness()
    if exact and usual <= max(REPEATABLE, noise):
        return Likeness("noise" if distance <= max(noise, 10 * usual) else "differs", distance)
    return Likeness("differs" if is_shifted(now, trusted, shift) else "varies", distance, is_exact=False)


def is_shifted(now: Summary, trusted: Sequence[Summary], shift: float) -> bool:
    """True if the values cannot be other draws of what the trusted runs drew."""
    if all(each.dtype != now.dtype for each in trusted) or all(each.is_finite != now.is_finite for each in trusted):
        return True
    sizes = [each.size for each in trusted if each.size is not None]
    if now.size is None or len(sizes) < len(trusted):
        return False
    if not all(sizes) or not now.size:
        return bool(now.size) != any(sizes) and now.count >= FEW
    logs = list(map(math.log, sizes))
    chance = 4.5 / math.sqrt(now.count) if now.count > 1 else 0
    if min(abs(math.log(now.size) - each) for each in logs) > max(math.log(shift), chance, 5 * (max(logs) - min(logs))):
        return True
    means = [each.mean for each in trusted]
    allowed = max((shift - 1 + 2 * chance) * max(sizes), 5 * (max(means) - min(means)))
    return now.count >= FEW and min(abs(now.mean - each) for each in means) > allowed
