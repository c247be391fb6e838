"""Causes in the data: bad batches, repeated ones, and too few."""

from collections.abc import Iterator

import numpy as np

from jaxlog_tracking.errors import listed
from jaxlog_tracking.health.causes.base import Cause
from jaxlog_tracking.health.detectors.levels import Event, final_stretch
from jaxlog_tracking.health.findings import Finding, When, as_remark, quoted


def course_of(event: Event) -> str:
    """What a curve did, for a sentence that goes on from a step."""
    verbs = {"spike": "spiked", "drop": "dropped"}
    verb = verbs.get(event.kind, "jumped" if event.is_abrupt else "climbed")
    outcome = "did not come back" if event.back_at is None else f"was back at step {event.back_at}"
    return f"{quoted(event.key)} {verb} from {event.before:.3g} to {event.extreme:.3g}, and {outcome}"


class Data(Cause):
    """A loss depends on the weights and the batch alone. If it jumps after ordinary updates, the batch did it."""

    name = "data"
    leads_to = frozenset({"data", "nonfinite", "precision", "no_gradient", "overfitting", "unknown"})

    def find(self) -> Iterator[Finding]:
        evidence = self.evidence
        events = [event for event in evidence.harmful_rises if event.is_abrupt]
        if (drop := evidence.drop) and drop.is_abrupt and drop.back_at is not None:
            events.append(drop)
        for event in events:
            if reason := self._reason(event):
                text = (
                    f"{course_of(event)}, {reason}. Look at the data from that step on{self._context(event)}."
                )
                yield self._finding(event, text)
        if spikes := [
            event for event in evidence.loss_rises if event.kind == "spike" and event not in events
        ]:
            highest = max(spikes, key=lambda spike: spike.extreme - spike.before)
            others = [spike.when.last for spike in spikes if spike is not highest]
            text = f"{course_of(highest)}, with no lasting harm."
            if others:
                text += f" It is the highest of {len(spikes)} such spikes; see also step {listed(others, 3)}."
            finding = self._finding(highest, text, other_steps=others)
            yield as_remark(finding, None if self._reason(highest) else "unknown")
        elif not evidence.loss_rises:
            yield from self._other_spikes()

    def _other_spikes(self) -> Iterator[Finding]:
        """Those of other watched keys, such as the norm of the gradients, in a run whose loss never rose."""
        spikes = [each for each in self.evidence.incidents if each.kind == "spike"]
        for spike in spikes[:1]:
            steps, values = spike.series(spike.key)
            value, others = float(values[steps == spike.step].sum()), [each.step for each in spikes[1:]]
            event = Event(
                "spike",
                spike.key,
                When(spike.step, spike.step),
                spike.step,
                value,
                value,
                spike.step,
                None,
                True,
            )
            text = f"{quoted(spike.key)} spiked to {value:.3g}, and no harm shows in a loss."
            text += f" See also step {listed(others, 3)}." if others else ""
            yield as_remark(self._finding(event, text, others), "unknown")

    def _finding(self, event: Event, text: str, other_steps: list[int] | None = None) -> Finding:
        incident = self.evidence.spike_at(event.when)
        return self.finding(
            event.kind,
            event.when,
            event.key,
            text,
            value=event.extreme,
            usual=self.evidence.usual_range(event),
            keys=incident.keys if incident else (event.key,),
            other_steps=other_steps or [],
            back_at=event.back_at,
            plain_by=event.plain_by,
        )

    def _reason(self, event: Event) -> str | None:
        """Why the weights are not to blame, if the logs show that."""
        evidence = self.evidence
        if evidence.layer_that_jumped(event) and event.back_at is None:
            return None
        if (
            not event.before
        ):  # A loss of 0 stands in for one until learning starts, and first steps overshoot.
            return None
        if event.when.first == event.when.last and event.back_at == event.when.last + 1:
            return "too soon for the weights to have changed and changed back"
        if not (updates := evidence.gauge("updates")) or not (loss := evidence.loss):
            return None
        if event.when.first == event.when.last or evidence.window == 1:
            earlier = evidence.with_single_steps(updates).between(0, event.when.last - 1).values[-32:]
            is_calm = earlier.size > 3 and earlier[-3:].max() <= 2 * np.quantile(earlier[:-3], 0.9)
            # Weights that go unstable take the loss up over several steps.
            own = evidence.with_single_steps(loss).between(event.when.last, event.when.last + 8).values
            is_sudden = abs(own[0] - event.before) >= 0.3 * np.abs(own - event.before).max()
            return "while the updates before it were as usual" if is_calm and is_sudden else None
        # Rows cannot show that a jump took one step. But weights that were broken do not mend at once.
        span = loss.between(event.plain_by, (event.back_at or 0) - 1).values
        ends_at_once = span.size > 1 and abs(span[-2:] - event.before).max() > 0.7 * abs(
            event.extreme - event.before
        )
        earlier = updates.between(0, event.when.first - 1).values[-8:]
        during = updates.between(event.when.first, event.extreme_at).values
        is_calm = earlier.size and during.size and during.max() <= 3 * earlier.max()
        return "as abruptly, while the updates stayed as they were" if is_calm and ends_at_once else None

    def _context(self, event: Event) -> str:
        incident = self.evidence.spike_at(event.when)
        if incident and (known := [step for step in incident.context if step <= incident.step]):
            return f", whose context is {quoted(str(incident.context[max(known)]))}"
        return "; tracker.set_context can note which that is"


class RepeatedData(Cause):
    name = "repeated_data"
    leads_to = frozenset({"overfitting", "data", "no_gradient", "learning_rate_low", "unknown"})

    def find(self) -> Iterator[Finding]:
        evidence = self.evidence
        if not (drop := evidence.drop) or (drop.is_abrupt and drop.back_at is not None):
            return
        text = f"{quoted(drop.key)} dropped off its trend, from {drop.before:.3g} to {drop.extreme:.3g}"
        advice = "Check that the loader still gives new batches"
        held_out, size = evidence.gauge("eval_loss"), evidence.step_size
        if self._rate_fell(drop):
            return
        if (
            held_out
            and len(earlier := held_out.between(0, drop.when.last))
            and held_out.steps[-1] > drop.when.last
        ):
            before = earlier.values[-3:].min()
            after = held_out.values[
                min(int(np.searchsorted(held_out.steps, drop.extreme_at)), len(held_out) - 1)
            ]
            # An evaluation loss has a floor, so it need not fall as far. Old batches do not lower it at all.
            if after > before * max((drop.extreme / drop.before) ** 0.25, 0.85):
                text += f", while {quoted(held_out.key)} went from {before:.3g} to {after:.3g}. {advice}."
                yield self.finding("drop", drop.when, drop.key, text, before=drop.before, after=drop.extreme)
            return
        text += f". {advice}. A model that suddenly grasps its task looks the same; an evaluation loss would tell."
        finding = self.finding("drop", drop.when, drop.key, text, before=drop.before, after=drop.extreme)
        # With a loss alone, a change in the schedule cannot be ruled out either.
        yield finding if size or drop.extreme < drop.before / 10 else as_remark(finding)

    def _rate_fell(self, drop: Event) -> bool:
        """A lower learning rate lowers the loss too: by any factor if it falls in one step, and else by a little."""
        evidence = self.evidence
        if not (size := evidence.step_size):
            return False
        then, now = size.between(0, drop.when.first).values[-3:], size.between(drop.when.last).values[:2]
        if not (then.size and now.size and now.min() < then.max() / 3):
            return False
        near = np.concatenate([then, size.between(drop.when.first + 1, drop.when.last - 1).values, now])
        # Updates also fade as a model learns by heart, so only the rate itself shows a step.
        is_rate = size is evidence.gauge("learning_rate") or size is evidence.health("adam_step_size")
        if is_rate and (near[2:] < near[:-2] / 3).any():
            return True
        return not evidence.gauge("eval_loss") and drop.extreme > drop.before / 10


class Overfitting(Cause):
    name = "overfitting"
    leads_to = frozenset({"repeated_data", "no_gradient", "learning_rate_low"})

    def find(self) -> Iterator[Finding]:
        evidence = self.evidence
        loss, held_out = evidence.gauge("loss"), evidence.gauge("eval_loss")
        if (
            not loss
            or not held_out
            or len(held_out) < 3
            or evidence.has_moving_target
            or loss.values.min() < 0
        ):
            return
        held_out = held_out.thinned(32)
        at = int(held_out.values.argmin())
        best, late = held_out.values[at], float(held_out.values[-2:].min())
        then = float(np.interp(held_out.steps[at], loss.thinned(32).steps, loss.thinned(32).values))
        has_turned = (
            late > 1.1 * best > 0 and np.log(late / best) > 4 * held_out.noise() and loss.last < 0.9 * then
        )
        # With very little data, the evaluation loss never gets far enough down to turn.
        never_fell = late > max(loss.first, held_out.first) / 4 and loss.last < min(late, loss.first) / 10
        if not has_turned and not never_fell:
            return
        at = min(final_stretch(held_out.values > 1.02 * best), len(held_out) - 1) if has_turned else 0
        text = (
            f"the model overfits: {quoted(held_out.key)} ends at {late:.3g} after a best of {best:.3g}, while "
            f"{quoted(loss.key)} fell to {loss.last:.3g}. Stop earlier, regularise, or check that all the data is used."
        )
        finding = self.finding(
            "drift",
            held_out.onset(at),
            held_out.key,
            text,
            best=best,
            after=late,
            plain_by=int(held_out.steps[-1]),
        )
        yield finding if never_fell or late - best > 0.1 * (loss.first - best) else as_remark(finding)
