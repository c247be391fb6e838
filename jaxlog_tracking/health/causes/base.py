"""`Cause`: one explanation of what a run's values show."""

from collections.abc import Iterator
from typing import Any, ClassVar, get_args

from jaxlog_tracking.health.evidence import Evidence
from jaxlog_tracking.health.findings import CauseName, Finding, Kind, When
from jaxlog_tracking.health.roles import Tensor

# What wrecks the weights can lead to every sign but a slow machine.
ANYTHING = frozenset[CauseName](get_args(CauseName)) - {"slowdown"}


class Cause:
    """Looks for the signs of one cause, and knows nothing of the others.

    Attributes:
        leads_to: The causes whose signs this one also brings about. Their later findings are folded into its own.
    """

    name: ClassVar[CauseName]
    leads_to: ClassVar[frozenset[CauseName]] = frozenset()

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence

    def find(self) -> Iterator[Finding]:
        """Its findings, and as a `Remark` each sign that did no harm or may be meant."""
        raise NotImplementedError

    def finding(self, kind: Kind, when: When, where: Tensor | str, text: str, **numbers: Any) -> Finding:
        """With `other_causes` among the numbers, the logs do not tell this cause from those, so it is `unknown`."""
        if others := numbers.get("other_causes"):
            numbers["other_causes"] = [name for name in (self.name, *others) if name != "unknown"]
        return self.evidence.finding("unknown" if others else self.name, kind, when, where, text, **numbers)
