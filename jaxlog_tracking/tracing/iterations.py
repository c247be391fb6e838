"""Lets a `tracker.write` see each iteration of a loop, before the loop's rule merges the iterations' records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from jaxlog_tracking.tracing.primitives import Recorded, RecordSpec

# It gets the records of one write in one iteration, as partials, and returns more records.
OnIteration: TypeAlias = Callable[[Sequence[Recorded]], list[Recorded]]


@dataclass(frozen=True, repr=False)
class IterationSpec(RecordSpec):
    """The spec of a record for which the innermost loop around it calls `on_iteration`, and then clears that."""

    on_iteration: OnIteration | None = None


def _listener(record: Recorded) -> OnIteration | None:
    return record.spec.on_iteration if isinstance(record.spec, IterationSpec) else None


def after_iteration(
    records: Sequence[Recorded], is_running: Callable[[], Any] | None = None
) -> list[Recorded]:
    """One iteration's records, followed by what their `on_iteration` functions return.

    `is_running` gives the loop's condition. Under `vmap`, a `while_loop` also runs its body in lanes that are done.
    """
    result = [record.with_spec(on_iteration=None) if _listener(record) else record for record in records]
    for listener in dict.fromkeys(filter(None, map(_listener, records))):
        own = [record for record in records if _listener(record) is listener]
        running = True if is_running is None else is_running()
        result += listener([record.only(running) for record in own])
    return result
