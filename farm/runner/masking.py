"""Keeps secrets out of logs and events."""

import re
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from farm.events import Event

MASK = "***"
MIN_LENGTH = 6
"""A shorter secret would be masked in ordinary words and numbers too."""


class Masker:
    """Each stream needs its own, because it holds back the last bytes if they could be the start of a secret."""

    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {form for secret in secrets for form in (secret, repr(secret)[1:-1], *secret.splitlines())}
        texts = sorted((form for form in forms if len(form) >= MIN_LENGTH), key=len, reverse=True)
        self._secrets = [text.encode(errors="surrogateescape") for text in texts]
        self._text = re.compile("|".join(map(re.escape, texts))) if texts else None
        self._held = b""

    def stream(self, data: bytes, last: bool = False) -> bytes:
        if not self._secrets:
            return data
        data = self._held + data
        for secret in self._secrets:
            data = data.replace(secret, MASK.encode())
        starts = (n for secret in self._secrets for n in range(1, len(secret)) if data.endswith(secret[:n]))
        end = len(data) - (0 if last else max(starts, default=0))
        data, self._held = data[:end], data[end:]
        return data

    def text(self, text: str) -> str:
        return self._text.sub(MASK, text) if self._text else text

    def events(self, events: list[Event]) -> None:
        for event in events if self._text else ():
            for field in fields(event):
                if field.name != "source":
                    setattr(event, field.name, self._value(getattr(event, field.name)))

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(name): self._value(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._value(each) for each in value]
        return self.text(value) if isinstance(value, str) else value
