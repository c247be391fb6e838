"""Causes in the loop around the step: a state that was replaced, and steps that got slower."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxlog_tracking.health.causes.base import ANYTHING, Cause
from jaxlog_tracking.health.causes.data import course_of
from jaxlog_tracking.health.causes.optimizer import steps_grew
from jaxlog_tracking.health.detectors.levels import final_stretch
from jaxlog_tracking.health.findings import Finding, When, as_remark, quoted
from jaxlog_tracking.rows import COMPILES_KEY, COUNT_KEY, DEVICE_MEMORY_KEY, HOST_MEMORY_KEY, SPEED_KEY


class StateReset(Cause):
    name = "state_reset"
    leads_to = ANYTHING

    def find(self) -> Iterator[Finding]:
        yield from self._weights()
        yield from self._optimizer()

    def _weights(self) -> Iterator[Finding]:
        evidence, advice = (
            self.evidence,
            "Check that the checkpoint is the latest, and that all of it is restored.",
        )
        rises = [rise for rise in evidence.loss_rises if rise.is_abrupt]
        for rise in rises:
            resume = next(
                (step for step in evidence.resumes if rise.when.first <= step <= rise.plain_by), None
            )
            # In a noisy loss, one easy batch makes a jump look like a spike. So the highest one is checked too.
            is_brief = rise.kind == "spike" and not resume
            if is_brief and rise is not max(rises, key=lambda each: each.extreme - each.before):
                continue
            # The first batch on other weights may happen to be an easy one.
            when = When(rise.when.first - 4, rise.plain_by)
            if leap := self._leap(when) or (None if is_brief else self._retreat(when)):
                key, before, after = leap
                text = (
                    f"the run went on from other weights: {quoted(key)} went from {before:.3g} to {after:.3g}, which "
                    f"no update explains, and the loss from {rise.before:.3g} to {rise.extreme:.3g}. {advice}"
                )
                when = When(resume, resume) if resume else rise.when
                yield self.finding(rise.kind, when, key, text, before=before, after=after)
            elif (
                resume
                and rise.extreme - rise.before > 0.05 * abs(rise.before)
                and not steps_grew(evidence, rise.when)
            ):
                if evidence.has_moving_target and rise not in evidence.harmful_rises:
                    continue
                text = f"the run was resumed, and {course_of(rise)}. {advice}"
                yield self.finding(rise.kind, When(resume, resume), rise.key, text, before=rise.before)
        for step in evidence.resumes:
            if leap := self._leap(When(step, step)):
                key, before, after = leap
                text = f"the run was resumed from other weights: {quoted(key)} went from {before:.3g} to {after:.3g}."
                yield self.finding(
                    "shift", When(step, step), key, f"{text} {advice}", before=before, after=after
                )

    def _leap(self, when: When) -> tuple[str, float, float] | None:
        """Weights whose norm changed by more than the norms of their updates add up to, which updates cannot do."""
        found = []
        for weights, updates in self.evidence.weights_with_updates():
            weights, single = map(self.evidence.with_single_steps, (weights, updates))
            if len(weights) < 4:
                continue
            steps = weights.steps
            way = np.concatenate([[0], np.cumsum(updates.values * updates.widths)])
            # A row is the mean of its window, so all updates since the start of the earlier window count.
            ends = np.interp(
                np.array([steps[:-1] - np.median(updates.widths), steps[1:]]), [0, *updates.steps], way
            )
            own = np.interp(steps, single.steps, single.values)
            bound = np.where(np.diff(steps) == 1, own[1:] + own[:-1], ends[1] - ends[0])
            # Rounding moves a norm a little.
            excess = np.abs(np.diff(weights.values)) / (bound + 1e-3 * weights.values[1:])
            near = (when.first <= weights.steps[1:]) & (weights.steps[:-1] < when.last)
            # A step may have several updates, so the bound is held against the rest of the run.
            least = max(1, 4 * np.nanquantile(excess[~near], 0.9)) if (~near).any() else np.inf
            if near.any() and excess[at := int(np.where(near, np.nan_to_num(excess), 0).argmax())] > least:
                found.append((excess[at], weights.key, weights.values[at], weights.values[at + 1]))
        return max(found)[1:] if found else None

    def _retreat(self, when: When) -> tuple[str, float, float] | None:
        """Rows are too coarse for that. But in them, most weights are then seen to go back to where they once were."""
        if self.evidence.has_moving_target:  # Weights then go to and fro by themselves.
            return None
        moved, back = 0, []
        for weights, _ in self.evidence.weights_with_updates():
            earlier, later = weights.between(0, when.first - 1).values, weights.between(when.last + 1).values
            if earlier.size < 4 or not later.size:
                continue
            if abs(way := earlier[-1] - earlier[0]) > 6 * np.median(np.abs(np.diff(earlier[-4:]))):
                moved += 1
                # Updates that turn round would carry on, and loaded weights do not.
                has_landed = (later[0] - later[:3][-1]) / way < 0.2
                if has_landed and 0.4 < (share := (earlier[-1] - later[0]) / way) < 1.5:
                    back.append((share, weights.key, earlier[-1], later[0]))
        if len(back) < max(2, 0.6 * moved):
            return None
        return sorted(back)[len(back) // 2][1:]

    def _optimizer(self) -> Iterator[Finding]:
        evidence, advice = self.evidence, "Save and restore the optimiser's state with the weights."
        if count := evidence.health("count"):
            count = evidence.with_single_steps(count)
            resets = 1 + np.flatnonzero(np.diff(count.values) < 0)
            for at in resets[:1].tolist():
                before, after = count.values[at - 1 : at + 1]
                when = count.window(at)
                resume = next((step for step in evidence.resumes if when.first <= step <= when.last), None)
                text = f"the optimiser's state was reset: {quoted(count.key)} went from {before:.0f} to {after:.0f}."
                when = When(resume, resume) if resume else when
                finding = self.finding(
                    "shift", when, count.key, f"{text} {advice}", before=before, after=after
                )
                # What happens again and again, and not at a resume, is part of the method.
                yield as_remark(finding) if len(resets) > 1 and not resume else finding


class Slowdown(Cause):
    name = "slowdown"

    def find(self) -> Iterator[Finding]:
        evidence = self.evidence
        # The first row includes compiling, and a resumed run may be on other hardware.
        start = max([0, *evidence.resumes])
        if not (speed := evidence.curve(SPEED_KEY)) or len(speed := speed.between(start)) < 8:
            return
        # Times add up and speeds do not: a mean of speeds would hide a long wait in every third row.
        speed = speed.between(speed.steps[1])
        seconds = replace(speed, values=1 / speed.values).thinned(24)
        speed = replace(seconds, values=1 / seconds.values)
        quarter = max(3, len(speed) // 4)
        usual, late = float(np.median(speed.values[:quarter])), float(np.median(speed.values[-quarter:]))
        if not usual > 1.5 * late > 0:
            return
        # A median of three passes over a row that paused for a checkpoint, or that was quick for once.
        smooth = np.median([np.roll(speed.values, 1), speed.values, np.append(speed.values[1:], late)], 0)
        at = min(final_stretch(smooth < (usual + late) / 2), len(speed) - 1)
        lost = float((speed.steps[-1] - speed.window(at).first) * (1 / late - 1 / usual))
        if lost < 1 or len(speed) - at < 3:
            return
        why = self._why(int(speed.steps[at]), 1 / late - 1 / usual)
        text = f"the steps slowed from {usual:.3g} to {late:.3g} a second. "
        text += why or "To see why, pass monitor=True, and put tracker.timer around the loading of data."
        finding = self.finding("shift", speed.onset(at), SPEED_KEY, text, before=usual, after=late)
        # Other work on the same machine easily halves the speed.
        if why or usual > 2 * late:
            yield finding if why or usual > 4 * late else as_remark(finding)

    def _why(self, step: int, added_seconds: float) -> str | None:
        evidence = self.evidence
        compiles = evidence.curve(COMPILES_KEY)
        if compiles and compiles.between(step).median() > compiles.between(0, step - 1).median():
            return "The step is compiled again and again: look for shapes or static arguments that change."
        for key in HOST_MEMORY_KEY, DEVICE_MEMORY_KEY:
            if (memory := evidence.curve(key)) and (growth := memory.last / (memory.first or np.inf)) > 1.5:
                return f"{quoted(key)} grew {growth:.2g}-fold: look for what is kept from each step."
        timers = {key for key in evidence.run.keys if key.startswith("time/")} - {
            SPEED_KEY,
            COMPILES_KEY,
            COUNT_KEY,
        }
        for timer in filter(None, map(evidence.curve, sorted(timers))):
            if timer.last - timer.between(0, step - 1).median() > added_seconds / 2:
                return f"The time goes into {quoted(timer.key)}."
        return None
