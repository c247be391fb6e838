"""How a table makes one number of each key's rows in a run: the last, the mean of the tail, or that at a best step."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.analysis.keys import series_or_empty
from jaxlog_tracking.analysis.outlines import Outline, keys_of
from jaxlog_tracking.analysis.wording import option
from jaxlog_tracking.errors import JaxLogKeyError, JaxLogValueError, suggest
from jaxlog_tracking.runs.reader import StoredRun
from jaxlog_tracking.runs.summary import check_stat

_OVER_TAIL: dict[str, Callable[[Any], Any]] = {
    "last": np.mean,
    "mean": np.mean,
    "min": np.fmin.reduce,
    "max": np.fmax.reduce,
}


@dataclass(frozen=True)
class Reading:
    """The options `stat`, `tail` and `at` of `Runs.table`. With the first alone, no rows need to be read."""

    stat: str = "last"
    tail: float | None = None
    at: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_stat(self.stat)
        tail: object = self.tail
        if tail is not None and not (isinstance(tail, numbers.Real) and 0 < float(tail) <= 1):
            raise JaxLogValueError(
                f"{option('tail')} takes a share of the steps, above 0 and up to 1, such as 0.1, and got {tail!r}."
            )
        match self.at:
            case None:
                pass
            case ["min" | "max", str()] if tail is not None or self.stat != "last":
                raise JaxLogValueError(
                    f"{option('at')} reads a single step, so it goes with neither {option('tail')} nor "
                    f"{option('stat')}."
                )
            case ["min" | "max", str()]:
                pass
            case _:
                raise JaxLogValueError(
                    f"{option('at')} takes 'min' or 'max' and then a key, and got {self.at!r}."
                )

    def __str__(self) -> str:
        if self.at:
            return f"at {self.at[0]} of {self.at[1]}"
        if self.tail:
            return f"{self.stat.replace('last', 'mean')} of the last {100 * self.tail:g}%"
        return self.stat

    def check_runs(self, outlines: Sequence[Outline]) -> None:
        if self.at and self.at[1] not in (keys := keys_of(outlines)):
            raise JaxLogKeyError(
                f"No run has the key {self.at[1]!r} to find the best step by.{suggest(self.at[1], keys)}"
            )

    def settled_at(self, run: StoredRun, key: str) -> int:
        """The step after which no row has changed the key's number. The run must have one."""
        stat, deciding = self.at or (None if self.tail else self.stat, key)
        steps, values = series_or_empty(run, deciding)
        best = _best_step(steps, values, stat) if stat in ("min", "max") else None
        return int(steps[-1]) if best is None else best

    def read(self, outline: Outline, keys: Sequence[str]) -> tuple[int | None, dict[str, float]]:
        """The step up to which or at which the run is read, and a number for each of the keys that has one there."""
        if not self.at and not self.tail:
            return outline.summary.step, outline.summary.of(self.stat)
        run = outline.rows()
        columns = run.columns
        series = {key: own for key in keys if len((own := series_or_empty(run, key))[0])}
        if self.at:
            if (best := _best_step(*series_or_empty(run, self.at[1]), self.at[0])) is None:
                return None, {}
            return best, {key: x for key, (at, own) in series.items() for x in own[at == best].tolist()}
        if not series:
            return None, {}
        first, last = columns.steps[[0, -1]].tolist()
        # Rounding must not let in the step that lies just on the border.
        start = first - 1 if self.tail == 1 else last - round((self.tail or 0) * (last - first), 6)
        with np.errstate(all="ignore"):
            # A key that has no value in the tail still stands at its last one, as it does in a curve.
            return last, {
                key: float(_OVER_TAIL[self.stat](own[at > start] if at[-1] > start else own[-1:]))
                for key, (at, own) in series.items()
            }


def _best_step(steps: NDArray[np.int64], values: NDArray[np.float64], stat: str) -> int | None:
    """The first step with the least or the greatest finite value, if there is one."""
    if not (finite := np.isfinite(values)).any():
        return None
    return int(steps[finite][values[finite].argmin() if stat == "min" else values[finite].argmax()])
