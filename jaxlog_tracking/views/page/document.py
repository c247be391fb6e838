"""The page as one HTML text, which loads nothing from anywhere else."""

import base64
import functools
import graphlib
import hashlib
import html
import re
import string
from collections.abc import Mapping
from importlib import resources

from jaxlog_tracking.runs import format as fmt

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)


def document(title: str, answers: Mapping[str, str] | None = None) -> bytes:
    """The page of a report that holds these `answers`, each in base64, or else one that asks its server."""
    script = _script()
    # Unlike an attribute, the text of such an element is only decoded if the script asks for it.
    embedded = (
        f'<script type="text/plain" data-question="{html.escape(question)}">{answer}</script>'
        for question, answer in (answers or {}).items()
    )
    page = string.Template(_asset("page.html")).substitute(
        title=html.escape(title),
        connect="'self'" if answers is None else "'none'",
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        answers="\n".join(embedded),
    )
    return fmt.encode(page)


@functools.cache
def _script() -> str:
    """The modules as one, each after those that it imports. So no two may give one name to something at their top."""
    names = [each.name for each in (resources.files(__package__) / "script").iterdir()]
    modules = {name: _asset(f"script/{name}") for name in sorted(names) if name.endswith(".js")}
    order = graphlib.TopologicalSorter({name: _IMPORT.findall(text) for name, text in modules.items()})
    return "\n".join(_IMPORT.sub("", modules[name]) for name in order.static_order())


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
