"""Reads rows of numbers under a header, as fastai, skorch, pandas and many scripts print them.

step     loss  grad_norm
   1   2.7315      1.239
"""

import re

from farm.series.names import Kind, classify, step_place

_MAX_WIDTH = 2000
_RESULTS = (Kind.LOSS, Kind.EVAL_LOSS, Kind.EVAL, Kind.REWARD)
_SPLIT_NAMES = ("split", "phase", "mode", "stage")
_BOX = re.compile("[\u2502\u2503\u2551]")
_NAME = re.compile(r"[A-Za-z_][^'\"|=:]{0,60}")
_NUMBER = re.compile(r"(?i)[-+]?(?:\.?\d|nan\b|inf(?:inity)?\b|tensor\()")
_TWO_NUMBERS = re.compile(r"[-\d.,]+ [-\d., ]+")
_COUNT = re.compile(r"\d{1,15}")
_WORD_OR_NUMBER = re.compile(r"\w[\w.+-]*")
_DATE_OR_TIME = re.compile(r"\d{4}-\d\d-\d\dT?|\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?")
_WORD = re.compile(r"\S+")
_PHRASE = re.compile(r"\S+(?: \S+)*")
_EMPTY = ("", "-", "--", "no log", "n/a", "none")

_Cell = tuple[str, int, int]
"""A cell's text, start and end."""


def _cells(line: str, pattern: re.Pattern[str]) -> list[_Cell]:
    return [(each[0], *each.span()) for each in pattern.finditer(line)]


def _may_be_header(line: str) -> bool:
    line = line.lower()
    return "loss" in line or "rew" in line or "return" in line or "acc" in line


def _is_count(name: str) -> bool:
    return step_place(name) is not None or classify(name)[0] is Kind.EPOCH


def _is_known(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and (_is_count(name) or classify(name)[0] is not Kind.OTHER)


class _Header:
    def __init__(self, cells: list[_Cell], delimiter: str = "") -> None:
        """`delimiter` is empty where the columns are aligned with spaces."""
        self._cells, self.delimiter = cells, delimiter
        self.names = [name for name, _, _ in cells]
        self.known = [index for index, name in enumerate(self.names) if _is_known(name)]
        self.is_of_results = len(self.known) > 1 and any(classify(self.names[at])[0] in _RESULTS for at in self.known)

    def cells_of(self, line: str) -> list[str] | None:
        """Returns one cell for each name, or None if the line has another shape."""
        if self.delimiter:
            texts = [cell.strip() for cell in line.split(self.delimiter)]
            return texts if len(texts) == len(self.names) else None
        words, phrases = _cells(line, _WORD), _cells(line, _PHRASE)
        if len(words) == len(self.names) + 1 and words[0][0].isdigit() and words[0][2] <= self._cells[0][1]:
            # pandas numbers its rows in a column with no name.
            del words[0]
        if len(words) == len(self.names):
            return [text for text, _, _ in words]
        if any(_TWO_NUMBERS.fullmatch(text) for text, _, _ in phrases):
            phrases = words
        if len(phrases) == len(self.names):
            return [text for text, _, _ in phrases]
        return self._by_position(phrases) if 1 < len(phrases) < len(self.names) else None

    def _by_position(self, cells: list[_Cell]) -> list[str] | None:
        """Reads a row with blank cells. Each of the others must begin or end where its name does."""
        columns = {(0, start): index for index, (_, start, _) in enumerate(self._cells)}
        columns |= {(1, end): index for index, (_, _, end) in enumerate(self._cells)}
        row = [""] * len(self.names)
        for text, start, end in cells:
            if (index := columns.get((1, end), columns.get((0, start)))) is None:
                return None
            row[index] = text
        return row


def _find_headers(line: str) -> list[_Header]:
    """Returns each way to read the line as a header. Only a row shows whether `train loss` is one name or two."""
    if "=" in line or "Trial name" in line:
        # The first is a line of settings. In the second, which is Ray Tune's table, each row is another run.
        return []
    line = re.sub(r"^ *#", lambda mark: " " * len(mark[0]), line)
    for delimiter in "|\t;,":
        header = _Header([(name.strip(), 0, 0) for name in line.split(delimiter)], delimiter)
        if header.is_of_results and not any(name.count(" ") > 3 for name in header.names):
            return [header]
    by_phrase, by_word = _Header(_cells(line, _PHRASE)), _Header(_cells(line, _WORD))
    # A sentence may mention the step and the loss too, but among other words.
    is_sentence = len(by_phrase.names) < 2 and 2 * len(by_word.known) <= len(by_word.names)
    return [] if is_sentence else [each for each in (by_phrase, by_word) if each.is_of_results]


class Columns:
    """Turns each row into a line of names and values, which is then read as any other line is."""

    def __init__(self) -> None:
        self._headers: list[_Header] = []
        self._counts: list[int] = []
        """The epoch and the step of the latest row."""
        self._follows_text = self._follows_other_header = False
        self.unread = False
        """True if the latest line looked like a row, but did not fit the header."""

    def read(self, line: str) -> str | None:
        """Returns None for a line that is not a row."""
        self.unread = False
        if len(line) > _MAX_WIDTH or not (self._headers or _may_be_header(line)):
            return None
        line = _BOX.sub("|", line)
        for header in self._headers:
            cells = header.cells_of(line)
            if cells and (row := self._row(header, cells)):
                self._headers, self._follows_text, self._follows_other_header = [header], False, False
                return row
        if _may_be_header(line) and (headers := _find_headers(line)):
            self._headers, self._counts, self._follows_text, self._follows_other_header = headers, [], False, False
        elif self._headers and (words := _WORD_OR_NUMBER.findall(_DATE_OR_TIME.sub("", line))):
            numbers = sum(bool(_NUMBER.match(word)) for word in words)
            if 2 * numbers + words[0].isdigit() > len(words):
                self.unread = not self._follows_other_header and (len(words) > 1 or not self._follows_text)
            else:
                self._follows_text = True
                self._follows_other_header |= not numbers and len(_PHRASE.findall(line.replace("|", "  "))) > 2
        return None

    def _row(self, header: _Header, cells: list[str]) -> str | None:
        row = list(zip(header.names, cells, strict=True))
        for name, cell in row[: header.known[0]]:
            # What comes before the numbers is a logger's prefix, a time or a split. Any other word names a run.
            if cell[:1].isalpha() and cell[:3] != name[:3] and name.lower() not in _SPLIT_NAMES:
                return None
        known = [row[index] for index in header.known if cells[index].lower() not in _EMPTY]
        if sum(bool(_NUMBER.match(cell)) for _, cell in known) < 2:
            return None
        counts = [_COUNT.match(cell.replace(",", "")) for name, cell in known if _is_count(name)]
        numbers = [int(count[0]) for count in counts if count]
        # After other output, a line of as many numbers may be another table's, such as a confusion matrix's.
        is_foreign = self._follows_text and all(cell.isdigit() for _, cell in known)
        if len(numbers) < len(counts) or is_foreign or (self._follows_other_header and numbers <= self._counts):
            return None
        self._counts = numbers
        rank = cells[0] + " " if header.known[0] and cells[0].startswith("[") else ""
        pairs = ((name, cell) for name, cell in row if _NAME.fullmatch(name) and cell.lower() not in _EMPTY)
        return rank + " | ".join(f"'{name}': {cell}" for name, cell in pairs)
