"""The HTML tables that a run, or a list of runs, shows in a notebook."""

import html
from collections.abc import Sequence

from jaxlog_tracking.runs.config import field_text

_MAX_ROWS = 60


def html_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = ["".join(f"<th>{_escaped(title)}</th>" for title in header)]
    lines += ["".join(f"<td>{_escaped(value)}</td>" for value in row) for row in rows[:_MAX_ROWS]]
    if len(rows) > _MAX_ROWS:
        lines.append(f'<td colspan="{len(header)}">and {len(rows) - _MAX_ROWS} more</td>')
    head, *body = (f"<tr>{line}</tr>" for line in lines)
    # The classes keep MathJax from reading a key with dollar signs as a formula.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{_escaped(caption)}</caption>'
        f"<thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"
    )


def _escaped(value: object) -> str:
    return html.escape(f"{value:.5g}" if isinstance(value, float) else field_text(value))
