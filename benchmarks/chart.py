"""The manual's chart, from the file that `logging_cost --json` writes: `python -m benchmarks.chart JSON IMAGE`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

STYLES = {
    "jax.debug.callback": ("tab:brown", "-", 1),
    "nnx.MultiMetric": ("tab:pink", "-", 1),
    "list fetched per window": ("tab:olive", "-", 1),
    "float() on each": ("tab:orange", "-", 1),
    "clu.metrics": ("tab:red", "-", 1),
    "buffer per key": ("tab:purple", "-", 1),
    "tracker.log": ("tab:cyan", "-", 2.5),
    "returned and ignored": ("gray", "--", 1),
    "pack_logs and tracker.log": ("black", "-", 2.5),
    "tracker.jit": ("tab:blue", "-", 2.5),
    "tracker.scan": ("tab:green", "-", 2.5),
    "no logging": ("black", ":", 1),
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args(argv)
    workloads = {}
    for title, medians in json.loads(args.results.read_text()).items():
        workload, keys = title.split()
        workloads.setdefault(workload, {})[int(keys)] = medians
    figure = Figure(figsize=(3 + 4 * len(workloads), 4.2), layout="constrained")
    panels = figure.subplots(1, len(workloads), squeeze=False)[0]
    for panel, (workload, by_keys) in zip(panels, workloads.items(), strict=True):
        for name, (color, dashes, width) in STYLES.items():
            keys = sorted(count for count in by_keys if name in by_keys[count])
            times = [by_keys[count][name] for count in keys]
            if keys:
                panel.loglog(keys, times, dashes, marker=".", color=color, linewidth=width, label=name)
        panel.set(title=f"{workload} step", xlabel="keys", ylabel="µs per step")
        panel.grid(alpha=0.25)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
