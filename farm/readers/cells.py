"""Reads the numbers in a table's cells, as any locale, spreadsheet or script writes them."""

import re
import unicodedata

from farm.events import Event, Notice
from farm.series.names import Kind, classify
from farm.util.errors import InputError
from farm.util.text import strip_terminal_codes

_EMPTY = {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "<na>", "null", "none"}
_NUMBER = re.compile(r"[-+]?(?:[\d.,]+(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity))")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_WRAPPED = re.compile(r"(?:tensor|array|Array|np\.\w+|tf\.Tensor)\(\[?([^,()\]]+).*\)|=\"(.*)\"|\[([^,]+)\]")
_SIGNS = str.maketrans({"\u2212": "-", "\u221e": "inf", **dict.fromkeys(" '\u2019\ufffd")})
_LONGEST = 200


def is_empty(cell: str) -> bool:
    return cell.strip().lower() in _EMPTY


def number_text(cell: str) -> str | None:
    """Returns the sign, digits and marks of a cell that holds a number."""
    if len(cell) > _LONGEST:
        return None
    if _NUMBER.fullmatch(cell):
        return cell
    text = unicodedata.normalize("NFKC", strip_terminal_codes(cell)).translate(_SIGNS)
    text = text.removesuffix("%").removesuffix("(ind)")
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[wrapped.lastindex or 0]
    text = re.sub(r"^\((.*)\)$|^([\d.,]+)-$", lambda negative: "-" + (negative[1] or negative[2]), text)
    return text if _NUMBER.fullmatch(text) else None


class CellNumbers:
    """Reads the numbers of one file.

    `1,234` may be a fraction or a whole number. The other numbers of its column decide, or else those of the file.
    """

    def __init__(self, delimiter: str = ",") -> None:
        self._delimiter = delimiter
        self._decimal_marks: dict[str, str] = {}
        self._marks_seen: set[str] = set()
        self._guesses: dict[str, tuple[str, str]] = {}
        """For a column with no unambiguous number yet, its first cell and the decimal mark that was assumed."""

    def read(self, cells: dict[str, str], step_name: str | None = None) -> dict[str, float]:
        """Returns the values of the cells that hold numbers."""
        texts = {name: text for name, cell in cells.items() if cell and (text := number_text(cell))}
        ambiguous = set()
        for name, text in texts.items():
            if _GROUPED.fullmatch(text):
                ambiguous.add(name)
            elif (mark := max(".,", key=text.rfind)) != self._decimal_marks.get(name) and text.count(mark) == 1:
                self._note_decimal_mark(name, mark, cells[name])
        values = {}
        for name, text in texts.items():
            mark = max(".,", key=text.rfind)
            if name in ambiguous and (name == step_name or text.count(mark) > 1 or not self._is_decimal(name, text)):
                text = text.replace(mark, "")
            elif "," in text:
                text = text.replace("," if mark == "." else ".", "").replace(",", ".")
            try:
                values[name] = float(text)
            except ValueError:
                continue
        return values

    def _note_decimal_mark(self, name: str, mark: str, cell: str) -> None:
        earlier, assumed = self._guesses.pop(name, ("", mark))
        if assumed != mark and classify(name)[0] is not Kind.OTHER:
            raise InputError(
                f"{cell!r} under {name!r} leaves it unclear what the earlier {earlier!r} means; "
                "save the numbers with a decimal point and no thousands separator"
            )
        self._decimal_marks[name] = mark
        self._marks_seen.add(mark)

    def _is_decimal(self, name: str, text: str) -> bool:
        mark, other = ",." if "," in text else ".,"
        if name in self._decimal_marks:
            return self._decimal_marks[name] == mark
        # Among commas, another column's "0,1" is more likely a list than a sign that points separate thousands.
        # Semicolons are used so that commas can be decimal marks.
        separates_thousands = self._marks_seen == {other} and self._delimiter != (";" if mark == "," else ",")
        return self._guesses.setdefault(name, (text, other if separates_thousands else mark))[1] == mark

    def notices(self) -> list[Event]:
        """Mentions the first metric whose commas were read with nothing to confirm it."""
        for name, (text, assumed) in self._guesses.items():
            confirmed = assumed == "," and ("," in self._marks_seen or self._delimiter == ";")
            if "," in text and not confirmed and classify(name)[0] is not Kind.OTHER:
                meaning = "a decimal mark" if assumed == "," else "a thousands separator"
                return [Notice(message=f"the comma in {text!r} under {name!r} was taken as {meaning}")]
        return []
