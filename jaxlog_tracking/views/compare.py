"""A comparison of two runs in words, as `jaxlog compare` prints it and `assert_runs_close` raises it, or as JSON."""

import json
import math
from dataclasses import asdict

from jaxlog_tracking.analysis.compare import Comparison, Difference, Pair
from jaxlog_tracking.analysis.fields import MISSING
from jaxlog_tracking.analysis.keys import headline_keys
from jaxlog_tracking.analysis.parting import Changes, Growth, Parting
from jaxlog_tracking.errors import listed
from jaxlog_tracking.plain_text import printable, shortened
from jaxlog_tracking.runs.config import field_text
from jaxlog_tracking.views.terminal import json_number

_KEYS_SHOWN = 5
_CHANGES_SHOWN = 8


def comparison_text(comparison: Comparison) -> str:
    """One line if the runs match. Otherwise that line says where they part, and the next ones what may be behind it."""
    tolerances = f"rtol={comparison.rtol:g}, atol={comparison.atol:g}"
    if comparison.is_match:
        count = len({key for pair in comparison.pairs for key in pair.keys})
        return f"The runs match in {count} key{'s' * (count > 1)} ({tolerances})."
    lines, has_replicas = [f"The runs differ ({tolerances}):"], len(comparison.pairs) > 1
    pair = leading = comparison.leading
    if pair and pair.first:
        lines = [f"The runs differ {f'in {pair.name} ' * has_replicas}{_place(pair.first)} ({tolerances}):"]
        if (unequal := pair.first_unequal) and (unequal.step, unequal.key) != (
            pair.first.step,
            pair.first.key,
        ):
            lines.append(f"Within the tolerances, they differ {_place(unequal)}.")
        if pair.first.windows_differ:
            lines.append(
                "There the two rows stand for different steps, as with another `every` or after a restart. "
                "That alone may be the cause."
            )
        lines += _setup_lines(pair.setup)
        if pair.growth:
            lines += _growth_lines(pair.growth)
    if not comparison.pairs:
        lines.append(f"replicas: {comparison.actual_size}, expected {comparison.expected_size}")
    for pair in comparison.pairs:
        prefix = f"{pair.name}: " * has_replicas
        if pair.is_empty:
            cause = (
                "the runs have no step in common"
                if pair.is_apart
                else "no values are left beside timing and ignored keys"
            )
            lines.append(f"{prefix}nothing to compare: {cause}")
        lines += [prefix + line for line in _key_lines(pair, _KEYS_SHOWN if pair is leading else 0)]
    return "\n  ".join(map(printable, lines))


def _place(parting: Parting) -> str:
    when = f"step {parting.step}"
    if parting.window:
        first, last = parting.window
        when = f"the window of steps {first} to {last}" + f" (labelled {parting.step})" * (
            last != parting.step
        )
    guess = " (a guess from the keys' names, as their order was not stored)" * parting.is_guess
    return f"from {when}, first in {parting.key}{guess}"


def _setup_lines(setup: dict[str, Changes]) -> list[str]:
    def text(value: object) -> str:
        return "none" if value is MISSING else shortened(field_text(value), 48)

    lines = []
    for part, changes in setup.items():
        told = [
            f"{name} in both" if ours is theirs is True else f"{name} {text(ours)}, expected {text(theirs)}"
            for name, (ours, theirs) in changes.items()
        ]
        more = [f"and {len(told) - _CHANGES_SHOWN} more"] * (len(told) > _CHANGES_SHOWN)
        lines += [f"Differs in {part}: {'; '.join(told[:_CHANGES_SHOWN] + more)}."] * bool(told)
    same = [part for part, changes in setup.items() if not changes]
    return lines + [f"The same in both: {listed(same, show=str)}."] * bool(same)


def _growth_lines(growth: Growth) -> list[str]:
    def size(gap: float) -> str:
        return f"{gap:.1e}" if math.isfinite(gap) else "not finite"

    course = ", ".join(f"{size(gap)} at step {step}" for step, gap in growth.gaps)
    if len(growth.gaps) == 1:
        course += ", and never over twice that" * math.isfinite(growth.gaps[0][1])
    key, step, gap = growth.widest
    if growth.onset == "rounding":
        reading = "At first all gaps are as small as float32's rounding. A change with a tiny effect looks the same."
    elif growth.onset == "jump":
        reading = "It opens at once, by more than rounding explains."
    else:
        reading = (
            f"At first the widest is {size(gap)}, in {key} at step {step}. That does not show whether it began "
            "as rounding."
        )
    return [f"The relative gap in {growth.key} is {course}.", reading]


def _key_lines(pair: Pair, count: int) -> list[str]:
    """The key that parts first, `count` of the earliest, and as many results, such as the loss, however late."""
    keys = [each.key for each in pair.differences]
    shown = {
        *keys[:count],
        *headline_keys(keys, count),
        *([pair.first.key] if pair.first else []),
    }
    lines = [f"{each.key}: {_describe(each)}" for each in pair.differences if each.key in shown]
    more = len(keys) - len(lines)
    return lines + [f"and {more} more key{'s' * (more > 1)}, which jaxlog compare --json lists"] * (more > 0)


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


def comparison_json(comparison: Comparison) -> str:
    """With replicas, all but `match`, `replicas` and `differences` is of the one that parts first."""
    pair, has_replicas = comparison.leading, len(comparison.pairs) > 1
    first, unequal, growth = (pair.first, pair.first_unequal, pair.growth) if pair else (None, None, None)

    def sides(ours: object, theirs: object) -> dict[str, object]:
        return {side: x for side, x in (("actual", ours), ("expected", theirs)) if x is not MISSING}

    def of_difference(name: str, difference: Difference) -> dict[str, object]:
        fields = {
            field: json_number(x) if isinstance(x, float) else x for field, x in asdict(difference).items()
        }
        return fields | ({"replica": name} if has_replicas else {})

    return json.dumps(
        {
            "match": comparison.is_match,
            "first": first and {"step": first.step, "key": first.key},
            "window": first and first.window,
            "windows_differ": first and first.windows_differ,
            "key_is_guess": first and first.is_guess,
            "replica": pair.name if pair and first and has_replicas else None,
            "first_unequal": unequal and {"step": unequal.step, "key": unequal.key},
            "setup": {
                part: {name: sides(*values) for name, values in changes.items()}
                for part, changes in (pair.setup if pair else {}).items()
            },
            "growth": growth
            and {
                "key": growth.key,
                "gaps": [{"step": step, "gap": json_number(gap)} for step, gap in growth.gaps],
                "onset": growth.onset,
            },
            "replicas": sides(comparison.actual_size, comparison.expected_size),
            "differences": [
                of_difference(own.name, each) for own in comparison.pairs for each in own.differences
            ],
        }
    )
