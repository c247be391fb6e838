"""Which keys a tracker keeps, and how many it can hold."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.tree.keys import column_key
from jaxlog_tracking.tree.log import Reduce, reducers_in

MAX_KEYS = 20_000

Patterns: TypeAlias = str | Iterable[str] | None


def check_key_count(count: int, latest: str) -> None:
    if count > MAX_KEYS:
        raise JaxLogValueError(
            f"With {latest!r} there are at least {count:,} keys, and the limit is {MAX_KEYS:,}. Leave some out "
            "with include or exclude, or use reduce='histogram' in place of a split over a long axis."
        )


def _globs(patterns: Patterns, argument: str) -> tuple[str, ...] | None:
    if patterns is None:
        return None
    globs = (
        tuple(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else (patterns,)
    )
    if not all(isinstance(glob, str) for glob in globs):
        raise JaxLogTypeError(f"{argument} takes glob patterns, such as ['model/*']; got {patterns!r}.")
    return globs


@dataclass(frozen=True)
class Selection:
    """A pattern matches a key of a row, or the key of the value it comes from: `loss` covers `loss/max`."""

    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    prefix: str = ""

    @classmethod
    def of(cls, include: Patterns, exclude: Patterns) -> "Selection":
        return cls(_globs(include, "include"), _globs(exclude, "exclude") or ())

    @property
    def keeps_all(self) -> bool:
        return self.include is None and not self.exclude

    def under(self, prefix: str) -> "Selection":
        """For keys that get this prefix later. Equal selections share compiled code."""
        return self if self.keeps_all else replace(self, prefix=prefix)

    def _matches(self, globs: Iterable[str], *keys: str) -> bool:
        return any(fnmatch.fnmatchcase(self.prefix + key, glob) for glob in globs for key in keys)

    def excludes(self, *keys: str) -> bool:
        return self._matches(self.exclude, *keys)

    def keeps(self, *keys: str) -> bool:
        return (self.include is None or self._matches(self.include, *keys)) and not self.excludes(*keys)

    def may_keep(self, key: str, reduce: Reduce, split: int | None) -> bool:
        """Whether a value can give a key, as far as that is known without its shape."""
        if split is None:
            return any(self.keeps(key, column_key(key, reduce, name)) for name in reducers_in(reduce))
        if self.excludes(key) or self._matches([g for g in self.exclude if g.endswith("*")], key + "/"):
            return False
        return self.keeps(key) or any(self._may_match_below(glob, key) for glob in self.include or ())

    def _may_match_below(self, glob: str, key: str) -> bool:
        below, literal = f"{self.prefix}{key}/", re.split(r"[*?\[]", glob)[0]
        return literal.startswith(below) or (literal != glob and below.startswith(literal))

    def columns(self, key: str, reduce: Reduce, reducer: str, size: int | None) -> Iterator[tuple[int, str]]:
        """Each kept key of one reducer, with its index in a split of that size, or 0."""
        if size is not None and self.keeps_all:
            check_key_count(size, key)
        for index in [None] if size is None else range(size):
            column = column_key(key, reduce, reducer, index)
            if self.keeps_all or self.keeps(key, column):
                yield index or 0, column
