import subprocess
import sys

from tests.runs.outputs import ROOT


def test_the_benchmark_runs():
    command = [
        sys.executable,
        ROOT / "benchmarks/reading.py",
        "--rows",
        "200",
        "--keys",
        "5",
        "--repeats",
        "1",
    ]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (out.count("ratio"), out.count("bytes a cell")) == (4, 4)
