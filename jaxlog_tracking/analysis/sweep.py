"""`read_runs` and `Runs`: many runs at once, for Python programs and notebooks."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.choosing import Group, as_names, group_outlines, matching
from jaxlog_tracking.analysis.curves import x_title
from jaxlog_tracking.analysis.fields import all_fields, differing_fields
from jaxlog_tracking.analysis.forks import parent_text
from jaxlog_tracking.analysis.frames import curves_frame, table_frame
from jaxlog_tracking.analysis.keys import headline_keys, select_keys
from jaxlog_tracking.analysis.listing import lines_of
from jaxlog_tracking.analysis.outlines import Outline, keys_of, load_among_others, read_outlines
from jaxlog_tracking.analysis.reading import Reading
from jaxlog_tracking.errors import (
    JaxLogKeyError,
    JaxLogTypeError,
    JaxLogValueError,
    import_extra,
    listed,
    suggest,
)
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.config import flatten_config, snapshot_config
from jaxlog_tracking.runs.notebook import html_table
from jaxlog_tracking.runs.reader import Run, StoredRun
from jaxlog_tracking.runs.summary import check_stat

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

    from jaxlog_tracking.views.page.notebook import Shown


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
            return self._part(self._outlines[index])
        outline = self._outlines[index]
        if outline.path not in self._loaded:
            self._loaded[outline.path] = Run(load_among_others(outline.path, self._step_names))
            self._loaded[outline.path].name = outline.name
        return self._loaded[outline.path]

    def where(self, fields: Mapping[str, object] | None = None, /, **more: object) -> "Runs":
        r"""The runs that have these values in their config, or as their `name`, `status` or `tag`.

        A list of values means any of them. Texts match as globs, and numbers to the precision of float32.

        Args:
            fields: For names that are no Python identifiers, such as `"optimizer.lr"`, or `"sizes.0"` for an item of a
                list.
            more: The same, as keywords.

        >>> _ = Path("all.csv").write_text("step,seed,loss\n1,0,0.5\n1,1,0.25\n1,2,1\n")
        >>> print(*(run.config for run in read_runs("all.csv").where(seed=[0, 2])))
        {'seed': 0} {'seed': 2}
        """
        if not isinstance(fields, Mapping | None):
            raise JaxLogTypeError(
                f"where takes a dict or keywords, as in where(lr=0.01), and got {fields!r:.80}."
            )
        wanted = {}
        for name, value in flatten_config({**(fields or {}), **more}).items():
            if getattr(value, "__name__", None) == "<lambda>":
                raise JaxLogTypeError(
                    f"where takes values, or lists of them, and got a function for {name!r}."
                )
            items = value.tolist() if hasattr(value, "tolist") else value
            # A list may also be the value itself, as in `sizes=[64, 64]`.
            choices = [value, *items] if isinstance(items, list | tuple | Set | range) else [value]
            wanted[name] = [snapshot_config({name: choice})[name] for choice in choices]
        return self._part([self._outlines[index] for index in matching(self._outlines, wanted)])

    def table(
        self,
        keys: str | Iterable[str],
        *,
        by: str | Iterable[str] | None = None,
        stat: str = "last",
        tail: float | None = None,
        at: tuple[str, str] | None = None,
        center: str = "mean",
        band: str = "std",
        strata: str | Iterable[str] | None = None,
    ) -> "pandas.DataFrame":
        r"""A row per run or group: the fields of `by`, `runs`, and for each key `<key>`, `<key>/low` and `<key>/high`.

        A group's value leaves out its runs that diverged, and unfinished ones that are short of the end. `runs` counts
        them all. If there are such runs, the columns `diverged` and `unfinished` count those, and the rows with
        diverged runs come last. If there are forks, `parent` names where they came from.

        Args:
            keys: Keys, or globs.
            by: The config fields in which a group's runs agree. `"sizes.0"` is an item of a list, `"*"` is all fields
                that differ but for seeds and strata, and `[]` makes one group. By default each run has a row, under
                its `name`.
            stat: Each run's `"last"`, `"min"`, `"max"` or `"mean"` value.
            tail: Only this share of each run's steps, such as 0.1 for the last tenth. It gives the mean over them,
                unless `stat` is `"min"` or `"max"`.
            at: Such as `("min", "eval/loss")`, which reads every key at the step where that one is least. A key that
                was not logged at that step has no value, with a warning.
            center: Of a group's values: `"mean"`, `"median"`, or `"iqm"` for the mean of the middle half.
            band: `"std"` (the population's, as in `numpy.std`), `"sem"`, `"range"`, or a 95% interval of the centre:
                `"ci"` by formula, or `"bootstrap"`, which is seeded and stays within the values.
            strata: The fields, such as the environment, within each value of which the bootstrap resamples.

        >>> _ = Path("all.csv").write_text("step,seed,loss\n1,0,9\n2,0,1\n1,1,9\n2,1,3\n")
        >>> read_runs("all.csv").table("loss", by=[], band="range")
           runs  loss  loss/low  loss/high
        0     2   2.0       1.0        3.0
        """
        groups, estimator = self._grouped(by, center, band, strata)
        chosen = select_keys(keys_of(self._outlines), as_names(keys, "keys"))
        outlines = [
            replace(
                outline,
                step_names=self._step_names,
                stored=run._stored if (run := self._loaded.get(outline.path)) else None,
            )
            for outline in self._outlines
        ]
        return table_frame(
            groups, lines_of(outlines, groups, chosen, Reading(stat, tail, at), estimator), chosen
        )

    def curves(
        self,
        key: str,
        *,
        by: str | Iterable[str] | None = None,
        x: str | None = None,
        center: str = "mean",
        band: str = "std",
        strata: str | Iterable[str] | None = None,
    ) -> "pandas.DataFrame":
        """A row per run or group and step, with the fields of `by`, `x`, `center`, `low`, `high` and `runs`.

        `runs` counts the runs behind each point. The other options, and the columns `diverged` and `unfinished`, are
        those of `table`.

        Args:
            x: A key that never falls, in place of the step. `"wall_time"` gives the seconds since a run's first row.
        """
        groups, estimator = self._grouped(by, center, band, strata)
        if not isinstance(key, str):
            raise JaxLogTypeError(f"curves takes one key, and got {key!r:.80}.")
        if key not in (known := keys_of(self._outlines)):
            raise JaxLogKeyError(f"No run has the key {key!r}.{suggest(key, known)}")
        estimator.check_groups(
            [[self._outlines[index].config for index in group.members] for group in groups]
        )
        x_title(runs := self._stored_runs(), x)
        return curves_frame(groups, runs, key, x, estimator)

    def plot(
        self,
        keys: str | Iterable[str],
        *,
        ax: "Axes | Iterable[Axes] | None" = None,
        by: str | Iterable[str] | None = None,
        x: str | None = None,
        center: str = "mean",
        band: str = "std",
        strata: str | Iterable[str] | None = None,
        each: bool = False,
        smooth: float = 0,
        log: bool = False,
    ) -> Any:
        """Draw `curves` with Matplotlib, in the current style. Returns the `Axes`, or an array for several keys.

        Args:
            keys: Keys, or globs.
            ax: Where to draw: one `Axes` for each key. By default they are in a new pyplot figure.
            each: Also draw each run, faintly, under its group.
            smooth: The weight of an exponential moving average, from 0 (none) to below 1.
            log: Use a log scale, for keys that have no negative value.
        """
        from jaxlog_tracking.views.axes import draw_on_axes
        from jaxlog_tracking.views.curves import Look

        groups, estimator = self._grouped(by, center, band, strata)
        chosen, runs = select_keys(keys_of(self._outlines), as_names(keys, "keys")), self._stored_runs()
        named = {group.name: [runs[index] for index in group.members] for group in groups}
        return draw_on_axes(ax, named, chosen, x, Look(estimator, smooth, log, each))

    def show(self) -> "Shown":
        """The page of `jaxlog serve` for these runs, which a notebook shows in a frame. Its `url` opens it in a tab.

        It follows the runs on disk until the kernel ends. The browser has to reach the kernel's loopback address.
        """
        from jaxlog_tracking.views.page.notebook import show

        return show([outline.path for outline in self._outlines], self._step_names)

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

    def _part(self, outlines: Sequence[Outline]) -> "Runs":
        part = Runs(outlines, self._step_names)
        part._loaded = self._loaded
        return part

    def _grouped(
        self, by: str | Iterable[str] | None, center: str, band: str, strata: str | Iterable[str] | None
    ) -> tuple[list[Group], Estimator]:
        if not self._outlines:
            raise JaxLogValueError(
                "There are no runs: the `where` or the slice that gave these matched none."
            )
        estimator = Estimator(center, band, tuple(as_names(strata, "strata")))
        fields = None if by is None else as_names(by, "by")
        return group_outlines(self._outlines, fields, estimator.strata), estimator

    def _stored_runs(self) -> list[StoredRun]:
        """All runs with their rows, under the names that they have here."""
        return [replace(run._stored, manifest=replace(run._stored.manifest, name=run.name)) for run in self]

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
        parents = [parent_text([outline.parent]) for outline in self._outlines]
        for outline, parent in zip(self._outlines, parents, strict=True):
            step, last = outline.summary.step, outline.summary.of("last")
            cells = [outline.config.get(field, "") for field in fields] + [last.get(key, "") for key in keys]
            rows.append(
                [
                    outline.name,
                    outline.status or "",
                    "" if step is None else step,
                    *cells,
                    *[parent] * any(parents),
                ]
            )
        caption = f"{len(self)} run{'s' * (len(self) != 1)}, with last values"
        return html_table(
            caption, ["name", "status", "step", *fields, *keys, *["parent"] * any(parents)], rows
        )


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
        paths: Folders, CSV or JSON Lines files, globs such as `"runs/lr-*"`, or fsspec URLs of any of these. A column
            `seed` or `run` splits a file into runs.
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
