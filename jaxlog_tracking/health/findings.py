"""What the diagnosis reports: a `Finding` says what went wrong, where, when and why.

The phrases that the texts of several causes share are here too.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from jaxlog_tracking.plain_text import shortened

CauseName: TypeAlias = Literal[
    "nonfinite",
    "precision",
    "learning_rate_high",
    "learning_rate_low",
    "epsilon",
    "weight_decay",
    "wrong_sign",
    "initialization",
    "attention_logits",
    "frozen",
    "no_gradient",
    "data",
    "repeated_data",
    "overfitting",
    "state_reset",
    "slowdown",
    "unknown",
]
Kind: TypeAlias = Literal[
    "nonfinite",
    "spike",
    "excursion",
    "shift",
    "drift",
    "drop",
    "stall",
    "direction",
    "scale",
    "departure",
    "growth",
    "vanishing",
    "depth",
    "dead",
    "update_ratio",
    "underflow",
    "overflow",
    "formats",
]


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong.

    Attributes:
        cause: Why it happened, or `"unknown"`.
        kind: The sign that showed it.
        step: The count of the step in which it began, or else of the first row that shows it.
        first_step: The earliest step that it can have begun in. It is below `step` if that ends a window.
        layer: The layer of a stack, such as `blocks/7`, or else the module; `None` if no layer is to blame.
        key: The key that shows it best.
        text: The finding in two or three sentences.
        evidence: The numbers and keys behind it.
    """

    cause: CauseName
    kind: Kind
    step: int
    first_step: int
    layer: str | None
    key: str
    text: str
    evidence: dict[str, Any]


class Remark(Finding):
    """A finding that did no harm, or that may be meant."""


def as_remark(finding: Finding, cause: CauseName | None = None) -> Remark:
    return replace(Remark(**vars(finding)), cause=cause or finding.cause)


class When(NamedTuple):
    """A range of steps, such as a row's window."""

    first: int
    last: int

    def or_in(self, earlier: "When") -> "When":
        """What first shows in a window may have begun late in the window before, whose other steps hid it."""
        return When(min(earlier.first + 1, self.first), self.last)


def more(count: int, noun: str) -> str:
    return f"{count} more {noun}{'' if count == 1 else 's'}"


def quoted(name: str) -> str:
    return f"'{shortened(name, 80)}'"
