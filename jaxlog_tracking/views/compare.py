"""A comparison of two runs in words, as `jaxlog compare` prints it and `assert_runs_close` raises it."""

from jaxlog_tracking.analysis.compare import Comparison, Difference
from jaxlog_tracking.plain_text import printable


def comparison_text(comparison: Comparison) -> str:
    """One line if the runs match, and else a further line for each difference."""
    tolerances = f"rtol={comparison.rtol:g}, atol={comparison.atol:g}"
    if comparison.is_match:
        count = len({key for pair in comparison.pairs for key in pair.keys})
        return f"The runs match in {count} key{'s' * (count > 1)} ({tolerances})."
    lines = [f"The runs differ ({tolerances}):"]
    if not comparison.pairs:
        lines.append(f"replicas: {comparison.actual_size}, expected {comparison.expected_size}")
    for pair in comparison.pairs:
        prefix = f"{pair.name}: " if len(comparison.pairs) > 1 else ""
        if pair.is_empty:
            lines.append(f"{prefix}nothing to compare: no values are left beside timing and ignored keys")
        lines += [f"{prefix}{printable(each.key)}: {_describe(each)}" for each in pair.differences]
    return "\n  ".join(lines)


def _describe(difference: Difference) -> str:
    if difference.lacking == "actual":
        return f"missing, expected from step {difference.step}"
    if difference.lacking == "expected":
        return f"not expected, but logged from step {difference.step}"
    actual, expected = ("no value" if x is None else x for x in (difference.actual, difference.expected))
    return (
        f"first at step {difference.step}: {actual}, expected {expected} "
        f"({difference.differing} of {difference.total} steps differ)"
    )
