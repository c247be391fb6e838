"""`jaxlog report`: runs as one web page that needs no server and no network.

Every number comes from `analysis`, as those of `ls` and `plot` do. `page.html` lays the page out, and escapes all
text. `page.js` only hides, sorts, and hands Plotly the charts that are in view.
"""

import base64
import functools
import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.curves import x_title
from jaxlog_tracking.analysis.fields import shared_config
from jaxlog_tracking.analysis.keys import headline_keys, select_keys
from jaxlog_tracking.analysis.outlines import keys_of, outline_of
from jaxlog_tracking.errors import JaxLogValueError, import_extra
from jaxlog_tracking.health.diagnosis import diagnose
from jaxlog_tracking.plain_text import printable, shortened
from jaxlog_tracking.rows import sort_keys
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.config import field_text
from jaxlog_tracking.runs.incidents import Incident
from jaxlog_tracking.runs.reader import StoredRun
from jaxlog_tracking.views.diagnose import diagnosis_lines
from jaxlog_tracking.views.listing import cell_text, field_title, step_text
from jaxlog_tracking.views.report.charts import Chart, Charts, incident_charts
from jaxlog_tracking.views.report.gallery import gallery_of, media_lines, or_warn
from jaxlog_tracking.views.report.tables import tables_of

MAX_BYTES = 25_000_000
_TABLE_KEYS = 4
_INCIDENTS_WITH_CHARTS = 500


@dataclass(frozen=True)
class Card:
    """What went wrong in a run, by its index. Healthy runs with the same diagnosis share a card."""

    runs: list[int]
    diagnosis: list[str]
    incidents: list[tuple[Incident, str, list[Chart]]]


def render(
    runs: Sequence[StoredRun],
    title: str,
    patterns: Sequence[str],
    by: Sequence[str],
    estimator: Estimator,
    x: str | None,
) -> bytes:
    """The page, of at most `MAX_BYTES`. The charts get the room that all else leaves."""
    jinja2, plotly = import_extra("jinja2", "report"), import_extra("plotly.offline", "report")
    loader = jinja2.PackageLoader(__name__, ".")
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(
        printable=printable,
        shortened=shortened,
        text=field_text,
        field_title=field_title,
        step_text=step_text,
        cell_text=cell_text,
    )

    outlines, media = list(map(outline_of, runs)), list(map(media_lines, runs))
    numbers = keys_of(outlines)
    chosen = select_keys([*numbers, *sort_keys(set().union(*media))], patterns)
    keys = list(filter(set(numbers).__contains__, chosen))
    columns = keys[: 2 * _TABLE_KEYS] if patterns else headline_keys(keys, _TABLE_KEYS)
    keys = list(dict.fromkeys([*columns, *keys]))
    incidents = [or_warn(run.incidents) or [] for run in runs]
    tables, first_table = tables_of(outlines, columns, by)
    estimator.check_sizes(len(row.runs) for table in tables for row in table.rows)
    charts = Charts(runs, tables, [key for key in keys if key != x], estimator, x)

    scripts = [plotly.get_plotlyjs(), _asset("page.js")]
    context = {
        "title": title,
        "date": time.strftime("%Y-%m-%d %H:%M %Z"),
        "outlines": outlines,
        "shared_config": shared_config([outline.config for outline in outlines]),
        "tables": tables,
        "first_table": first_table,
        "key_count": len(chosen),
        "estimator": estimator,
        "x_title": x_title(runs, x),
        "incidents": incidents,
        "cards": _cards(runs, incidents),
        "gallery": gallery_of(runs, media, chosen, templates.get_template("media.html").module),
        "charts": charts,
        "style": _asset("page.css"),
        "scripts": scripts,
        "script_hashes": [
            base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts
        ],
    }
    template = templates.get_template("page.html")
    charts.fill(MAX_BYTES - len(fmt.encode(template.render(context))))
    page = fmt.encode(template.render(context))
    if len(page) > MAX_BYTES:
        raise JaxLogValueError(
            f"{len(runs)} runs of {len(keys)} keys do not fit a report's {MAX_BYTES / 1e6:g} MB. Name fewer runs, or "
            "choose keys with --keys."
        )
    return page


def _asset(name: str) -> str:
    return (resources.files(__name__) / name).read_text("utf-8")


def _cards(runs: Sequence[StoredRun], incidents: Sequence[Sequence[Incident]]) -> list[Card]:
    # If there are too many, every run's first incidents come before any run's later ones, and NaNs before spikes.
    order = sorted(
        (each.kind == "spike", number, run)
        for run, own in enumerate(incidents)
        for number, each in enumerate(own)
    )
    drawn = {(run, number) for _, number, run in order[:_INCIDENTS_WITH_CHARTS]}
    troubled, healthy = [], dict[tuple[str, ...], list[int]]()
    for index, (run, own) in enumerate(zip(runs, incidents, strict=True)):
        diagnosis = or_warn(functools.partial(diagnose, run))
        lines = diagnosis_lines(diagnosis) if diagnosis else ["This run could not be diagnosed."]
        if own or diagnosis is None or diagnosis.findings:
            charts = [
                incident_charts(run, each) if (index, at) in drawn else [] for at, each in enumerate(own)
            ]
            troubled.append(Card([index], lines, list(zip(own, map(run.describe, own), charts, strict=True))))
        else:
            healthy.setdefault(tuple(lines), []).append(index)
    return troubled + [Card(indices, list(lines), []) for lines, indices in healthy.items()]
