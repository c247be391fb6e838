import re
import sys
import types
from pathlib import Path

import pytest

import jaxlog_tracking
from tests.peers import nnx

ROOT = Path(__file__).parents[1]
SAMPLE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if SAMPLE.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run(page, monkeypatch):
    if page.name == "README.md":
        monkeypatch.setenv("JAXLOG_BACKEND", "csv")
    text, module = page.read_text("utf-8"), types.ModuleType("sample")
    monkeypatch.setitem(sys.modules, "sample", module)
    for sample in SAMPLE.finditer(text):
        if nnx is None and "nnx" in sample[1]:
            continue
        # The blank lines make a traceback point at the page's own line.
        code = "\n" * text.count("\n", 0, sample.start(1)) + sample[1]
        exec(compile(code, str(page), "exec"), vars(module))


def test_every_public_name_imports_and_is_in_the_reference():
    overview, reference = (
        (ROOT / f"docs/reference/{page}.md").read_text("utf-8") for page in ("api", "docstrings")
    )
    for package in (jaxlog_tracking, jaxlog_tracking.stateful):
        for name in package.__all__:
            assert getattr(package, name).__doc__
            assert f"::: {package.__name__}.{name}\n" in reference
            assert f"`{name}`" in overview
