"""What one compiled step logs: its `record` calls, and the `Log` nodes that it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlog_tracking.buffers.choice import check_site_count, entry_of, find_label, is_step_key, kept, label_of
from jaxlog_tracking.buffers.entries import Entry
from jaxlog_tracking.buffers.selection import Selection
from jaxlog_tracking.tracing.collector import collect_entries
from jaxlog_tracking.tree.sites import flatten, survey

STILL_COMPILED = (
    "tracker.jit and tracker.scan compile even under jax.disable_jit, since records are found by tracing. To "
    "debug with real values, call the function itself: there, record does nothing."
)


@dataclass
class StepEntries:
    """Gathers the entries of one trace of a step."""

    selection: Selection
    step_key: str | None

    def __post_init__(self) -> None:
        self.entries: list[Entry] = []
        self.label: Entry | None = None
        self.has_records = False
        self.found_any = False  # also counts what the selection leaves out

    def run(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], replicas: int | None
    ) -> Any:
        """`fn`'s result, after taking its records."""
        result, records = collect_entries(fn, tuple(args), kwargs, self._wanted, replicas=replicas)
        self.entries += records
        self.has_records = bool(records)
        self.label = next((entry for entry in records if is_step_key(entry.key, self.step_key)), None)
        return result

    def _wanted(self, key: str) -> bool:
        self.found_any = True
        may_be_kept = self.selection.keeps(key) or self.selection.may_keep(key, "mean", split=0)
        return may_be_kept or is_step_key(key, self.step_key)

    def add_logs(self, tree: Any) -> None:
        tree, leaves, _ = flatten(tree)
        found = survey(tree)
        sites = kept(found.logged, self.selection)
        check_site_count(sites)
        self.entries += [entry_of(site, leaves) for site in sites]
        self.found_any |= found.has_log
        self.label = self.label or label_of(find_label(found, self.step_key), leaves)


def nothing_to_log(call: str, fn: object) -> str:
    return (
        f"{call} found nothing to log in {getattr(fn, '__name__', type(fn).__name__)}. Call record(name, value) "
        "inside it, or return values wrapped in Log."
    )
