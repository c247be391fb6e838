"""What `jaxlog show` prints: each key's last, least and greatest value, as a table for a terminal or as JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from jaxlog_tracking.analysis.curves import Curve, curve_of, faults_by_run, summarise_key
from jaxlog_tracking.analysis.fields import shared_nested_config
from jaxlog_tracking.analysis.forks import parent_text
from jaxlog_tracking.analysis.groups import incidents_of, last_step, name_of, numbered, status_of
from jaxlog_tracking.errors import listed
from jaxlog_tracking.plain_text import printable
from jaxlog_tracking.runs.incidents import Incident
from jaxlog_tracking.runs.reader import StoredRun
from jaxlog_tracking.views.terminal import chart, json_number, number, sparkline

_INCIDENTS_SHOWN = 5


def as_json(group: Sequence[StoredRun], curves: dict[str, Curve]) -> str:
    report = _report(group, curves)
    if len(group) > 1:
        faults = faults_by_run(curves)
        report["per_replica"] = [
            {
                "replica": own_number,
                **_report([run], {key: own for key in curves if (own := curve_of([run], key))}),
                "diverged": {key: fault.step for key, fault in faults[own_number].items() if fault.diverged},
            }
            for own_number, run in numbered(group)
        ]
    return json.dumps(report)


def _report(group: Sequence[StoredRun], curves: dict[str, Curve]) -> dict[str, object]:
    first = group[0]
    keys = {
        key: {
            name: None if x is None else json_number(x)
            for name, x in asdict(summarise_key(group, key, curve)).items()
        }
        for key, curve in curves.items()
    }
    return {
        "name": name_of(group),
        "status": status_of(group) if first.folder else None,
        "step": last_step(group),
        "replicas": len(group),
        "config": shared_nested_config([run.manifest.config for run in group]),
        "keys": keys,
        "incidents": [
            {name: getattr(incident, name) for name in ("kind", "step", "replica", "key")}
            for _, incident in incidents_of(group)
        ],
    }


def _incident_lines(incidents: Sequence[tuple[StoredRun, Incident]]) -> list[Text]:
    # Many spikes must not hide the one NaN.
    chosen = sorted(incidents, key=lambda pair: pair[1].kind == "spike")[:_INCIDENTS_SHOWN]
    more = f", of which {len(chosen)} are" if len(chosen) < len(incidents) else ""
    title = f"{len(incidents)} incident{'s' * (len(incidents) > 1)}{more}:"
    return [Text(title, "bold")] + [
        Text(f"  {printable(run.describe(each))}", "yellow" if each.kind == "spike" else "red")
        for run, each in sorted(chosen, key=lambda pair: pair[1].step)
    ]


def as_text(group: Sequence[StoredRun], curves: dict[str, Curve], console: Console, charts: bool) -> Group:
    step, ascii_only = last_step(group), console.options.ascii_only
    facts = [status_of(group)] if group[0].folder else []
    facts.append("no rows yet" if step is None else f"step {step}")
    if parents := parent_text(run.manifest.parent for run in group):
        facts.append(printable(f"forked from {parents}"))
    if len(group) > 1:
        facts.append(f"{len(group)} replicas (last and trend are their mean)")
    parts: list[RenderableType] = [Text.assemble((printable(name_of(group)), "bold"), ": ", ", ".join(facts))]

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("key", overflow="fold")
    for title in ("last", "min", "at", "max", "at"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("trend", style="cyan", no_wrap=True)
    for key, curve in curves.items():
        summary = summarise_key(group, key, curve)
        last, least, greatest = (
            Text(number(x), "" if math.isfinite(x) else "bold red")
            for x in (summary.last, summary.min, summary.max)
        )
        min_step, max_step = (
            Text("" if x is None else str(x), "dim") for x in (summary.min_step, summary.max_step)
        )
        trend = sparkline(curve.mean(), min(24, console.width // 5), ascii_only=ascii_only)
        table.add_row(Text(printable(key)), last, least, min_step, greatest, max_step, Text(trend))
    if curves:
        parts.append(table)
    for _, faults in sorted(faults_by_run(curves).items()):
        worst = min(faults.values(), key=lambda fault: (not fault.diverged, fault.step))
        keys = [key for key, fault in faults.items() if fault.diverged == worst.diverged]
        is_left_out = any(fault in curves[key].left_out_faults for key, fault in faults.items())
        outcome = "; the mean leaves it out there" if is_left_out else ""
        parts.append(Text(f"{worst}, in {listed(keys, 3, printable)}{outcome}", "bold red"))
    if short := [name for curve in curves.values() for name in curve.unfinished]:
        parts.append(Text(f"Unfinished, and so not in last: {listed(short, show=printable)}", "yellow"))
    if incidents := incidents_of(group):
        parts += _incident_lines(incidents)
    for key, curve in curves.items() if charts else ():
        lines = chart(curve.steps, curve.mean(), min(console.width, 100), 8, ascii_only=ascii_only)
        parts += [Text(f"\n{printable(key)}", "bold"), Text("\n".join(lines), no_wrap=True)]
    return Group(*parts)
