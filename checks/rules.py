"""The base of the checks that apply several rules, each of which a suite can turn off with `allow: [CODE]`."""

from typing import ClassVar, TypeVar

from pydantic import field_validator
from typing_extensions import Unpack

from farm.checks.base import Check, FindingFields, Patterns, Settings
from farm.util.errors import did_you_mean


class RuleSettings(Settings):
    codes: ClassVar[tuple[str, ...]] = ()
    """Every code that the check can report."""

    allow: Patterns = []
    """The codes of findings and warnings that are meant here, and so are not reported."""

    @field_validator("allow")
    @classmethod
    def _require_known_codes(cls, allowed: list[str]) -> list[str]:
        for code in allowed:
            if code not in cls.codes:
                hint = did_you_mean(code, cls.codes) or f"; the codes are {', '.join(sorted(cls.codes))}"
                raise ValueError(f"unknown code {code!r}{hint}")
        return allowed


RuleSettingsT = TypeVar("RuleSettingsT", bound=RuleSettings)


class RuleCheck(Check[RuleSettingsT]):
    """Drops the findings and warnings whose code the suite allows."""

    def allows(self, code: str) -> bool:
        return code in self.settings.allow

    def how_to_allow(self, code: str) -> str:
        """Advice for the end of a warning, in the form that `farm watch` and `farm check` turn into their option."""
        return f"if that is meant, set `{self.name}: {{allow: [{code}]}}`"

    def fail(self, message: str, *, code: str = "failed", **fields: Unpack[FindingFields]) -> None:
        if not self.allows(code):
            super().fail(message, code=code, **fields)

    def warn(self, message: str, *, code: str = "warning", **fields: Unpack[FindingFields]) -> None:
        if not self.allows(code):
            super().warn(message, code=code, **fields)
