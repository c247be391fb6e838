"""Numbers as people and spreadsheets write them.

The first number that can be read in only one way, such as `0,5` or `1,234.5`, settles the decimal mark.
If none does, `1,234` is refused rather than guessed.
"""

import math
import re
import unicodedata
from dataclasses import dataclass

_NAN = re.compile(
    r"[+-]?(\.?nan[qs]?(\(\w*\))?|[qs]nan|1[.,]#(qnan|snan|ind)0*)"
    r"|n/?a|<na>|n\.a\.|null|none|#n/a|#nv|#num!|#zahl!|#div/0!",
    re.IGNORECASE,
)
_INFINITY = re.compile(r"[+-]?(\.?inf|infinity|∞|1[.,]#inf0*)", re.IGNORECASE)
_MARK_NAMES = {".": "point", ",": "comma"}
_LOOKALIKES = str.maketrans(
    "\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}\N{FULLWIDTH FULL STOP}", "--'."
)


def _grammar(mark: str, other: str) -> re.Pattern[str]:
    thousands = rf"[1-9]\d{{0,2}}(?P<gap>[{other} '])\d{{3}}(?:(?P=gap)\d{{3}})*"
    lakhs = rf"[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}}"
    return re.compile(
        rf"(?P<sign>[+-]?)(?=[{mark}]?\d)(?P<whole>\d*|{thousands}|{lakhs})(?:[{mark}](?P<fraction>\d*))?"
        r"(?:[eE](?P<exponent>[+-]?\d{1,4}))?(?P<percent> ?%)?",
        re.ASCII,
    )


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


class NotANumberError(ValueError):
    """The cell holds text."""


class OtherMarkError(ValueError):
    """The cell is a number only with the other decimal mark."""


def _tidy(cell: str) -> str:
    if not cell.isascii():
        # Not NFKC, which would turn 10³ into 103.
        cell = "".join(" " if c.isspace() else str(unicodedata.decimal(c, c)) for c in cell)
        cell = cell.translate(_LOOKALIKES)
    cell = cell.strip().removeprefix("'")
    if cell.startswith("(") and cell.endswith(")"):
        return "-" + cell[1:-1]
    return "-" + cell[:-1] if cell.endswith("-") else cell


def _read(text: str, mark: str) -> float | None:
    match = _GRAMMARS[mark].fullmatch(text)
    if match is None:
        return None
    sign, whole, _, fraction, exponent, percent = match.groups("")
    digits = whole if whole.isdigit() else re.sub(r"\D", "", whole)
    # Moving the exponent rounds once, where dividing by 100 would round twice.
    return float(f"{sign}0{digits}.{fraction}e{int(exponent or 0) - 2 * bool(percent)}")


def mark_shown_by(cell: str) -> str | None:
    """The decimal mark, if only one of the two makes a number of this cell."""
    text = _tidy(cell)
    marks = [mark for mark, grammar in _GRAMMARS.items() if grammar.fullmatch(text)]
    return marks[0] if len(marks) == 1 else None


@dataclass(frozen=True)
class Notation:
    """How a file, or one of its columns, writes numbers.

    Attributes:
        mark: The decimal mark that a number showed, if one did.
        line: Where it did.
        point_by_default: Whether `1.234` needs no other number to show what it means.
    """

    mark: str | None
    line: int = 0
    point_by_default: bool = True

    @property
    def plain_mark(self) -> str | None:
        """The mark that is known to be a decimal mark wherever it stands."""
        return self.mark or ("." if self.point_by_default else None)

    def parse(self, cell: str) -> float:
        """Raises `NotANumberError` for text, and `ValueError` for a number whose meaning is in doubt."""
        text = _tidy(cell)
        value = _read(text, self.mark or ".")
        if value is None:
            return self._parse_other(cell, text)
        in_doubt = self.mark is None and ("," in text or not self.point_by_default)
        if in_doubt and (other := _read(text, ",")) not in (None, value):
            raise ValueError(
                f"{cell!r} is ambiguous: it may be {value:g} or {other:g}, and no other number "
                "shows the decimal mark. Save the file without thousands separators and with more decimals."
            )
        return value

    def _parse_other(self, cell: str, text: str) -> float:
        if _NAN.fullmatch(text):
            return math.nan
        if _INFINITY.fullmatch(text):
            return -math.inf if text.startswith("-") else math.inf
        if self.mark and (mark := mark_shown_by(cell)):
            raise OtherMarkError(
                f"{cell!r} implies a decimal {_MARK_NAMES[mark]}, but line {self.line} implies a decimal "
                f"{_MARK_NAMES[self.mark]}. Use one of them throughout."
            )
        shown = cell if len(cell) <= 40 else cell[:40] + "..."
        raise NotANumberError(f"{shown!r} is not a number. Correct the cell or empty it.")
