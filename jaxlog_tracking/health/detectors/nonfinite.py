"""The rule that says which NaNs and infinities belong together.

One bad operation soon turns many keys into NaN, and all of that is one incident. But a key that is NaN now and then,
such as the mean of an empty batch, must not hide a later fault that has another cause.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxlog_tracking.runs.incidents import STEPS_AFTER


@dataclass(eq=False)
class NonFiniteStretch:
    """The steps from one in which keys became NaN or infinite, until they and all that followed are finite again.

    Attributes:
        keys: Those that began it, in the order in which the program computed them.
        is_relapse: Whether the first of them had been bad before, and the user is yet to be told that it is again.
        bad: The keys that are bad now.
        joined: The step at which each of the others went bad.
        unharmed: Keys that were still finite well after it began. If they go bad, that has another cause.
    """

    step: int
    keys: tuple[str, ...]
    is_relapse: bool
    last_bad_step: int
    bad: set[str] = field(default_factory=set)
    joined: dict[str, int] = field(default_factory=dict)
    unharmed: set[str] = field(default_factory=set)


class NonFiniteStretches:
    """Groups one run's non-finite values into stretches."""

    def __init__(self) -> None:
        self.open: list[NonFiniteStretch] = []
        self.longest_ended = 0
        self._recovered: set[str] = set()

    def follow(
        self,
        steps: range,
        keys: Sequence[str],
        is_bad: np.ndarray,
        is_finite: np.ndarray,
        in_order: Callable[[int], Iterable[str]],
    ) -> list[NonFiniteStretch]:
        """Take the next steps, and return the stretches that began in them.

        The two arrays have the axes (step, key), and both are false where a key was not logged. `in_order(step)`
        gives a step's bad keys in the order in which the program computed them.
        """
        names, began = np.array(keys, object), list[NonFiniteStretch]()

        def begin(step: int, bad: set[str]) -> NonFiniteStretch:
            ordered = tuple(key for key in in_order(step) if key in bad) or tuple(sorted(bad))
            began.append(NonFiniteStretch(step, ordered, ordered[0] in self._recovered, step, bad))
            self.open.append(began[-1])
            return began[-1]

        # Only a step in which some key's state changes can begin or end a stretch.
        starts = [
            0,
            *(1 + np.flatnonzero((np.diff(is_bad, axis=0) | np.diff(is_finite, axis=0)).any(1))).tolist(),
        ]
        for start, stop in zip(starts, [*starts[1:], len(steps)], strict=True):
            bad, finite = set(names[is_bad[start]]), set(names[is_finite[start]])
            new = bad.difference(*(stretch.bad for stretch in self.open))
            if self.open:
                latest = self.open[-1]
                latest.bad |= new - latest.unharmed
                latest.joined |= dict.fromkeys(new - latest.unharmed, steps[start])
                new &= latest.unharmed
            if new:
                begin(steps[start], new)
            for stretch in list(self.open):
                # A key that is NaN now and then, such as a mean of nothing, is not the cause of what outlasts it.
                if stretch.is_relapse and finite.issuperset(stretch.keys):
                    others = {
                        key: step for key, step in stretch.joined.items() if key in stretch.bad - finite
                    }
                    if others:
                        stretch.bad -= others.keys()
                        first = min(others.values())
                        begin(first, {key for key, step in others.items() if step == first}).bad.update(
                            others
                        )
            for stretch in list(self.open):
                self._update(stretch, steps[stop - 1], bad, finite)
        return began

    def lasting_relapses(self, closing: bool) -> list[NonFiniteStretch]:
        """The relapses that have become worth a warning since the last call.

        Each has to last twice as long as any stretch that ended, so there are only ever a few.
        """
        enough = 1 + self.longest_ended if closing else max(STEPS_AFTER, 2 * self.longest_ended)
        lasting = [each for each in self.open if each.is_relapse and each.last_bad_step - each.step >= enough]
        for each in lasting:
            each.is_relapse = False
        return lasting

    def _update(self, stretch: NonFiniteStretch, step: int, bad: set[str], finite: set[str]) -> None:
        self._recovered |= stretch.bad & finite
        stretch.bad -= finite
        if stretch.bad & bad:
            stretch.last_bad_step = step
        if step >= stretch.step + STEPS_AFTER:
            stretch.unharmed |= finite
        if not stretch.bad:
            self.open.remove(stretch)
            self.longest_ended = max(self.longest_ended, stretch.last_bad_step - stretch.step)
