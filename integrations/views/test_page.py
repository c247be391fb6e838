"""The page in headless Chromium, as a report and as served. All tests share one browser, so they are in one file."""

import contextlib
import io
import itertools
import json
import math
import os
import time
import warnings
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

from integrations.views.reader import BROWSER, Reader, chromium, serving
from jaxlog_tracking import Audio, Histogram, Image, Table, Text, Video, cli, read_runs
from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.reading import Reading
from jaxlog_tracking.errors import JaxLogError
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.views.page import report
from jaxlog_tracking.views.page.answers import Answers
from jaxlog_tracking.views.page.catalog import Options
from jaxlog_tracking.views.page.watch import Watch
from tests.runs.made import add_incident, make_run, write_run
from tests.runs.outputs import new_tracker, step

pytestmark = pytest.mark.filterwarnings("default:No browser")

MARKUP = '</script><img src="x" onerror="console.error(1)"><b>&amp;$title</b>'
HYDRA = ",".join(f"model.option_{number}=value{number}" for number in range(7))[:140]
PERSIAN, JAPANESE = "می\u200cشود", "学習\u3000率"
PROMPT = "Start. " + "Tell me a long story. " * 40 + "MIDDLE " + "Once upon a time. " * 40
RED = [209, 36, 47, 255]


def write_runs(folder):
    for name, lr, seed, end in [
        ("a", 0.001, 0, 9),
        ("b", 0.001, 1, 11),
        ("c", 0.15, 0, math.nan),
        ("d", 0.15, 1, 2),
    ]:
        loss = [20, 60 if name == "c" else 15, 15, 1e30 if name == "c" else 12, end]
        splits = itertools.product(("train", "val", "test"), ("loss", "accuracy", "error"))
        columns = {
            "loss": loss,
            "signed": [-100, -1, 0, 1, 1000],
            "tokens": [10, 20, 40, 80, 160],
            MARKUP: [1] * 5,
        }
        columns |= {f"{split}/{metric}": [5, 4, 3, 2, seed + 1] for split, metric in splits}
        write_run(
            folder / name, columns | {"top_1": [1] * 5, "top_5": [2] * 5}, config={"lr": lr, "seed": seed}
        )
    around = {f"part/{name}": [1, 2, at] for at, name in enumerate("uvwxyz")}
    add_incident(
        folder / "c", "nonfinite", 5, {"loss": [15, 1e30, math.nan], **around}, keys=["loss", *around]
    )

    steps = [*range(1, 201), *range(901, 1011)]
    layers = {
        f"act/{layer}/rms": [layer + at / 1000 if at < 930 else math.nan for at in steps]
        for layer in range(12)
    }
    write_run(folder / HYDRA, layers, steps, config={"lr": 1, "name": JAPANESE})
    add_incident(folder / HYDRA, "spike", 100, {"act/0/rms": [1, 1, 1.1]})

    media = {
        "text": Text(MARKUP),
        "table": Table({"prompt": [PROMPT], "completion": [PROMPT], MARKUP: [20240131.0]}),
        "video": Video(np.zeros((2, 16, 16, 3))),
    }
    rows = {
        at: {"image": Image(np.zeros((at, at))), "weights": Histogram([0, 1, 2], [at, 20 - at])}
        for at in range(1, 13)
    }
    for at in (11, 12):
        rows[at]["clip"] = Audio(np.full(8000 * 30, at / 100), 8000)
    make_run(
        rows | {12: rows[12] | media},
        dir=folder / "e",
        name=PERSIAN,
        config={"lr": MARKUP},
        notes="First try",
    )


def write_report(runs, *flags):
    output = Path(runs).absolute().with_suffix(".html")
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(["report", str(runs), "-o", str(output), *flags]) == 0
    return output.as_uri()


@pytest.fixture(scope="module")
def one_reader():
    if BROWSER is None:
        notice = "No browser was found, so the page is not tested. Install Chromium."
        if os.environ.get("REQUIRE_BROWSER"):
            pytest.fail(notice)
        warnings.warn(notice, stacklevel=1)
        pytest.skip(notice)
    with chromium() as browser:
        yield Reader(browser)


@pytest.fixture
def reader(one_reader):
    one_reader.page.goto("about:blank")
    one_reader.troubles.clear()
    yield one_reader
    assert one_reader.troubles == []


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    write_runs(folder := tmp_path_factory.mktemp("page") / "runs")
    return folder


@pytest.fixture(scope="module", params=["report", pytest.param("served", marks=pytest.mark.slow)])
def url(request, runs, one_reader):
    if request.param == "report":
        yield write_report(runs, "--title", MARKUP)
    else:
        with serving(runs) as (address, _):
            yield address
            one_reader.page.goto("about:blank")


def test_charts_are_zoomed_and_read_by_mouse_and_by_keyboard(reader, url):
    loss, page = reader.open(url, "keys=loss").chart("loss"), reader.page
    titles = reader.texts("figcaption .name")
    page.mouse.click(*loss.pixel(0.5))
    page.touchscreen.tap(*loss.pixel(0.5))
    assert loss.readout[0] == "step 3"
    loss.drag(0.5, 0.99)
    assert loss.ranges[1] == reader.chart("val/loss").ranges[1] == (pytest.approx(2.9, abs=0.2), 5)
    page.mouse.dblclick(*reader.chart("loss").pixel(0.5))
    reader.settle()
    assert (loss.ranges[1], page.input_value("#keys-box"), reader.texts("figcaption .name")) == (
        (1, 5),
        "loss",
        titles,
    )
    loss.drag((0.5, 0.2), (0.5, 0.4))
    assert loss.ranges[0][1] < 30

    assert loss.press("0", "Home", "ArrowRight")[0] == "step 2"
    assert {loss.press("ArrowUp")[1] for _ in "abcd"} == {"a 15", "b 15", "c 60", "d 15"}
    loss.press("+")
    assert loss.ranges[1] == (1.5, 3.5)
    loss.press("Shift+ArrowRight")
    assert loss.ranges[1] == (2, 4)
    loss.press("-")
    assert loss.ranges[1] == (2, 6)


def test_no_value_is_hidden_by_a_blow_up_or_by_the_log_scale(reader, url):
    loss = reader.open(url, "keys=loss+signed").chart("loss")
    assert (loss.ranges[0], loss.note) == ((2, 60), "▴ Off the chart. \N{MULTIPLICATION SIGN} Not finite.")
    signed = reader.click("#log").chart("signed")
    assert (signed.ranges[0], signed.note) == ((-100, 1000), "Log scale, mirrored, and linear within ±1.")
    heights = []
    for key in ["Home"] + ["ArrowRight"] * 4:
        signed.press(key)
        heights.append(signed.card.locator(".dot").bounding_box()["y"])
    np.testing.assert_allclose(np.diff(heights) / (heights[2] - heights[1]), [2, 1, 1, 3], rtol=0.01)
    assert reader.chart("loss").ranges[0] == (2, 1e30)


def test_the_view_is_kept_in_the_address(reader, url):
    reader.open(url).type("#keys-box", "loss").type("#runs-box", "a").choose("#x", "tokens")
    reader.page.fill("#smooth", "0.5")
    reader.settle().chart("loss").press("+")
    reader.page.reload()
    loss = reader.settle().chart("loss")
    assert loss.ranges[1] == (47.5, 122.5)
    smoothed = np.average([20, 15, 15, 12], weights=[1, 2, 4, 8])
    assert loss.press("Home") == ["tokens 80", f"a {smoothed:.5g} (unsmoothed 12)"]
    assert reader.column("name") == ["a"]


def test_the_table_takes_any_key_and_shows_the_winners(reader, url):
    page = reader.open(url, "runs=a+b+c+d").page
    assert "val/loss" in reader.texts("#table th button")
    assert page.inner_text("#columns-count") == "8 of 15 keys shown"
    page.fill("#column-box", "top_*")
    page.press("#column-box", "Enter")
    assert reader.settle().column("top_5") == ["2", "2", "2\ndiverged", "2"]
    assert "top_1" not in reader.click("[title='Remove top_1']").texts("#table th button")
    page.eval_on_selector("#table", "table => { table.style.maxHeight = '90px'; table.scrollTop = 99 }")
    for order in ("dabc", "badc"):
        assert reader.click("#table th >> text='loss'").column("name") == list(order)
        assert page.eval_on_selector("#table", "table => table.scrollTop") == 0
    assert reader.column("loss") == ["11", "9", "2", "NaN\ndiverged"]
    assert reader.choose("#stat", "max").column("loss") == ["20", "20", "20", "1e+30\ndiverged"]


def test_runs_are_chosen_grouped_and_unticked(reader, url):
    reader.open(url, "keys=loss")
    assert reader.texts("#legend small")[0] == "lr=0.001, seed=0"
    for typed, names in [
        ("a d", "ad"),
        ("lr=1e-3", "ab"),
        ("status=finished seed=1", "bd"),
        ("lr=0.15, seed=0", "c"),
        ("b lr=0.001, seed=1", "b"),
        (HYDRA, [HYDRA]),
    ]:
        assert reader.type("#runs-box", typed).column("name") == list(names)
    assert "No run has the config field 'rl'" in reader.type("#runs-box", "rl=1").texts("#runs-error")[0]

    reader.type("#runs-box", "a b c d").choose("#group", "lr")
    assert reader.column("loss") == ["10 ± 1", "2\n1 of 2, 1 diverged"]
    loss = reader.chart("loss")
    assert loss.press("End")[1:] == ["lr=0.001 10 (9 to 11, 2 runs)", "lr=0.15 2 (1 run)"]
    assert "Diverged, and left out: c." in loss.note
    reader.click("#table td >> text='lr=0.001'").click("[aria-label='Draw b']").click("dialog >> text=Close")
    assert (reader.column("loss")[0], reader.chart("loss").press("End")[1]) == ("9", "lr=0.001 9")


def test_heatmaps_show_only_what_was_logged(reader, url):
    reader.open(url, "keys=act+top")
    assert reader.texts("#layers figcaption .name") == ["act/*/rms"]
    assert reader.chart("act/*/rms").note == "Red: not finite."
    assert reader.type("#runs-box", "lr=0.001").texts("#layers figcaption .name") == []
    layers = reader.type("#runs-box", "lr=1").chart("act/*/rms")
    assert (layers.colour(0.45)[3], layers.hover(0.45)) == (0, ["Not logged here"])
    # The chart's 1010 steps run from 34 pixels to 72 before its right edge.
    width = layers.canvas.bounding_box()["width"]
    at = {step: (34 + (width - 106) * step / 1010) / width for step in (198, 915, 945)}
    assert (layers.colour(at[915]) != RED, layers.colour(at[945])) == (True, RED)
    assert layers.hover(at[945], 0.17)[1] == "act/0/rms NaN"
    layers.drag(at[198] - 0.02, 0.45)
    layers.hover(0.15, 0.17)
    assert layers.press("End", "ArrowUp") == ["step 200", "act/1/rms 1.2"]
    reader.page.mouse.dblclick(*layers.pixel(0.1, 0.25))
    reader.settle()
    assert (layers.ranges[1], reader.texts("#layers figcaption .name")) == (
        (1, 1010),
        ["act/*/rms", "act/1/rms"],
    )


def test_the_root_cause_is_open_and_each_key_is_one_click_away(reader, url, runs):
    add = "#diagnosis article:has([title=c])"
    reader.open(url).click("#table tr:has([title=c]) .count")
    assert reader.texts(f"{add} details[open] summary") == [
        "step 5: NaN or infinity, first in 'loss', with 6 other keys"
    ]
    assert reader.texts(f"{add} figcaption .name") == ["loss"]
    assert reader.click(f"{add} >> text='part/z'").chart("part/z").press("End") == ["step 5", "c 5"]


def test_of_many_incidents_that_of_the_root_cause_comes_first(reader):
    write_run("runs/a", {"loss": [*np.linspace(2, 1, 59), math.nan]})
    add_incident("runs/a", "nonfinite", 60, {"loss": [1, 1, math.nan]})
    add_incident("runs/a", "spike", 5, {"loss": [2, 2, 2.01]})
    reader.open(write_report("runs")).click(".count")
    assert reader.texts("article details[open] summary") == reader.texts("article summary")[:1]
    root = json.loads(diagnosed("runs/a"))["findings"][0]
    assert reader.texts("article details[open] summary")[0].startswith(f"step {root['step']}:")


def test_a_fork_is_marked_and_a_short_parent_is_pointed_out(reader):
    write_run("runs/base", {"loss": [4, 3, 2]}, config={"lr": 1})
    write_run("runs/other", {"return": [1]}, config={"lr": 2})
    with new_tracker(dir="runs/fork", fork_from="runs/base", start_step=2, config={"lr": 1}) as tracker:
        for loss in (5, 6, 7):
            step(tracker, loss=loss)
    url = write_report("runs", "--keys", "loss", "return")
    assert reader.open(url, "runs=base+fork").chart("loss").note == "◆ Forked here."
    # A key that only other runs have gets neither a chart nor a column.
    assert reader.texts("figcaption .name") == reader.texts("th:has(.drop) button:first-child") == ["loss"]
    assert reader.choose("#group", "lr").column("step") == ["3 to 5\n1 short, counted as finished"]
    assert reader.choose("#group", "status").type("#runs-box", "base").chart("loss").note == ""


def test_a_jump_to_the_diagnosis_shows_a_drift_with_its_context(reader):
    file = write_run("runs/a", {"loss": [1, 2, 3]}) / fmt.INCIDENTS_FILE
    add_incident("runs/a", "drift", 3, {"loss": [1, 2, 3]})
    file.write_bytes(fmt.json_line(json.loads(file.read_text()) | {"context": {"3": {"shard": "<b>7"}}}))
    reader.open(write_report("runs"), height=400).click("nav >> text=Diagnosis")
    assert reader.page.locator("#diagnosis").bounding_box()["y"] < 50
    assert reader.texts("article details[open] summary") == ["step 3: a lasting rise in 'loss'"]
    assert "<b>7" in reader.texts("article dd")[0]


def diagnosed(run):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main(["diagnose", run, "--json"])
    return printed.getvalue()


def test_media_are_whole_and_can_be_enlarged(reader, url):
    table = reader.open(url, "keys=table+image+clip+weights+video").card("table")
    assert table.locator("td").all_text_contents() == [PROMPT, PROMPT, "20240131.0"]
    assert table.locator("td").first.bounding_box()["width"] > 300

    image, width = reader.card("image"), "async (image) => (await image.decode(), image.naturalWidth)"
    assert image.locator("img").evaluate(width) == 12
    image.locator("input").press("Home")
    image.locator("input").press("ArrowRight")
    reader.settle()
    assert (image.locator("img").evaluate(width), image.locator(".steps").inner_text()) == (2, "step 2")
    small = image.locator("img").bounding_box()["height"]
    image.locator(".enlarge").click()
    assert image.locator("img").bounding_box()["height"] > 2 * small

    clip = reader.card("clip")
    audio = clip.locator("audio").element_handle()
    assert audio.evaluate("async (audio) => (await audio.play(), [audio.duration, audio.paused])") == [
        30,
        False,
    ]
    clip.locator("input").press("ArrowLeft")
    reader.settle()
    assert audio.evaluate("audio => audio.paused")
    assert reader.card("video").locator("video").count() == 1
    assert reader.chart("weights").press("Home", "ArrowRight", "ArrowUp") == ["step 2", "90% from 1 to 2"]


def test_names_stay_text_and_leave_room_for_the_rest(reader, url):
    page = reader.open(url, "keys=onerror+text", width=700).page
    assert PERSIAN in reader.column("name")
    assert JAPANESE in reader.texts("#table td")
    assert page.locator("#table td").first.bounding_box()["width"] < 300
    assert reader.chart(MARKUP).press("End")[1] == "a 1"
    assert reader.card("text").locator("pre").inner_text() == MARKUP
    details = reader.click(f"#table td >> text='{PERSIAN}'").texts("dialog :is(dt, dd)")
    facts = dict(zip(details[::2], details[1::2], strict=True))
    assert (facts["lr"], facts["notes"], facts["versions.numpy"]) == (MARKUP, "First try", np.__version__)
    assert page.locator("img[src=x]").count() == 0
    assert page.title() == (MARKUP if url.startswith("file") else page.inner_text("h1"))
    reader.click("dialog >> text=Close").choose("#group", "lr")
    assert reader.texts("#table td:first-child")[:2] == ["lr=0.001", "lr=0.15"]


def test_a_report_says_what_it_leaves_out(reader, monkeypatch):
    values = np.random.default_rng(0).normal(size=(2, 3000))
    values[1, 1776] = 99
    for run, own in enumerate(values):
        write_run(f"runs/{run}", {"loss": own.tolist()}, config={"lr": 1, "seed": run})
    noise = np.random.default_rng(0).uniform(-1, 1, 30_000)
    rows = {
        at: {"note": Text(noise[at::100].tobytes().hex()), "clip": Audio(noise, 1000)} for at in range(1, 41)
    }
    make_run(rows, dir="runs/media")
    monkeypatch.setattr(report, "MAX_BYTES", 0)
    monkeypatch.setattr(report, "MEDIA_BYTES", 20_000)
    monkeypatch.setattr(report, "_LEADING_KEYS", 0)
    reader.open(write_report("runs", "--group-by", "lr", "--band", "range"))
    loss = reader.chart("loss")
    assert ("of 3,000 rows a run" in loss.note, loss.ranges[0][1]) == (True, 99)
    assert reader.click("#grouped button").chart("loss").ranges[0][1] == 99
    assert "Groups are based on 50 even steps here" in reader.choose("#group", "status").chart("loss").note
    place, line = loss.press("Home", "ArrowRight")
    assert float(line.split()[1]) == pytest.approx(values[:, int(place.split()[1]) - 1].mean(), abs=1e-3)
    assert "of 40 steps; jaxlog serve shows all" in reader.card("note").inner_text()
    assert "MB has no room in the report" in reader.card("clip").inner_text()


def write_awkward_runs(random):
    """Runs that diverge, stop short, mask a key, log at other steps, and fork."""
    for number in range(9):
        steps = np.arange(1, [13, 13, 9][number % 3]) * (2 if number == 4 else 1)
        loss, gain = random.uniform(1, 2, (2, len(steps)))
        loss[{1: -2, 2: 3, 5: -1}.get(number, 0)] = {1: math.inf, 2: math.nan, 5: 1e12}.get(number, 3)
        loss[-1] = {1: math.nan, 7: 1e30}.get(number, loss[-1])
        masked = [
            x if at > number % 4 and random.random() < 0.6 else None for at, x in enumerate(gain.tolist())
        ]
        columns = {"loss": loss.tolist(), "return": masked, "tokens": (steps // 2 * (number + 1)).tolist()}
        config = {
            "lr": [0.1, float(np.float32(0.003)), 1][number % 3],
            "sizes": [number % 2, 8],
            "opt": f"adam{number}",
        }
        columns["sparse"] = [1e-9 * (number + 1)] * (len(steps) - 1) + [1 if number == 6 else 1e-9]
        status = {2: "running", 3: "running", 8: "failed"}.get(number, "finished")
        write_run(
            f"runs/{number}", columns, steps.tolist(), config | {"clip": None} if number else config, status
        )
        # Rows are known as inherited by their times, and separate runs have clocks of their own.
        table = Path(f"runs/{number}", fmt.METRICS_FILE)
        table.write_text(table.read_text().replace(",1700000", f",17{number}0000"))
    for name, start in (("fork_a", 4), ("fork_b", 7)):
        with new_tracker(dir=f"runs/{name}", fork_from="runs/0", start_step=start, tags=["new"]) as tracker:
            for _ in range(4):
                step(tracker, loss=random.uniform(), tokens=50 + start)


_ASK_THE_REPORT = """async (questions) => {
  const source = [...document.scripts].at(-1).text.replace("busy(poll());", "export { askReport as ask };");
  const { ask } = await import(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
  const answers = await Promise.all(questions.map(([name, question]) => ask(name, question).catch(() => "error")));
  return JSON.stringify(answers, (_, x) => x instanceof Float64Array ? [...x].map(String) : x);
}"""


@pytest.mark.parametrize(
    "estimator",
    [
        Estimator("iqm", "ci"),
        *(
            pytest.param(Estimator(*pair), marks=pytest.mark.slow)
            for pair in [("mean", "std"), ("mean", "sem"), ("median", "ci"), ("median", "range")]
        ),
    ],
    ids=str,
)
def test_a_report_regroups_runs_as_analysis_does(reader, estimator):
    write_awkward_runs(random := np.random.default_rng(0))
    (watch := Watch(["runs"])).refresh()
    options = Options("", estimator=estimator, reading=Reading(tail=0.5))
    with warnings.catch_warnings(action="ignore"):
        page = report.Report(watch, options).render()
    # Without its policy, the page lets the test load a copy of the script that hands out its source.
    Path("a.html").write_bytes(page.replace(b"Content-Security-Policy", b"none"))
    groups = [sorted(random.choice(11, size, replace=False).tolist()) for size in [*range(2, 12)] * 2]
    groups += [[run] for run in range(11)] + [[1, 5], [5, 7], [0, 9, 10], [9, 10], [2, 3], [2, 8]]
    asked = {"groups": groups, "keys": ["loss", "return", "sparse"]}
    questions = [("cells", asked | {"stat": stat}) for stat in options.readings]
    for x, smooth in [("", 0), ("", 0.6), ("tokens", 0), ("wall_time", 0.3)]:
        questions.append(("curves", asked | {"x": x, "smooth": smooth, "zoom": [], "pixels": 500}))
    conditions = (
        "lr=3e-3|lr=0.1 config/lr=1.0|lr=.1 status=running|opt=adam[1-3]|opt=*m?|name=fork*|tag=new|clip=None|clip=null"
        "|sizes=[1,8]|sizes.0=1|sizes[1]=8|lr=x|lr=True|rl=1|lr"
    )
    questions += [("matching", {"conditions": each.split()}) for each in conditions.split("|")]

    found = json.loads(
        reader.open(Path("a.html").absolute().as_uri()).page.evaluate(_ASK_THE_REPORT, questions)
    )
    reader.troubles[:] = [each for each in reader.troubles if not str(each).startswith("blob:")]
    for (name, question), own in zip(questions, found, strict=True):
        try:
            expected = Answers(watch, options).questions[name](**question)
        except JaxLogError:
            expected = "error"
        assert_same(own, expected, question.get("conditions") or [name, *list(question.values())[2:]])


def assert_same(found, expected, place):
    if isinstance(expected, np.ndarray):
        np.testing.assert_allclose(
            np.array(found, float), expected, rtol=1e-9, atol=1e-12, err_msg=str(place)
        )
    elif isinstance(expected, dict):
        for name in expected.keys() - {"stretch"}:
            assert_same(found[name], expected[name], [*place, name])
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, [*place, at])
    else:
        assert found == (pytest.approx(expected) if isinstance(expected, float) else expected), place


@pytest.mark.slow
def test_a_served_page_follows_its_runs_and_keeps_its_view(reader):
    def wait_for(shown):
        deadline = time.monotonic() + 60
        while not shown():
            assert time.monotonic() < deadline
            reader.page.wait_for_timeout(100)
        reader.settle()

    def train(tracker, losses, **more):
        for loss in losses:
            step(tracker, loss=loss, **more)
        tracker.flush()

    Path("runs").mkdir()
    with serving("runs") as (url, _):
        page = reader.open(url, height=500).page
        with new_tracker(dir="runs/a") as tracker:
            train(tracker, [4, 3, 2, 1])
            wait_for(lambda: reader.texts("#table td:last-child") == ["1"])
            loss = reader.type("#keys-box", "loss").chart("loss")
            loss.press("-")
            scrolled = page.evaluate("scrollY")
            train(tracker, [9, 8], **{"eval/loss": 7})
            wait_for(lambda: "eval/loss" in reader.texts("figcaption .name"))
            assert (loss.ranges, page.evaluate("scrollY")) == (((1, 9), (-0.5, 5.5)), scrolled)
            assert page.input_value("#keys-box") == "loss"
        with new_tracker(dir="runs/a", resume=True, start_step=2) as tracker:
            train(tracker, [5, 6, 7, 8, 9, 10])
            wait_for(lambda: loss.ranges[0] == (3, 7))

        killed = write_run("runs/killed", {"loss": [1, math.nan]}, status="running")
        add_incident(killed, "nonfinite", 2, {"loss": [1, math.nan]})
        fmt.append(killed / fmt.METRICS_FILE, b"3,17")
        for file in killed.iterdir():
            os.utime(file, (time.time() - 630,) * 2)
        wait_for(lambda: reader.column("status") == ["finished", "running\nsilent for 10 min"])
        assert (reader.column("step"), reader.column("incidents")) == (["8", "2"], ["", "1"])
    wait_for(lambda: "does not answer" in page.inner_text("#trouble"))
    page.goto("about:blank")
    reader.troubles[:] = [each for each in reader.troubles if "net::ERR" not in str(each)]


@pytest.mark.slow
def test_a_notebook_shows_the_page_and_a_zoom_fetches_single_rows(reader):
    values = np.random.default_rng(0).uniform(size=50_000).round(3)
    values[33_332] = 7
    write_run("runs/a", {"loss": values.tolist(), **{f"key_{name}": [1] * 50_000 for name in "ab"}})
    shown = read_runs("runs").show()
    loss = reader.open(shown.url, "keys=loss").chart("loss")
    assert loss.ranges == ((0, 7), (1, 50_000))
    loss = reader.open(shown.url, "keys=loss&zoom=" + quote("[33300,33400]")).chart("loss")
    read = [loss.press(key) for key in ("Home", "ArrowRight", "ArrowRight")]
    assert read == [[f"step {at + 1}", f"a {values[at]:g}"] for at in range(33_299, 33_302)]

    Path("notebook.html").write_text(shown._repr_html_())
    reader.page.goto(Path("notebook.html").absolute().as_uri())
    assert reader.page.frame_locator("iframe").locator("#legend .name").first.inner_text() == "a"
    reader.page.goto("about:blank")
    reader.troubles[:] = [each for each in reader.troubles if not str(each).startswith("file:")]
