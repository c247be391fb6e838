"""The rows that a fork shares with its parent and its siblings, which a curve must take in only once.

Shared rows are known by their contents: a fork keeps the steps, times and values of the rows that it inherits. Paths
would not do, as runs get moved, and two forks share rows also when their parent is not there.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from jaxlog_tracking.errors import listed
from jaxlog_tracking.runs.format import Parent
from jaxlog_tracking.runs.reader import StoredRun


def parent_text(parents: Iterable[Parent | None]) -> str:
    """Where some runs were forked, such as `base at 40`; empty if none was."""
    return listed((f"{parent.name} at {parent.step}" for parent in parents if parent), 2, str)


def branch_step(run: StoredRun) -> int | None:
    """The step, as the run's rows show it, at which it was forked. `None` if it is no fork."""
    if (parent := run.manifest.parent) is None:
        return None
    return parent.step if (label := run.label_of(parent.step)) is None else label


def shared_until(runs: Sequence[StoredRun], key: str, shunned: Collection[int] = ()) -> list[float]:
    """For each run, the step up to which another one stands for its values of the key, or else minus infinity.

    Of the runs that share a row, the one that branched first stands for it. One whose index is in `shunned` does so
    only if no other can.
    """
    until = [-math.inf] * len(runs)
    if not any(run.manifest.parent for run in runs):
        return until
    branches = [-math.inf if (step := branch_step(run)) is None else step for run in runs]
    alike = defaultdict[bytes, list[tuple[StoredRun, np.ndarray]]](list)
    for index in sorted(range(len(runs)), key=lambda index: (index in shunned, branches[index])):
        run, columns = runs[index], runs[index].columns
        if not {key, "wall_time"} <= columns.positions.keys():
            continue
        at = [columns.positions[key], columns.positions["wall_time"]]
        steps, (values, times) = columns.steps, columns.values[:, at].T
        # As integers, a NaN equals itself.
        rows = np.column_stack([steps, times.view(np.int64), values.view(np.int64)])
        rows[~columns.present[:, at[0]], 2] = 0
        earlier = alike[rows[:1].tobytes()]
        for other, others in earlier:
            # The replicas of one tracker have the same times, and in some keys the same values.
            replicas = {run.manifest.replica, other.manifest.replica} - {None}
            if (run.manifest.parent or other.manifest.parent) and len(replicas) < 2 and len(rows):
                is_same = (rows[: len(others)] == others[: len(rows)]).all(axis=1)
                until[index] = max(until[index], int(steps[np.append(is_same, False).argmin() - 1]))
                if until[index] >= branches[index] > -math.inf:
                    break
        earlier.append((run, rows))
    return until
