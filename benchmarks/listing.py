"""How long `jaxlog ls` and `Runs.table` take beside reading the same runs with pandas, and how time and memory grow.

python -m benchmarks.listing

Each contestant is a whole process, imports included, and the files are in the page cache.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import interleave, verdict
from jaxlog_tracking import JaxLogTracker

TARGETS = {"jaxlog ls": 0.1, "table": 0.2, "table(tail)": None}  # The last has to read every run's rows.
TABLE = """
import sys
from jaxlog_tracking import read_runs
tail = float(sys.argv[2]) if sys.argv[2:] else None
runs = read_runs(sys.argv[1])
print(runs.table(["layer/0/norm", "layer/1/norm"], by="lr", center="iqm", band="bootstrap", tail=tail))
"""
PANDAS = """
import pathlib, sys, pandas
print(pandas.DataFrame([pandas.read_csv(path).iloc[-1] for path in pathlib.Path(sys.argv[1]).rglob("metrics.csv")]))
"""
# A child starts with its parent's peak memory, so a small process in between does the measuring.
USAGE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def make_runs(folder, runs, rows, keys):
    """Four quarters of a sweep. A tracker writes one run, and the others are its copies under another config."""
    rng = np.random.default_rng(0)
    with JaxLogTracker("csv", dir=folder / "first", every=1, exclude="time/*") as tracker:
        for values in rng.lognormal(size=(rows, keys)).tolist():
            tracker.log({f"layer/{key}/norm": value for key, value in enumerate(values)})
    manifest = json.loads((tracker.dir / "run.json").read_text())
    for run in range(runs):
        copy = shutil.copytree(tracker.dir, folder / "runs" / str(run % 4) / f"run-{run}")
        own = {"name": copy.name, "config": {"lr": 10.0 ** -(run % 5), "seed": run // 5}}
        (copy / "run.json").write_text(json.dumps(manifest | own, indent=2))
    return folder / "runs"


def ls(*paths):
    return [sys.executable, "-m", "jaxlog_tracking.cli", "ls", *map(os.fspath, paths)]


def output(command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def against_pandas(folder, rounds):
    commands = {"pandas": [sys.executable, "-c", PANDAS, folder], "jaxlog ls": ls(folder)}
    commands["table"] = [sys.executable, "-c", TABLE, folder]
    commands["table(tail)"] = [*commands["table"], "0.1"]
    seconds = interleave({name: lambda own=own: output(own) for name, own in commands.items()}, rounds)
    for name, times in seconds.items():
        print(f"  {name:<12} {statistics.median(times):6.2f} s")
    for name, target in TARGETS.items():
        ratio = statistics.median(np.divide(seconds[name], seconds["pandas"]))
        print(
            verdict(f"{name} / pandas", ratio, target) if target else f"       {name} / pandas: {ratio:.3f}"
        )


def growth(folder, rounds):
    def usage(*paths):
        found = [output([sys.executable, "-c", USAGE, *ls(*paths)]).split() for _ in range(rounds)]
        return np.median(np.array(found, float), axis=0)

    one = usage(folder / "0/run-0")
    print(
        f"Growth, beyond the {one[0]:.2f} CPU s and {one[1] / 1e6:.0f} MB of one run (linear is the same per run)"
    )
    for quarters in (1, 2, 4):
        paths = [folder / str(quarter) for quarter in range(quarters)]
        count = sum(len(os.listdir(path)) for path in paths)
        seconds, memory = (usage(*paths) - one) / max(count - 1, 1)
        print(f"  {count:>6,} runs {seconds * 1e3:6.2f} ms, {memory / 1e3:5.1f} kB a run")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=1000, help="4 or more; each takes 2 MB of disk by default"
    )
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--keys", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        folder = make_runs(Path(scratch), args.runs, args.rows, args.keys)
        print(
            f"{args.runs:,} finished runs of {args.rows:,} rows by {args.keys} keys, median of {args.rounds}"
        )
        against_pandas(folder, args.rounds)
        growth(folder, args.rounds)


if __name__ == "__main__":
    main()
