"""`jaxlog serve` beside TensorBoard, on the same runs and in the same Chromium.

    python -m benchmarks.serve [--dir FOLDER] [--cases many_runs many_keys zoom news memory] [--rounds N]

The first charts are timed from the start of the server's process until a chart shows all runs. The runs are made once,
as run folders and as event files, and `--dir` keeps them for the next time.
"""

import argparse
import contextlib
import json
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import crc32c
import numpy as np
import orjson
import psutil

from benchmarks.harness import verdict
from integrations.views.reader import Reader, chromium, serving
from jaxlog_tracking.runs import format as fmt

# Runs, keys and rows.
SHAPES = {
    "many_runs": (1000, 100, 50),
    "many_keys": (1, 10_000, 200),
    "short": (1, 3, 10_000),
    "long": (1, 3, 1_000_000),
    "large": (1, 100, 5000),
}
WINDOW = {"width": 1400, "height": 900}


def make(folder: Path, case: str) -> Path:
    """Writes the case's runs into `ours`, and for TensorBoard into `events`, unless they are there."""
    runs, count, rows = SHAPES[case]
    if (done := folder / case / "done").exists():
        return done.parent
    random = np.random.default_rng(0)
    keys = ["loss", *(f"group{key // 10}/metric{key % 10}" for key in range(1, count))]
    for run in range(runs):
        values = (
            1 / np.sqrt(np.arange(1, rows + 1))[:, None] + random.uniform(0, 0.1, (rows, count))
        ).astype("f4")
        (ours := done.parent / "ours" / f"run{run}").mkdir(parents=True, exist_ok=True)
        fmt.write_manifest(
            ours, fmt.Manifest(ours.name, status="finished", config={"lr": run % 10, "seed": run // 10})
        )
        lines = (
            orjson.dumps([step, 1.7e9 + step, *own])[1:-1] + b"\n"
            for step, own in enumerate(values.tolist(), 1)
        )
        (ours / fmt.METRICS_FILE).write_bytes(fmt.header_line(keys) + b"".join(lines))
        if case.startswith("many"):
            (events := done.parent / "events" / ours.name).mkdir(parents=True, exist_ok=True)
            (events / "events.out.tfevents.1700000000.bench").write_bytes(event_file(keys, values))
    done.touch()
    return done.parent


def event_file(keys: list[str], values: np.ndarray) -> bytes:
    """An event for each row, which is TensorBoard's most compact form. Its own writer would take minutes for these."""
    from tensorboard.compat.proto import event_pb2

    def record(data: bytes) -> bytes:
        def checksum(own: bytes) -> bytes:
            plain = crc32c.crc32c(own)
            return struct.pack("<I", ((plain >> 15 | plain << 17) + 0xA282EAD8) & 0xFFFFFFFF)

        length = struct.pack("<Q", len(data))
        return length + checksum(length) + data + checksum(data)

    # The summary is encoded once, with a mark for each value, and the rows only replace the marks.
    mark, event = np.float32(-1.2345e-30), event_pb2.Event()
    for key in keys:
        event.summary.value.add(tag=key, simple_value=mark)
    summary = np.frombuffer(event.SerializeToString(), np.uint8).copy()
    starts = np.cumsum([len(part) + 4 for part in summary.tobytes().split(mark.tobytes())[:-1]]) - 4
    records = [record(event_pb2.Event(wall_time=1.7e9, file_version="brain.Event:2").SerializeToString())]
    for step, row in enumerate(values, 1):
        summary[starts[:, None] + np.arange(4)] = row.view(np.uint8).reshape(-1, 4)
        records.append(
            record(event_pb2.Event(wall_time=1.7e9 + step, step=step).SerializeToString() + summary.tobytes())
        )
    return b"".join(records)


def peak_megabytes(process: subprocess.Popen) -> float:
    """The peak resident memory of a process and its children, as Linux counts it."""
    family = [process, *psutil.Process(process.pid).children(recursive=True)]
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in family)
    return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024


def first_charts_of_ours(browser, folder: Path, runs: int) -> tuple[float, float]:
    page, start = browser.new_page(viewport=WINDOW), time.perf_counter()
    with serving(folder / "ours") as (url, process):
        page.goto(url)
        page.wait_for_selector("canvas[aria-label]", timeout=0)
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        measured = time.perf_counter() - start, peak_megabytes(process)
        assert page.inner_text("#ticked").startswith(f"{runs} of")
        page.close()
    return measured


def first_charts_of_tensorboard(browser, folder: Path, runs: int) -> tuple[float, float]:
    """The page is opened once the server has found all runs, as it would not show later ones without a reload."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, opener = f"http://127.0.0.1:{port}", urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={folder / 'events'}", "--host=127.0.0.1"]
    page, start = browser.new_page(viewport=WINDOW), time.perf_counter()
    page.route(lambda own: not own.startswith((url, "blob:", "data:")), lambda route: route.abort())
    with subprocess.Popen([*command, f"--port={port}"], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), opener.open(f"{url}/data/runs") as answer:
                    if len(json.load(answer)) == runs:
                        break
                time.sleep(0.05)
            # Its first chart is taken to be there once a card has its data and a canvas or an SVG. Of over 500 runs
            # it ticks none, so it does not even have to draw them.
            with page.expect_response("**/timeseries/timeSeries*", timeout=0):
                page.goto(url)
            page.wait_for_selector("scalar-card line-chart :is(canvas, svg)", state="attached", timeout=0)
            page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            return time.perf_counter() - start, peak_megabytes(process)
        finally:
            page.close()
            process.terminate()


def first_charts(browser, folder: Path, case: str, rounds: int) -> None:
    folder, (runs, keys, rows) = make(folder, case), SHAPES[case]
    contestants = {"jaxlog serve": first_charts_of_ours, "TensorBoard": first_charts_of_tensorboard}
    measured = [[measure(browser, folder, runs) for measure in contestants.values()] for _ in range(rounds)]
    ours, theirs = np.median(measured, axis=0)
    print(f"Runs, keys and rows: {runs:,}, {keys:,} and {rows:,}")
    for name, (seconds, megabytes) in zip(contestants, (ours, theirs), strict=True):
        print(f"  {name}: {seconds:.2f} s, {megabytes:.0f} MB")
    print(verdict("first charts / TensorBoard's", ours[0] / theirs[0], 0.5))


_ZOOM = """async ([from, to]) => {
  const start = performance.now();
  location.hash = `zoom=[${from},${to}]`;
  await new Promise((done) => addEventListener("hashchange", done, { once: true }));
  await new Promise((done) => new MutationObserver((_, self) => {
    if (document.body.ariaBusy === "false") done(self.disconnect());
  }).observe(document.body, { attributes: true }));
  const charts = [...document.querySelectorAll("canvas")];
  if (!charts.every((chart) => chart.ariaLabel.includes(`${from} to ${to}.`))) throw new Error("Not drawn.");
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""


def zoom(browser, folder: Path, rounds: int) -> None:
    """From a new zoom into half of the run until its three charts are drawn."""
    with contextlib.ExitStack() as stack:
        readers, times = {}, {"short": [], "long": []}
        for case in times:
            url, _ = stack.enter_context(serving(make(folder, case) / "ours"))
            readers[case] = Reader(browser).open(url, height=560)
            stack.callback(readers[case].page.close)
        for start in np.random.default_rng(0).uniform(0, 0.5, 15 * rounds):
            for case, reader in readers.items():
                ends = [round(share * SHAPES[case][2]) for share in (start, start + 0.5)]
                times[case].append(reader.page.evaluate(_ZOOM, ends))
    short, long = map(statistics.median, times.values())
    print(f"A zoom: {short:.0f} ms into 10,000 rows, {long:.0f} ms into 1,000,000")
    print(verdict("zoom into a million rows / into ten thousand", long / short, 2))


def news(browser, folder: Path, rounds: int) -> None:
    """From a new row on disk until the chart shows it, beside a thousand finished runs."""
    finished, times = make(folder, "many_runs") / "ours", []
    with tempfile.TemporaryDirectory() as live:
        fmt.write_manifest(Path(live), fmt.Manifest("live"))
        (table := Path(live, fmt.METRICS_FILE)).write_bytes(fmt.header_line(["loss"]) + b"1,0,1\n")
        with serving(live, finished) as (url, _):
            page = Reader(browser).open(url, "runs=live&keys=loss").page
            for step, pause in enumerate(np.random.default_rng(0).uniform(0, 1, 5 * rounds), 2):
                time.sleep(pause)
                fmt.append(table, b"%d,0,1\n" % step)
                start = time.perf_counter()
                page.wait_for_function(
                    f"() => document.querySelector('canvas').ariaLabel.includes('1 to {step}. ')"
                )
                times.append(time.perf_counter() - start)
            page.close()
    print(verdict("seconds until a new row shows, at worst", max(times), 2))


def memory(folder: Path) -> None:
    """The server's peak with more rows than it keeps, and with twice as many. Hard links spare the disk."""
    source, peaks = make(folder, "large") / "ours/run0" / fmt.METRICS_FILE, []
    for runs in (256, 512):
        with tempfile.TemporaryDirectory(dir=folder) as copies:
            for run in range(runs):
                (own := Path(copies, f"run{run}")).mkdir()
                fmt.write_manifest(own, fmt.Manifest(own.name, status="finished"))
                (own / fmt.METRICS_FILE).hardlink_to(source)
            with serving(copies) as (_, process):
                peaks.append(peak_megabytes(process))
        print(
            f"{runs} runs, {runs * source.stat().st_size / 1e9:.1f} GB of CSV: {peaks[-1]:.0f} MB", flush=True
        )
    print(verdict("memory with twice the runs", peaks[1] / peaks[0], 1.1))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cases = ["many_runs", "many_keys", "zoom", "news", "memory"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--dir", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        folder = args.dir or Path(scratch)
        for case in args.cases:
            if case == "zoom":
                zoom(browser, folder, args.rounds)
            elif case == "news":
                news(browser, folder, args.rounds)
            elif case == "memory":
                memory(folder)
            else:
                first_charts(browser, folder, case, args.rounds)


if __name__ == "__main__":
    main()
