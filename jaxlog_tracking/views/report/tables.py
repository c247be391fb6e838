"""The report's tables: one of the runs, and one for each way to group them. A row is also a curve in each chart."""

import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxlog_tracking.analysis.fields import (
    Rank,
    all_fields,
    describe_fields,
    differing_fields,
    find_field,
    is_seed,
    partition,
    rank,
)
from jaxlog_tracking.analysis.listing import Line, line_of, shown_fields
from jaxlog_tracking.analysis.outlines import Outline
from jaxlog_tracking.runs.config import Config, field_text
from jaxlog_tracking.runs.summary import STATS
from jaxlog_tracking.views.plot import COLOURS

_GROUPINGS = 4


@dataclass(frozen=True)
class TableRow:
    """`runs` are indices, `lines` has its values for each of `STATS`, and `words` are what a filter looks in."""

    runs: list[int]
    colour: str
    lines: dict[str, Line]
    words: list[str]

    @property
    def line(self) -> Line:
        return self.lines["last"]


@dataclass(frozen=True)
class RunTable:
    """`by` is `None` for the table that has a row for each run."""

    by: list[str] | None
    fields: list[str]
    keys: Sequence[str]
    rows: list[TableRow]

    def field_ranks(self, field: str) -> list[int | None]:
        """Each row's place in the order of that column, or `None` if it has no value there."""
        return _places(
            [rank(row.line.config, field) if field in row.line.config else None for row in self.rows]
        )

    def key_ranks(self, key: str, stat: str) -> list[int | None]:
        cells = [row.lines[stat].cell(key) for row in self.rows]
        return _places([(0, cell.mean, "") if cell and not math.isnan(cell.mean) else None for cell in cells])


def _places(ranks: Sequence[Rank | None]) -> list[int | None]:
    places = {own: place for place, own in enumerate(sorted(set(filter(None, ranks))))}
    return [None if own is None else places[own] for own in ranks]


def tables_of(
    outlines: Sequence[Outline], keys: Sequence[str], by: Sequence[str]
) -> tuple[list[RunTable], int]:
    """The tables, and the index of the one to show first."""
    configs = [outline.config for outline in outlines]
    tables = [_table(outlines, keys, None, [[index] for index in range(len(outlines))])]
    for fields in _groupings(configs, [find_field(name, all_fields(configs)) for name in by]):
        tables.append(_table(outlines, keys, fields, partition(configs, fields)))
    return tables, int(bool(by))


def _groupings(configs: Sequence[Config], wanted: list[str]) -> list[list[str]]:
    """The one that was asked for, the one that joins seeds, and single fields, as far as they join any runs."""
    differing = [field for field in differing_fields(configs) if not is_seed(field)]
    # A field with a value for each run, such as its folder, is no setting.
    settings = [field for field in differing if len(partition(configs, [field])) < len(configs)]
    found = {str(sorted(partition(configs, wanted))): wanted} if wanted else {}
    for fields in [*([field] for field in settings[: _GROUPINGS - 1]), settings]:
        if len(groups := partition(configs, fields)) < len(configs) and (fields or not differing):
            found.setdefault(str(sorted(groups)), fields)
    return list(found.values())


def _table(
    outlines: Sequence[Outline], keys: Sequence[str], by: list[str] | None, groups: list[list[int]]
) -> RunTable:
    rows = []
    for index, group in enumerate(groups):
        runs = [outlines[run] for run in group]
        name = runs[0].name if by is None else describe_fields(runs[0].config, by) or "all runs"
        lines = {stat: line_of(name, runs, keys, stat) for stat in STATS}
        rows.append(TableRow(group, _colour(index, len(groups)), lines, [name, lines["last"].status]))
    fields = shown_fields([row.line for row in rows])
    for row in rows:
        config = row.line.config
        row.words.extend(f"{field}={field_text(config[field]):.200}" for field in fields if field in config)
    return RunTable(by, fields, keys, rows)


def _colour(index: int, count: int) -> str:
    if count <= len(COLOURS):
        return COLOURS[index]
    # Neighbours in the table, which tend to be alike, get hues that are alike, and differ in lightness.
    parts = colorsys.hls_to_rgb((0.6 - 0.85 * index / count) % 1, (0.3, 0.41, 0.54)[index % 3], 0.62)
    return "#" + "".join(f"{round(255 * part):02x}" for part in parts)
