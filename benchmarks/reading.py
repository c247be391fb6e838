"""How long `read_run` takes beside `pandas.read_csv` and TensorBoard's reader, and how its time and memory grow.

python -m benchmarks.reading [--only csv|events]
"""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboardX.record_writer import RecordWriter

from jaxlog_tracking import read_run

TARGET = 2.0
FORMS = ("finished", "live", "half empty", "spreadsheet")
# As PyTorch and tensorboardX write scalars, as TensorFlow and CLU do, and as the tracker does.
EVENT_FORMS = ("event per value", "tensors", "event per step")


def write_file(path, rows, keys, form):
    rng = np.random.default_rng(0)
    with open(path, "w", newline="") as file:
        file.write(restyle(["step", "wall_time", *(f"layer/{i}/norm" for i in range(keys))], form))
        for row in range(rows):
            cells = list(map(repr, rng.lognormal(size=keys).tolist()))
            if form == "half empty":
                cells[row % 2 :: 2] = [""] * len(cells[row % 2 :: 2])
            # In a live file, an evaluation adds a second line to a step.
            step = 50 * (row - (form == "live" and row % 10 == 9))
            file.write(restyle([str(step), repr(1.7e9 + row / 7), *cells], form))


def restyle(cells, form):
    return ";".join(cells).replace(".", ",") + "\r\n" if form == "spreadsheet" else ",".join(cells) + "\n"


def read_every_series(path):
    run = read_run(path)
    for key in run.keys:
        run.series(key)


def cpu_seconds(read, path, **options):
    start = time.process_time()
    read(path, **options)
    return time.process_time() - start


def against_pandas(path, rows, keys, repeats):
    print(f"{rows:,} rows of {keys} keys, median of {repeats} (target: at most {TARGET:g} times pandas)")
    for form in FORMS:
        write_file(path, rows, keys, form)
        options = {"sep": ";", "decimal": ","} if form == "spreadsheet" else {}
        times = np.array(
            [
                [
                    cpu_seconds(pd.read_csv, path, **options),
                    cpu_seconds(read_run, path),
                    cpu_seconds(read_every_series, path),
                ]
                for _ in range(repeats)
            ]
        )
        theirs, ours, _ = np.median(times, axis=0)
        _, ratio, with_series = np.median(times / times[:, :1], axis=0)
        print(
            f"  {form:<12} pandas {theirs:5.2f} s   read_run {ours:5.2f} s   ratio {ratio:.2f}"
            f"   ({with_series:.2f} with every series taken out)"
        )


def write_events(folder, rows, keys, form):
    rng = np.random.default_rng(0)
    folder.mkdir()
    writer = RecordWriter(str(folder / "events.out.tfevents.1700000000.host"))
    writer.write(Event(file_version="brain.Event:2").SerializeToString())
    tensors = [scalar_pb(f"layer/{i}/norm", 0).value[0] for i in range(keys)]
    for row in range(rows):
        values = []
        for tensor, x in zip(tensors, rng.lognormal(size=keys), strict=True):
            tensor.tensor.tensor_content = np.float32(x).tobytes()
            values.append(tensor if form == "tensors" else Summary.Value(tag=tensor.tag, simple_value=x))
        for some in [values] if form == "event per step" else [[value] for value in values]:
            event = Event(step=row, wall_time=1.7e9 + row, summary=Summary(value=some))
            writer.write(event.SerializeToString())
    writer.close()


def accumulate(folder):
    EventAccumulator(str(folder), size_guidance={"scalars": 0, "tensors": 0}).Reload()


def against_tensorboard(folder, rows, keys, repeats):
    print(
        f"Events, {rows:,} steps of {keys} keys, median of {repeats} (target: no slower than EventAccumulator)"
    )
    for form in EVENT_FORMS:
        write_events(path := folder / form, rows, keys, form)
        read_run(path)  # The first call imports the protos.
        times = np.array(
            [[cpu_seconds(accumulate, path), cpu_seconds(read_every_series, path)] for _ in range(repeats)]
        )
        theirs, ours = np.median(times, axis=0)
        ratio = np.median(times[:, 1] / times[:, 0])
        print(f"  {form:<16} EventAccumulator {theirs:5.2f} s   read_run {ours:5.2f} s   {ratio:.2f} of it")


def growth(path, rows, keys):
    print("Growth (linear means the same cost per cell)")
    for height, width in [(rows // 4, keys), (rows // 2, keys), (rows, keys), (rows // 100, keys * 100)]:
        write_file(path, height, width, "finished")
        seconds = cpu_seconds(read_every_series, path)
        tracemalloc.start()
        read_every_series(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        cells = height * (width + 2)
        print(
            f"  {height:>8,} x {width:<7,} {seconds / cells * 1e9:5.0f} ns, {peak / cells:5.1f} bytes a cell"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--keys", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=["csv", "events"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "metrics.csv")
        if args.only != "events":
            against_pandas(path, args.rows, args.keys, args.repeats)
            growth(path, args.rows, args.keys)
        if args.only != "csv":
            # TensorBoard would take minutes for as many rows as a CSV file gets.
            against_tensorboard(Path(folder), max(args.rows // 400, 20), args.keys, args.repeats)


if __name__ == "__main__":
    main()
