"""Reads what torch, transformers, DeepSpeed and OpenTau print about loading a state dict."""

import itertools
import re

from farm.events import Event, Load

MENTIONS_KEYS = re.compile(
    rb"key|weights (?:of|were)|size mismatch|load report|\| *(?:missing|unexpected|mismatch|conversion)|"
    rb"\s- \S+\s*$|\.\.\. and \d|latest file|^notes:"
)
MAX_KEYS = 10_000

_ALL_LOADED = re.compile(r"All keys (?:loaded|matched) successfully|All model checkpoint weights were used")
_HEADING = re.compile(r"(Missing|Unexpected) keys\b[^:]{0,400}: *(\d{1,9}) keys?\b", re.IGNORECASE)
_ITEM = re.compile(r"(?:^|\s)- (\S+)\s*$")
_REPORT = re.compile(r"(\S+) +LOAD REPORT")
_ROW = re.compile(r"([\w.]+(?:\{[\d,. ]+\}[\w.]*)*) *\| *(MISSING|UNEXPECTED|MISMATCH|CONVERSION)\b")
_KEY_LIST = r"[ _]key\(?s\)?[\w '()]{0,40}[:=] *(\[[^\][]*\]|\{[^{}]*\}|\".*\"|[a-z_]\w*\.[\w., ]+$)"
_LISTS = [
    (field, re.compile(pattern, re.IGNORECASE))
    for field, pattern in (
        ("missing", r"\bmissing" + _KEY_LIST),
        ("unexpected", r"\bunexpected" + _KEY_LIST),
        ("missing", r"and are newly initialized: (\[[^\][]*\])"),
        ("unexpected", r"were not used when initializing \w+: (\[[^\][]*\])"),
        ("mismatched", r"size mismatch for ([\w.]+):"),
    )
]
_NO_CHECKPOINT = re.compile(r"Unable to find latest file at (\S+?),")


class LoadReader:
    """Collects the lines of one report on a state-dict load. `flush` ends the report and returns its event."""

    def __init__(self, rank: int | None) -> None:
        self._rank = rank
        self.open = False
        self._reset(None)

    def _reset(self, line: int | None) -> None:
        self._line = line
        self._keys: dict[str, dict[str, None]] = {"missing": {}, "unexpected": {}, "mismatched": {}}
        self._announced = {"missing": 0, "unexpected": 0}
        self._listing: str | None = None
        self._model_name = ""

    def read(self, text: str, line: int) -> list[Event]:
        if _ALL_LOADED.search(text):
            return [*self.flush(), Load(line=line, rank=self._rank)]
        if absent := _NO_CHECKPOINT.search(text):
            return [*self.flush(), Load(failure=f"there is no {absent[1]}", line=line, rank=self._rank)]
        if text.startswith("Notes:"):
            return self.flush()
        if report := _REPORT.search(text[:500]):
            done = self.flush()
            self._add("missing", [], line)
            self._model_name = report[1]
            return done
        if heading := _HEADING.search(text):
            self._add(heading[1].lower(), [], line)
            self._listing = heading[1].lower()
            self._announced[self._listing] = max(self._announced[self._listing], int(heading[2]))
        elif row := _ROW.search(text[:500]):
            field = row[2].lower() if row[2] in ("MISSING", "UNEXPECTED") else "mismatched"
            self._add(field, _expand_layers(row[1]), line)
        elif self._listing and (item := _ITEM.search(text)):
            # Ranks on one pipe print the same lists, interleaved.
            known = any(item[1] in keys for keys in self._keys.values())
            if not known and len(self._keys[self._listing]) < self._announced[self._listing]:
                self._add(self._listing, [item[1]], line)
        else:
            for field, pattern in _LISTS:
                if listed := pattern.search(text):
                    self._add(field, re.findall(r"[^\s,'\"\[\]{}]+", listed[1]), line)
        return []

    def _add(self, field: str, keys: list[str], line: int) -> None:
        if not self.open:
            self.open = True
            self._reset(line)
        if len(self._keys[field]) < MAX_KEYS:
            self._keys[field].update(dict.fromkeys(keys))

    @property
    def awaits_keys(self) -> bool:
        """True if a heading has announced a list of keys, and none has come yet."""
        return self._listing is not None and self._announced[self._listing] > 0 and not self._keys[self._listing]

    def flush(self) -> list[Event]:
        if not self.open:
            return []
        missing, unexpected, mismatched = map(list, self._keys.values())
        load = Load(
            missing=missing,
            unexpected=unexpected,
            mismatched=mismatched,
            unlisted_missing=max(self._announced["missing"] - len(missing), 0),
            unlisted_unexpected=max(self._announced["unexpected"] - len(unexpected), 0),
            what=self._model_name,
            line=self._line,
            rank=self._rank,
        )
        self.open = False
        self._reset(None)
        return [load]


def _expand_layers(key: str) -> list[str]:
    """Expands `h.{0, 1}.bias` or `h.{0...11}.bias` into one key for each layer."""
    choices = []
    for index, part in enumerate(re.split(r"\{([^}]*)\}", key)):
        if index % 2 == 0:
            choices.append([part])
        elif span := re.fullmatch(r"(\d{1,4})\.\.\.(\d{1,4})", part):
            choices.append([str(layer) for layer in range(int(span[1]), int(span[2]) + 1)])
        else:
            choices.append(re.findall(r"\d+", part))
    return ["".join(parts) for parts in itertools.islice(itertools.product(*choices), MAX_KEYS)]
