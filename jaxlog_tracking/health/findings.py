"""What the rules of the diagnosis report: a `Finding` says what went wrong, where and when.

The phrases that the texts of several rules share are here too.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from jaxlog_tracking.plain_text import shortened

Kind: TypeAlias = Literal[
    "nonfinite",
    "spike",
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
    """One thing that a rule found.

    Attributes:
        step: The count of the step in which it began, or else of the first row that shows it.
        first_step: The earliest step that it can have begun in. It is below `step` if that ends a window.
        layer: The layer of a stack, such as `blocks/7`, or else the module; `None` if no layer is to blame.
        key: The key that shows it best.
        text: The finding in a sentence or two.
        evidence: The numbers and keys behind it.
    """

    kind: Kind
    step: int
    first_step: int
    layer: str | None
    key: str
    text: str
    evidence: dict[str, Any]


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
