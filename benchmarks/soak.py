"""A million steps with 100 keys: is memory flat after warm-up? `python -m benchmarks.soak` (Linux)"""

import argparse
import os
import time
from pathlib import Path

from benchmarks import contestants, workloads
from benchmarks.harness import machine, verdict
from jaxlog_tracking import read_run


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--keys", type=int, default=100)
    args = parser.parse_args(argv)
    work = workloads.tiny(args.keys)
    returning, state, memory = contestants.returning_step(work), work.init, []
    print(machine())
    start = time.perf_counter()
    with contestants.new_tracker("tensorboard") as tracker:
        fused = tracker.jit(contestants.recording(work))
        for _ in range(10):
            for _ in range(args.steps // 20):
                state, values = returning(fused(state))
                tracker.log(values)
            memory.append(resident_megabytes())
            print(
                f"  step {tracker.step:9,}: {memory[-1]:7.1f} MB after {time.perf_counter() - start:5.0f} s"
            )
    steps, _ = read_run(tracker.dir).series(work.keys[-1])
    assert len(steps) == -(-tracker.step // contestants.WINDOW), "rows are missing"
    # Against the lowest so far: the memory of compiling may be given back late, and would hide a leak.
    growth = max(now / min(memory[:index]) for index, now in enumerate(memory) if index)
    print(verdict("largest growth of memory after the first tenth", growth, 1.02))


if __name__ == "__main__":
    main()
