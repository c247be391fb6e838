"""Reading a CSV file of metrics that another logger, a spreadsheet or an editor saved.

`parse` decodes the file, finds its `_Header`, and has a `_CellParser` turn its lines into numbers, a `_Chunk` at a
time. A chunk of plain numbers takes the fast path in `columns.py`, and any other is parsed cell by cell.

The decimal mark may be a point or a comma. The first number that can be read in only one way, such as `0,5` or
`1,234.5`, settles the file's `_Notation`. If none does, `1,234` is refused rather than guessed.

The text may be UTF-8, UTF-16, UTF-32 or Windows-1252, delimited by commas, semicolons, tabs or bars. Rows may come in
any order, after a header in the first 100 lines, and `# comments` and repeated headers are skipped. A number may have
thousands separators, or be written as `87.5%` or `(1.5)`. `nan`, `NA`, `#N/A`, `null` and the like are NaN, except that
Keras's `NA` means not logged, as an empty cell does.
"""

import csv
import io
import itertools
import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogValueError, listed, suggest
from jaxlog_tracking.rows import COUNT_KEY
from jaxlog_tracking.runs.columns import (
    EMPTY,
    Cells,
    Columns,
    KeepUnended,
    Lines,
    are_whole,
    has_whole_steps,
    parse_plain,
    read_own,
    stack_cells,
)
from jaxlog_tracking.runs.format import unescape_key
from jaxlog_tracking.runs.sources.table import STEP_NAMES, Table, check_size, decoded, names_runs, step_column

CHUNK_CHARS = 1 << 18  # Small enough to stay in the processor's cache through the passes over it.

_MAX_TITLE_LINES = 100

_DELIMITERS = ",;\t|"
_SOUNDS_LIKE_STEPS = re.compile("step|iter|epoch", re.IGNORECASE)
_MOST_NAMES = 8
_STARTS_WITH_DIGIT = re.compile(r"\s*'?[+-]?\d")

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


def accepts(path: Path) -> bool:
    """Any file may be a CSV file, whatever its name. `read` explains what is wrong with one that is not."""
    return True


def read(path: Path, step_names: Sequence[str], live: bool, notify: Callable[[str], None]) -> Table:
    """A CSV file on its own. The steps are in the first of `step_names` that it has, or else in a usual column."""

    def keep_unended(line: int, has_all_cells: bool) -> bool:
        # An editor may have dropped the last line break.
        if not live:
            notify(unended_note(line, has_all_cells))
        return has_all_cells and not live

    check_size(path)
    lines, unended = (None if step_names else read_own(path)) or (None, None)
    if lines is not None and (live or not unended):
        return Table(lines, is_foreign=False)
    return parse(path, step_names, keep_unended, notify, may_hold_several=True)


def unended_note(line: int, is_kept: bool) -> str:
    """The warning about a last line that has no line break."""
    outcome = "It is read, but its last value may be cut short" if is_kept else "It is left out"
    return f"line {line}: no line break at the end. {outcome}; add one if the line is whole."


def parse(
    path: Path,
    step_names: Sequence[str],
    keep_unended: KeepUnended,
    notify: Callable[[str], None],
    *,
    may_hold_several: bool = False,
) -> Table:
    """The file's numbers. If it may hold several runs and has a column that names them, also its columns of text."""
    try:
        return _read_text(path, decoded(path), step_names, keep_unended, notify, may_hold_several)
    except _LineError as error:
        raise JaxLogValueError(f"{path}, {error}") from None


def _read_text(
    path: Path,
    original: str,
    step_names: Sequence[str],
    keep_unended: KeepUnended,
    notify: Callable[[str], None],
    may_hold_several: bool,
) -> Table:
    text = original.replace("\r\n", "\n").replace("\r", "\n")
    first = next(_chunks(text), None)
    if first is None or not (first.ended or keep_unended(1, True)):
        return Table(Lines(EMPTY, lambda index: 1))
    header = _find_header(first, step_names)

    def body() -> Iterator[_Chunk]:
        for chunk in _chunks(text):
            if chunk.first_line < header.next_line:
                chunk = chunk.from_line(header.next_line)
            if chunk.ended or _is_kept(chunk, header, keep_unended):
                yield chunk

    def line_of(index: int) -> int:
        numbers = (line for chunk in body() for line, _ in header.lines_in(chunk))
        return next(itertools.islice(numbers, index, None))

    try:
        parser = _CellParser(header, _shared_notation(body(), header))
        values, present = stack_cells(path, map(parser.parse, body()), len(header.cells))
    except _LineError as error:
        if not isinstance(error.__cause__, _OtherMarkError):
            raise
        parser = _CellParser(header, _notation_by_column(body(), header))
        values, present = stack_cells(path, map(parser.parse, body()), len(header.cells))
    has_numbers = np.asarray(present.any(axis=0))
    naming = [at for at, cell in enumerate(header.cells) if names_runs(cell) and at != header.step]
    texts: dict[int, list[str]] = {}
    if may_hold_several and naming:
        # The name of a run may look like a number, and a seed may be too long for a float.
        texts = {at: [] for at in parser.first_text if at in naming or not has_numbers[at]}
        texts |= {at: [] for at in naming if (abs(values[:, at]) >= 2**53).any()}
        for chunk in body() if texts else ():
            for _, cells in header.lines_in(chunk):
                for at, column in texts.items():
                    column.append(cells[at].strip())
    positions = _key_columns(header, _exact_cells(original, header), has_numbers, parser, texts, notify)
    steps = values[:, header.step].astype(np.int64)
    columns = Columns(steps, positions, values, present, header.cells[header.step].strip())
    named = {name: column for at, column in texts.items() if (name := header.cells[at].strip())}
    return Table(Lines(columns, line_of), named)


class _LineError(Exception):
    """What is wrong with one line. `parse` adds the file's name."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@dataclass(frozen=True)
class _Chunk:
    """Lines that end in a line feed; or, as a file's last chunk, one line that has no end."""

    first_line: int
    text: str

    @property
    def ended(self) -> bool:
        return self.text.endswith("\n")

    def split(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """The cells of each line, with its number. A quoted cell may take in further lines."""
        reader = csv.reader(io.StringIO(self.text), delimiter=delimiter, skipinitialspace=True)
        line = self.first_line
        try:
            for cells in reader:
                yield line, cells
                line = self.first_line + reader.line_num
        except csv.Error as error:
            raise _LineError(line, f"{error}. Look for a quote that is never closed.") from None

    def from_line(self, line: int) -> "_Chunk":
        lines = self.text.split("\n", line - self.first_line)
        return _Chunk(line, lines[-1] if len(lines) > line - self.first_line else "")


def _chunks(text: str) -> Iterator[_Chunk]:
    start, line, whole = 0, 1, text.rfind("\n") + 1
    while start < whole:
        part = text[start : text.find("\n", start + CHUNK_CHARS) + 1 or whole]
        yield _Chunk(line, part)
        # str.count would take a tenth of the whole reading time.
        line += int(np.count_nonzero(np.frombuffer(part.encode(), np.uint8) == ord("\n")))
        start += len(part)
    if whole < len(text):
        yield _Chunk(line, text[whole:])


@dataclass(frozen=True)
class _Header:
    """The line that names the columns. `cells` are as the file has them, and `step` is an index into them."""

    line: int
    delimiter: str
    cells: list[str]
    step: int

    @cached_property
    def next_line(self) -> int:
        return self.line + 1 + sum(cell.count("\n") for cell in self.cells)

    @property
    def counts_epochs(self) -> bool:
        return self.cells[self.step].strip().lower() == "epoch"

    def lines_in(self, chunk: _Chunk) -> Iterator[tuple[int, list[str]]]:
        """The number and the cells of each line that holds values."""
        for line, cells in chunk.split(self.delimiter):
            # Files that were joined repeat their header.
            if not _is_filler(cells) and cells != self.cells:
                yield line, cells


def _is_filler(cells: list[str]) -> bool:
    """Whether a line is empty or a comment."""
    return not any(map(str.strip, cells)) or (cells[0].startswith("# ") and not any(cells[1:]))


def _find_header(chunk: _Chunk, step_names: Sequence[str]) -> _Header:
    """The first line that names a step column and has a number below it. Titles above it are skipped.

    Each delimiter is tried, and the one that finds the best such line is the file's.
    """
    candidates = []
    for delimiter in _DELIMITERS:
        lines = _first_lines(chunk, delimiter)
        for (line, cells), (_, below) in itertools.pairwise([*lines, (0, [])]):
            step = step_column(cells, step_names or STEP_NAMES)
            if step is None:
                continue
            above_number = step < len(below) and _STARTS_WITH_DIGIT.match(below[step]) is not None
            candidates.append(((not above_number, line, -len(cells)), _Header(line, delimiter, cells, step)))
            if above_number:
                break
    if not candidates:
        raise _LineError(1, _no_step_column(chunk, step_names))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _no_step_column(chunk: _Chunk, step_names: Sequence[str]) -> str:
    """The message for a file without a step column. It suggests the columns that rise in whole numbers."""
    tables = []
    for delimiter in _DELIMITERS:
        lines = [cells for _, cells in _first_lines(chunk, delimiter)]
        # A title has fewer cells than most lines do.
        width = statistics.mode(map(len, lines)) if lines else 0
        tables.append(list(zip(*(cells for cells in lines if len(cells) == width), strict=True)))
    table = max(tables, key=len)
    counters = [name.strip() for name, *cells in table if name.strip() and _counts_up(name, cells)]
    counters.sort(key=lambda name: not _SOUNDS_LIKE_STEPS.search(name))

    wanted = " or ".join(map(repr, step_names)) or "'step' (or 'epoch')"
    hint = suggest(step_names[0], (name.strip() for name, *_ in table)) if step_names else ""
    first = chunk.text.lstrip()[:60].partition("\n")[0]
    offer = (
        f"Candidates: {listed(counters, _MOST_NAMES, _quoted)}."
        if counters
        else "No column counts up in whole numbers."
    )
    return (
        f"found no header with a {wanted} column.{hint} The file starts with {first!r}. "
        f"Name the step column with --step NAME, or read_run(path, step=NAME). {offer}"
    )


def _counts_up(name: str, cells: list[str]) -> bool:
    numbers = [_number(_normalise(cell), ".") for cell in cells if cell != name]
    whole = [number for number in numbers if number is not None and number.is_integer()]
    return len(whole) == len(numbers) and (len(whole) == 1 or any(number > whole[0] for number in whole))


def _quoted(name: str) -> str:
    return repr(name[:80])


def _first_lines(chunk: _Chunk, delimiter: str) -> list[tuple[int, list[str]]]:
    lines = []
    try:
        for line, cells in itertools.islice(chunk.split(delimiter), _MAX_TITLE_LINES + 2):
            if not _is_filler(cells):
                lines.append((line, cells))
    except _LineError:
        pass  # With the wrong delimiter, a long line is one cell that is too large.
    return lines


def _is_kept(chunk: _Chunk, header: _Header, keep_unended: KeepUnended) -> bool:
    """Whether to read the file's last line, `chunk`, which has no line break."""
    lines = (cells for _, cells in chunk.split(header.delimiter) if not _is_filler(cells))
    return any(keep_unended(chunk.first_line, len(cells) >= len(header.cells)) for cells in lines)


def _exact_cells(original: str, header: _Header) -> list[str]:
    """The header's cells, with each line break inside a key as the file spells it."""
    if header.next_line == header.line + 1:
        return header.cells
    lines = itertools.islice(io.StringIO(original, newline=""), header.line - 1, None)
    cells = next(csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True))
    if len(cells) != len(header.cells):
        raise _LineError(header.line, "the header is cut short, as it has no line break at its end.")
    return cells


def _grammar(mark: str, other: str) -> re.Pattern[str]:
    """The pattern of a number whose decimal mark is `mark`, and whose digits may be grouped by `other`."""
    thousands = rf"[1-9]\d{{0,2}}(?P<gap>[{other} '])\d{{3}}(?:(?P=gap)\d{{3}})*"
    lakhs = rf"[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}}"
    return re.compile(
        rf"(?P<sign>[+-]?)(?=[{mark}]?\d)(?P<whole>\d*|{thousands}|{lakhs})(?:[{mark}](?P<fraction>\d*))?"
        r"(?:[eE](?P<exponent>[+-]?\d{1,4}))?(?P<percent> ?%)?",
        re.ASCII,
    )


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


class _NotANumberError(ValueError):
    """The cell holds text."""


class _OtherMarkError(ValueError):
    """The cell is a number only with the other decimal mark."""


def _normalise(cell: str) -> str:
    """The cell in plain characters, with a minus in front for an accountant's `(1)` or `1-`."""
    if not cell.isascii():
        # Not NFKC, which would turn 10³ into 103.
        cell = "".join(" " if c.isspace() else str(unicodedata.decimal(c, c)) for c in cell)
        cell = cell.translate(_LOOKALIKES)
    cell = cell.strip().removeprefix("'")
    if cell.startswith("(") and cell.endswith(")"):
        return "-" + cell[1:-1]
    return "-" + cell[:-1] if cell.endswith("-") else cell


def _number(text: str, mark: str) -> float | None:
    match = _GRAMMARS[mark].fullmatch(text)
    if match is None:
        return None
    sign, whole, _, fraction, exponent, percent = match.groups("")
    digits = whole if whole.isdigit() else re.sub(r"\D", "", whole)
    # Moving the exponent rounds once, where dividing by 100 would round twice.
    return float(f"{sign}0{digits}.{fraction}e{int(exponent or 0) - 2 * bool(percent)}")


def _mark_implied_by(cell: str) -> str | None:
    """The decimal mark, if only one of the two makes a number of this cell."""
    text = _normalise(cell)
    marks = [mark for mark, grammar in _GRAMMARS.items() if grammar.fullmatch(text)]
    return marks[0] if len(marks) == 1 else None


@dataclass(frozen=True)
class _Notation:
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
        """The decimal mark that the fast path may assume, or `None` if each cell has to be checked."""
        return self.mark or ("." if self.point_by_default else None)

    def parse(self, cell: str) -> float:
        """Raises `_NotANumberError` for text, and `ValueError` for a number whose meaning is in doubt."""
        text = _normalise(cell)
        value = _number(text, self.mark or ".")
        if value is None:
            return self._parse_other(cell, text)
        in_doubt = self.mark is None and ("," in text or not self.point_by_default)
        if in_doubt and (other := _number(text, ",")) not in (None, value):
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
        if self.mark and (mark := _mark_implied_by(cell)):
            raise _OtherMarkError(
                f"{cell!r} implies a decimal {_MARK_NAMES[mark]}, but line {self.line} implies a decimal "
                f"{_MARK_NAMES[self.mark]}. Use one of them throughout."
            )
        excerpt = cell if len(cell) <= 40 else cell[:40] + "..."
        raise _NotANumberError(f"{excerpt!r} is not a number. Correct the cell or empty it.")


def _shared_notation(chunks: Iterable[_Chunk], header: _Header) -> list[_Notation]:
    """One notation for all columns, from the first number in the file that shows the decimal mark."""
    # Spreadsheets separate with semicolons or tabs where the point groups thousands.
    unknown = _Notation(None, point_by_default=header.delimiter not in ";\t")
    return [next((notation for _, notation in _evidence(chunks, header)), unknown)] * len(header.cells)


def _notation_by_column(chunks: Iterable[_Chunk], header: _Header) -> list[_Notation]:
    """A notation for each column. A file has both marks when a spreadsheet took some of its columns for text."""
    found: dict[int, _Notation] = {}
    for column, notation in _evidence(chunks, header):
        found.setdefault(column, notation)
    return [found.get(column, _Notation(None, point_by_default=False)) for column in range(len(header.cells))]


def _evidence(chunks: Iterable[_Chunk], header: _Header) -> Iterator[tuple[int, _Notation]]:
    """Each cell that shows the decimal mark, as its column and the notation that it implies."""
    signs = '."' if header.delimiter == "," else ".,"
    for chunk in chunks:
        if any(sign in chunk.text for sign in signs):
            for line, cells in chunk.split(header.delimiter):
                for column, cell in enumerate(cells):
                    if ("." in cell or "," in cell) and (mark := _mark_implied_by(cell)):
                        yield column, _Notation(mark, line)


class _CellParser:
    """Parses one file's chunks.

    Attributes:
        first_text: For each column with text in it, the error about the first such cell. Whether it is
            raised depends on whether the column has numbers too.
    """

    def __init__(self, header: _Header, notations: list[_Notation]) -> None:
        self._header = header
        self._notations = notations
        marks = {notation.plain_mark for notation in notations}
        self._plain_mark = marks.pop() if len(marks) == 1 else None
        self._width = len(header.cells)
        self.first_text: dict[int, _LineError] = {}

    def parse(self, chunk: _Chunk) -> Cells:
        header, mark = self._header, self._plain_mark
        if (
            mark
            and chunk.ended
            and (cells := parse_plain(chunk.text, self._width, header.delimiter, mark))
            and has_whole_steps(cells, header.step)
        ):
            return cells
        return self._parse_with_care(chunk)

    def _parse_with_care(self, chunk: _Chunk) -> Cells:
        parsed = []
        for line, cells in self._header.lines_in(chunk):
            if any("\n" in cell for cell in cells) and chunk.text.count('"') % 2:
                raise _LineError(line, "a quote is never closed.")
            if len(cells) < self._width or any(map(str.strip, cells[self._width :])):
                raise _LineError(line, self._width_problem(len(cells)))
            numbers = [
                self._parse_cell(line, column, cell) for column, cell in enumerate(cells[: self._width])
            ]
            step = numbers[self._header.step]
            if step is None or not are_whole(np.array(step)):
                found = cells[self._header.step].strip()[:40]
                raise _LineError(
                    line, f"the step {found!r} is not a whole number up to 2^53. Correct or remove the row."
                )
            parsed.append(numbers)
        present = np.array([[value is not None for value in numbers] for numbers in parsed], np.bool_)
        return np.array(parsed, np.float64).reshape(-1, self._width), present.reshape(-1, self._width)

    def _parse_cell(self, line: int, column: int, cell: str) -> float | None:
        # Keras writes NA for the epochs in which it did not validate.
        if not cell or cell.isspace() or (cell == "NA" and self._header.counts_epochs):
            return None
        try:
            return self._notations[column].parse(cell)
        except ValueError as cause:
            error = _LineError(line, f"in column {self._header.cells[column].strip()!r}, {cause}")
            if not isinstance(cause, _NotANumberError):
                raise error from cause
            self.first_text.setdefault(column, error)
            return None

    def _width_problem(self, width: int) -> str:
        problem = f"the header on line {self._header.line} has {self._width} cells, and this has {width}. "
        if width > self._width and self._header.delimiter == ",":
            return problem + "Numbers with commas in them need quotes, or semicolons between the cells."
        return problem + "Correct or remove the row."


def _key_columns(
    header: _Header,
    cells: list[str],
    has_numbers: NDArray[np.bool_],
    parser: _CellParser,
    kept_as_text: Collection[int],
    notify: Callable[[str], None],
) -> dict[str, int]:
    """The index of each key's column. Columns without a name, or with only text, are left out."""
    names = [unescape_key(cell if unescape_key(cell) != cell else cell.strip()) for cell in cells]
    if (step_name := names[header.step]) != "step":
        if names.count(step_name) > 1:
            raise _LineError(header.line, f"two columns are named {step_name!r}. Rename or remove one.")
        # Another column holds the steps, so one named `step` gets the key under which a labelled run has its count.
        names = [COUNT_KEY if name == "step" else name for name in names]
    names[header.step] = "step"
    if "wall_time" not in names:
        names = [re.sub(r"(?i)\Awall[ _-]?time\Z", "wall_time", name) for name in names]
    columns: dict[str, int] = {}
    for index, name in enumerate(names):
        if index in kept_as_text:
            continue
        if index in parser.first_text and has_numbers[index]:
            raise parser.first_text[index]
        if not cells[index].strip():
            # pandas saves its index as a first column with no name.
            if index > 0 and has_numbers[index]:
                raise _LineError(header.line, f"column {index + 1} has numbers but no name. Give it one.")
        elif name in columns:
            raise _LineError(header.line, f"two columns are named {name!r}. Rename or remove one.")
        elif index not in parser.first_text:
            columns[name] = index
    del columns["step"]
    if parser.first_text and not columns.keys() - {"wall_time"}:
        raise next(iter(parser.first_text.values()))
    if left_out := [index for index in parser.first_text if index not in kept_as_text]:
        first, *others = left_out
        other_names = listed((names[index] for index in others), _MOST_NAMES, _quoted)
        likewise = f" The same goes for {other_names}." if others else ""
        notify(f"{parser.first_text[first]} As the column has no numbers at all, it is left out.{likewise}")
    return columns
