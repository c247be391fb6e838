"""The last word on a row's keys: their final names, and the checks that could not be made when they were logged.

Most keys are named and checked during the user's call, which raises if one cannot be logged. But a reducer may finish
to a dict, a phase adds its prefix, and `derive`, timers and compiled writes add keys of their own. Those are known
only on the worker thread, where nothing can raise, so `RowKeys` keeps what it can and gives a warning.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from jaxlog_tracking.buffers import select
from jaxlog_tracking.buffers.pack import Layout
from jaxlog_tracking.buffers.select import Selection
from jaxlog_tracking.errors import Once
from jaxlog_tracking.rows import COUNT_KEY, SPEED_KEY, Value
from jaxlog_tracking.tree.keys import column_key, join

# For each replica, its values by key.
Values: TypeAlias = list[dict[str, Value]]


class RowKeys:
    """The keys of one run's rows.

    Attributes:
        of_run: Every key so far, with what it was renamed from, if that is known. The user's calls add to it too.
    """

    def __init__(self, once: Once) -> None:
        self.of_run: dict[str, str] = {}
        self._once = once
        self._parts: dict[
            tuple[str, str, str], str | None
        ] = {}  # by prefix, key and name; `None` if left out
        self._step: Sequence[int] = ()
        self._rows_of_step: dict[str, Values] = {}  # by prefix

    def of_parts(
        self,
        parts: Mapping[tuple[str, str], float],
        taken: Collection[str],
        layouts: Mapping[str, Layout],
        selection: Selection,
    ) -> dict[str, Value]:
        """Give the parts of reducers' dicts their keys. One whose key another value has gets a `_`, from then on."""
        named: dict[str, Value] = {}
        for (key, name), value in sorted(parts.items(), key=lambda item: item[0][1] != ""):
            if (part := (selection.prefix, key, name)) not in self._parts:
                source = column_key(join(layouts[key].renamed_from[key], name))
                is_kept = selection.keeps(
                    layouts[key].value_keys[key], layouts[key].renamed_from[key], source
                )
                self._parts[part] = selection.renamed(source) if is_kept else None
            if (wanted := self._parts[part]) is None:
                continue
            free = wanted
            while free in taken or free in named:
                free = self._parts[part] = free + "_"
            if free != wanted:
                self._once(
                    f"The reducer of {selection.with_prefix(key)!r} gives the key {selection.with_prefix(wanted)!r}, "
                    f"which another value has. It is logged as {selection.with_prefix(free)!r}; rename one of them."
                )
            named[free] = value
        return named

    def in_row(self, values: Values, selection: Selection) -> Values:
        """The values under the keys that their row shows, without those that would pass the limit on keys."""
        if selection.prefix:
            values = [{selection.with_prefix(key): value for key, value in own.items()} for own in values]
        for own in values:
            for key in sorted(own.keys() - self.of_run.keys() - {SPEED_KEY}):
                if len(self.of_run) < select.MAX_KEYS:
                    self.of_run.setdefault(key, "")
                else:
                    del own[key]
                    self._once(
                        f"The run has reached the limit of {select.MAX_KEYS:,} keys, so {key!r} and all further new "
                        "keys are left out. Leave others out with include or exclude.",
                        topic=RowKeys,
                    )
        return values

    def check_step(self, step: Sequence[int], values: Values, prefix: str) -> None:
        """Warn if a phase's prefix has made a key equal to that of another value in the row of the same step."""
        if step != self._step:
            self._step, self._rows_of_step = step, {}
        for other, earlier in self._rows_of_step.items():
            for old, new in zip(earlier, values, strict=True) if other != prefix else ():
                for key in sorted(
                    key for key in (old.keys() & new.keys()) - {COUNT_KEY} if old[key] != new[key]
                ):
                    self._once(
                        f"{key!r} is logged in the phase {max(other, prefix, key=len)[:-1]!r} and also outside it, and "
                        "at a step that has both, the later replaces the earlier. Rename one of them."
                    )
        self._rows_of_step[prefix] = values


def keeps_own_key(key: str, selection: Selection) -> bool:
    """Whether `include` and `exclude` keep a key that the tracker makes itself, and so does not rename."""
    return Selection(selection.include, selection.exclude).keeps(selection.with_prefix(key))
