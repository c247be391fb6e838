"""The report in headless Chromium, with no network. A console message or a request is a failure."""

import math
import os
import shutil
import warnings

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from jaxlog_tracking import Audio, Histogram, Image, Table, Text, Video, cli
from tests.runs.made import add_incident, make_run, write_run

pytestmark = pytest.mark.filterwarnings("default:No browser")

MARKUP = '</script><img src="x" onerror="console.error(1)"><b>&amp;%{y}</b>'
# Without these, Chromium contacts its maker's services.
FLAGS = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)


def write_report(folder):
    for name, lr, seed, end in [
        ("a", 0.1, 0, 9),
        ("b", 0.1, 1, 11),
        ("c", 0.15, 0, math.nan),
        ("d", 0.15, 1, -2),
    ]:
        layers = {f"act/{layer}/rms": [layer + seed + 1] * 3 for layer in range(3)}
        columns = {
            "loss": [20, 1e30 if name == "c" else 15, end],
            "acc": [1, 2, 3],
            MARKUP: [1, 2, 3],
            **layers,
        }
        write_run(folder / "runs" / name, columns, config={"lr": lr, "seed": seed})
    add_incident(folder / "runs/c", "nonfinite", 3, {MARKUP: [1, 50, math.nan], "loss": [3, 4, 5]})
    media = {
        "text": Text(MARKUP),
        "table": Table({MARKUP: [MARKUP]}),
        "histogram": Histogram([0, 1, 2], [3, 1]),
        "audio": Audio(np.zeros(80), 8000),
        "video": Video(np.zeros((2, 16, 16, 3))),
    }
    images = [{"image": Image(np.zeros((size, size)))} for size in (4, 8)]
    rows = {1: images[0], 2: images[1] | media | {MARKUP: 5}}
    make_run(rows, dir=folder / "runs/e", name=MARKUP, config={"lr": MARKUP, MARKUP: 1})
    assert cli.main(["report", str(folder / "runs"), "-o", str(folder / "a.html"), "--title", MARKUP]) == 0
    return (folder / "a.html").as_uri()


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    path = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
    if path is None:
        notice = "No browser was found, so the report's page is not tested. Install Chromium."
        if os.environ.get("REQUIRE_BROWSER"):
            pytest.fail(notice)
        warnings.warn(notice, stacklevel=1)
        pytest.skip(notice)
    url, events = write_report(tmp_path_factory.mktemp("report")), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS.split())
        page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
        page.set_default_timeout(60_000)
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", events.append)
        page.on(
            "request", lambda sent: sent.url == url or sent.url.startswith("data:") or events.append(sent.url)
        )
        page.goto(url)
        yield page, events
        browser.close()


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done, 20)))")
    page.wait_for_selector("body[aria-busy=false]")


def drawn(page, selector, expression):
    """The value of an expression in `plot`, once that chart is drawn."""
    plot = page.locator(f"{selector} .plot").first
    plot.scroll_into_view_if_needed()
    plot.locator(".main-svg").first.wait_for()
    settle(page)
    return plot.evaluate(f"plot => {expression}")


def names(page):
    return "".join(text[0] for text in page.locator("tr[data-row]:visible td:first-child").all_inner_texts())


def check_sorting(page):
    assert page.locator("#runs th:visible").all_inner_texts()[:4] == ["name", "lr", "seed", MARKUP]
    for order in ("dabc<", "badc<"):
        page.click("#runs th:visible >> text='loss'")
        assert names(page) == order
    page.select_option("#stat", "min")
    assert names(page) == "cbad<"


def check_filters_and_groups(page):
    loss, lines = "[data-key=loss]", "plot.data.map((trace) => trace.y)"
    assert drawn(page, loss, lines) == [[20, 15, 9], [20, 15, 11], [20, 1e30, None], [20, 15, -2]]
    assert drawn(page, loss, "plot.layout.yaxis.range[1]") < 25
    page.fill("#run-filter", "lr=0.1")
    assert (names(page), drawn(page, loss, lines)) == ("ba", [[20, 15, 9], [20, 15, 11]])
    page.check("#log")
    assert drawn(page, loss, "plot.layout.yaxis.type") == "log"
    page.fill("#run-filter", "")
    page.select_option("#grouping", "lr")
    assert drawn(page, loss, f"{lines}.filter((_, at) => at < 2 || at > 3)") == [
        [20, 15, 9],
        [20, 15, 11],
        [20, 15, 10],
        [20, 15, -2],
    ]
    assert drawn(page, loss, "plot.layout.yaxis.type") == "linear"
    assert "Diverged, and not in the mean: c at step 2" in page.inner_text(loss)
    page.uncheck(".legend:visible input >> nth=1")
    assert len(drawn(page, loss, lines)) == 3
    page.fill("#key-filter", "LOS act/1*s")
    assert page.locator("[data-key]:visible .name").all_inner_texts() == ["loss", "act/1/rms"]
    page.fill("#key-filter", "")
    page.select_option("#grouping", "nothing")


def check_zoom(page):
    span = "plot.layout.xaxis.range[1] - plot.layout.xaxis.range[0]"
    assert drawn(page, "[data-key=loss]", span) >= 2
    box = page.locator("[data-key=loss] .nsewdrag").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + box["width"] / 4, y, steps=3)
    page.mouse.up()
    assert 0.4 < drawn(page, "[data-key=acc]", span) < 0.7
    page.wait_for_timeout(400)  # Or Plotly counts the drag as the first of the clicks.
    page.mouse.dblclick(x, y, delay=20)
    assert drawn(page, "[data-key=acc]", span) >= 2


def check_layers_and_incidents(page):
    page.select_option("#layer-run", "b")
    assert drawn(page, "#layers", "plot.data[0].customdata") == [[2] * 3, [3] * 3, [4] * 3]
    assert page.locator("article").first.get_attribute("id") == "diagnosis-2"
    assert "step 3: NaN or infinity" in page.inner_text("#diagnosis-2 summary")
    assert drawn(page, "#diagnosis-2", "[plot.data[0].x, plot.data[0].y]") == [[1, 2, 3], [1, 50, None]]


def check_media_and_markup(page):
    image = page.locator("#media img:visible")
    image.scroll_into_view_if_needed()
    width = "async (image) => (await image.decode(), image.naturalWidth)"
    assert image.evaluate(width) == 8
    page.fill("#media input", "0")
    assert image.evaluate(width) == 4
    assert page.locator("#media :is(video, audio, svg)").count() == 3
    assert page.title() == MARKUP
    assert page.locator("h1, pre, #media th, #media td").all_text_contents() == [MARKUP] * 4
    hover = "(Plotly.Fx.hover(plot, [{ curveNumber: 4, pointNumber: 0 }]), plot.querySelector('.nums').textContent)"
    assert drawn(page, "[data-key*=onerror]", hover) == f"{MARKUP}5 at 2"
    assert page.locator("img[src=x], b").count() == 0


def test_a_reader_goes_through_the_page(opened):
    """One test, since starting the browser is most of its time, and each parallel process would start its own."""
    page, events = opened
    for check in (
        check_sorting,
        check_filters_and_groups,
        check_zoom,
        check_layers_and_incidents,
        check_media_and_markup,
    ):
        check(page)
        assert events == []
