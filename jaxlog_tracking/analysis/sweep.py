"""`read_runs` and `Runs`: many runs at once, for Python programs and notebooks."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, overload

from jaxlog_tracking.analysis.fields import all_fields, differing_fields
from jaxlog_tracking.analysis.keys import headline_keys
from jaxlog_tracking.analysis.outlines import Outline, keys_of, load_among_others, read_outlines
from jaxlog_tracking.errors import JaxLogTypeError, import_extra, listed
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.notebook import html_table
from jaxlog_tracking.runs.reader import Run
from jaxlog_tracking.runs.summary import check_stat

if TYPE_CHECKING:
    import pandas


class Runs(Sequence[Run]):
    """The runs that `read_runs` found, as a sequence of `Run`.

    A run's rows are read when it is first taken out, so `summary` needs little memory. If two runs have the same
    name, all are named by their paths.
    """

    def __init__(self, outlines: Sequence[Outline], step_names: Sequence[str]) -> None:
        self._outlines = [replace(outline, path=outline.path.absolute()) for outline in outlines]
        self._step_names = step_names
        self._loaded: dict[Path, Run] = {}

    def __len__(self) -> int:
        return len(self._outlines)

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> "Runs": ...
    def __getitem__(self, index: int | slice) -> "Run | Runs":
        if isinstance(index, slice):
            part = Runs(self._outlines[index], self._step_names)
            part._loaded = self._loaded
            return part
        outline = self._outlines[index]
        if outline.path not in self._loaded:
            self._loaded[outline.path] = Run(load_among_others(outline.path, self._step_names))
            self._loaded[outline.path].name = outline.name
        return self._loaded[outline.path]

    def summary(self, stat: str = "last") -> "pandas.DataFrame":
        """A row per run, with the columns `name`, `status`, `step`, `config/<field>`, and one for each key.

        A key that is named like one of the other columns gets `key/` in front. What a run lacks is NaN.

        Args:
            stat: Which value of each key to give: `"last"`, `"min"`, `"max"`, or the `"mean"` of its rows. `"min"`
                and `"max"` pass over NaN.
        """
        check_stat(stat)
        pd, outlines = import_extra("pandas", "pandas"), self._outlines
        facts = self._names_and_configs()
        facts.insert(1, "status", [outline.status for outline in outlines])
        facts.insert(2, "step", pd.array([outline.summary.step for outline in outlines], "Int64"))
        values = [outline.summary.of(stat) for outline in outlines]
        return _side_by_side(facts, pd.DataFrame(values, columns=keys_of(outlines), dtype=float))

    def to_pandas(self) -> "pandas.DataFrame":
        """A row per run and step, with the columns `name`, `config/<field>`, `step`, `wall_time` and the keys."""
        pd, frames = import_extra("pandas", "pandas"), [run.to_pandas() for run in self]
        rows = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=fmt.FIXED_COLUMNS)
        facts = self._names_and_configs()
        repeated = facts.loc[facts.index.repeat([len(frame) for frame in frames])]
        return _side_by_side(repeated.reset_index(drop=True), rows)

    def _names_and_configs(self) -> "pandas.DataFrame":
        configs = [outline.config for outline in self._outlines]
        columns = {f"config/{field}": [own.get(field) for own in configs] for field in all_fields(configs)}
        frame: pandas.DataFrame = import_extra("pandas", "pandas").DataFrame(
            {"name": [outline.name for outline in self._outlines], **columns}
        )
        return frame

    def __repr__(self) -> str:
        return f"<Runs, {len(self)}: {listed(outline.name for outline in self._outlines)}>"

    def _repr_html_(self) -> str:
        fields = differing_fields([outline.config for outline in self._outlines])
        keys, rows = headline_keys(keys_of(self._outlines), 6), []
        for outline in self._outlines:
            step, last = outline.summary.step, outline.summary.of("last")
            cells = [outline.config.get(field, "") for field in fields] + [last.get(key, "") for key in keys]
            rows.append([outline.name, outline.status or "", "" if step is None else step, *cells])
        caption = f"{len(self)} run{'s' * (len(self) != 1)}, with last values"
        return html_table(caption, ["name", "status", "step", *fields, *keys], rows)


def _side_by_side(facts: "pandas.DataFrame", values: "pandas.DataFrame") -> "pandas.DataFrame":
    taken = {*facts.columns, *values.columns}
    renamed = values.rename(columns={key: _free_name(key, taken) for key in facts.columns})
    frame: pandas.DataFrame = import_extra("pandas", "pandas").concat([facts, renamed], axis=1)
    return frame


def _free_name(key: str, taken: Collection[str]) -> str:
    return _free_name(f"key/{key}", taken) if key in taken else key


def read_runs(*paths: str | os.PathLike[str], step: str | None = None) -> Runs:
    r"""Find all runs and replicas below folders, globs and URLs. A run that cannot be read is a warning.

    Args:
        paths: Folders, CSV files, globs such as `"runs/lr-*"`, or fsspec URLs of any of these.
        step: The column that holds the steps in CSV files from elsewhere, as for `read_run`.

    >>> _ = Path("a.csv").write_text("step,loss\n1,0.5\n2,0.25\n"), Path("b.csv").write_text("step,loss\n1,2\n")
    >>> read_runs("*.csv").summary("min")[["name", "step", "loss"]]
      name  step  loss
    0    a     2  0.25
    1    b     1  2.00
    """
    if not isinstance(step, str | None):
        raise JaxLogTypeError(f"step takes the name of a column, and got {step!r}.")
    step_names = () if step is None else [step]
    return Runs(read_outlines(paths, step_names), step_names)
