"""Running the user's `derive` functions, which compute more keys from the values of a row."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, cast

import numpy as np

from jaxlog_tracking.errors import JaxLogValueError, Once
from jaxlog_tracking.rows import Value

Derive: TypeAlias = Mapping[str, Callable[[Mapping[str, Any]], object]]


class _MissingInputError(KeyError):
    """A function has asked for a key that this row does not have."""


class _Inputs(Mapping[str, Any]):
    """A row as a function sees it."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self.were_read = values, False

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise _MissingInputError(key)
        self.were_read = True
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def derived(functions: Derive, values: Mapping[str, Value], once: Once, is_window: bool) -> dict[str, Value]:
    """The results of the functions, each of which also sees those of the earlier ones. A failure is told once.

    In the row of a write or a phase, a function that reads none of the values is left out, since its result would
    replace the one in the window's row.
    """
    found: dict[str, Value] = {}
    for key, function in functions.items():
        try:
            result = function(inputs := _Inputs({**values, **found}))
            if key in values:
                raise JaxLogValueError("a logged value has that key, and is kept")
            if result is not None and (is_window or inputs.were_read):
                found[key] = (
                    int(result) if isinstance(result, int | np.integer) else float(cast(float, result))
                )
        except _MissingInputError:
            continue
        except BaseException as error:  # Also sys.exit, which would end only the worker thread.
            once(
                f"derive[{key!r}] raised {error!r}, so rows where it does are written without it.", topic=key
            )
    return found
