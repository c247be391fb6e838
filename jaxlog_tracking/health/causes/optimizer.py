"""Causes in the optimiser: its learning rate, epsilon, decay and sign.

The size of an update is judged against that of its weights. A ratio of 0.001 is usual, and the bounds here lie well
over tenfold from that. Between the bounds, a learning rate is blamed only if it moved before the loss did.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxlog_tracking.health.causes.base import ANYTHING, Cause
from jaxlog_tracking.health.detectors.levels import Curve, final_stretch, stalls
from jaxlog_tracking.health.evidence import LASTING_STEPS, Evidence
from jaxlog_tracking.health.findings import Finding, When, as_remark, quoted

HIGH_RATIO, WILD_RATIO = 0.04, 0.15
LOW_RATIO, TINY_RATIO = 4e-4, 2e-5
# For the step of a typical element. Usual weights lie between 0.01 and 1, whatever the model.
ORDINARY_STEP, LARGE_STEP = 0.003, 0.01
# How much the steps have to grow to be blamed. After a bad batch, Adam's grow about threefold.
JUMP = 5
LOG_HEALTH = "watch_optimizer(tx, health=True)"


class WrongSign(Cause):
    name = "wrong_sign"
    leads_to = ANYTHING

    def find(self) -> Iterator[Finding]:
        evidence, advice = self.evidence, "Check the signs of the loss, the learning rate and the update."
        if cosine := evidence.health("cosine_to_grads"):
            cosine = cosine.thinned(64)
            climbs = cosine.values > 0.02
            at = final_stretch(climbs[: np.flatnonzero(climbs).max(initial=-1) + 1])
            count, score = int(climbs[at:].sum()), evidence.objective
            if (count < 3 and not (count and climbs[-1])) or cosine.widths[
                at : at + count
            ].sum() < LASTING_STEPS / 2:
                return
            if evidence.weights_shrink(cosine.onset(at)):  # Decay climbs the loss too.
                return
            # Updates are meant to follow the gradients of what is maximised.
            if not (score and len(later := score.between(cosine.steps[at])) > 2 and not stalls(later)):
                value = float(np.median(cosine.values[at : at + count]))
                text = (
                    f"the updates climb the loss: their cosine with the gradients is {value:+.2f}. {advice}"
                )
                yield self.finding("direction", cosine.onset(at), cosine.key, text, cosine=value)
            return
        # Values that are learnt from their own estimates can diverge just as steadily, with the right sign.
        can_tell = evidence.loss and evidence.ratio and not evidence.has_moving_target
        for rise in evidence.harmful_rises if can_tell else ():
            assert evidence.loss
            assert evidence.ratio
            climb = evidence.loss.between(rise.when.last).thinned(16).values
            is_steady = (
                len(climb) > 3 and (np.diff(climb) > 0).mean() > 0.85 and rise.extreme > 3 * rise.before > 0
            )
            # Updates that all point one way add up, so that the weights grow.
            weights = evidence.gauge("params")
            have_grown = weights and weights.values[-1] > 1.2 * np.interp(
                rise.when.first, weights.steps, weights.values
            )
            if (
                is_steady
                and have_grown
                and not steps_grew(evidence, rise.when)
                and _peak(evidence.ratio) < WILD_RATIO
            ):
                text = f"{quoted(rise.key)} climbed steadily from {rise.before:.3g} to {rise.extreme:.3g}"
                if evidence.is_adaptive is not False:
                    text += f", on updates of an ordinary size. {advice}"
                    yield self.finding(rise.kind, rise.when, rise.key, text)
                else:
                    text += f". The updates have the wrong sign or are too large; {LOG_HEALTH} tells which."
                    yield self.finding(
                        rise.kind, rise.when, rise.key, text, other_causes=["learning_rate_high"]
                    )


def _peak(ratio: Curve) -> float:
    """The highest ratio that held for a while. Adam's first few steps are always its largest."""
    return float(ratio.thinned(int(ratio.steps[-1]) // LASTING_STEPS).values.max())


def steps_grew(evidence: Evidence, trouble: When) -> tuple[When, float, float] | None:
    """If the steps had outgrown all earlier ones by the time of trouble: when, from what and to what."""
    if not (size := evidence.step_size):
        return None
    at = min(int(np.searchsorted(size.steps, trouble.last)), len(size) - 1)
    earlier = size.between(0, max(trouble.first - 1, size.steps[0]))
    if not at or not (moving := earlier.values[earlier.values > 0]).size:
        return None
    usual, now = float(np.median(moving)), float(np.median(size.values[at : at + 3]))
    # A warm restart goes back to a rate that the run has had before.
    if now < JUMP * usual or now < 1.5 * np.quantile(moving, 0.9):
        return None
    if size is not evidence.gauge("learning_rate") and evidence.weights_shrink(trouble):
        return None
    # SGD's updates grow with the gradients, whatever made those grow.
    if size is evidence.gauge("updates") and not evidence.is_adaptive and (grads := evidence.gauge("grads")):
        then = grads.between(0, earlier.steps[-1]).median()
        if grads.between(size.steps[at], size.steps[: at + 3][-1]).median() / then > now / usual / 2:
            return None
    fine = evidence.with_single_steps(size).between(0, size.steps[min(at + 1, len(size) - 1)])
    is_high = fine.values > min(2 * usual, math.sqrt(usual * now))
    first = final_stretch(is_high[: np.flatnonzero(is_high).max(initial=0) + 1])
    return fine.onset(min(first, len(fine) - 1)), usual, now


def _lone_layer(cause: Cause, is_too_large: bool) -> Iterator[Finding]:
    """A matrix whose updates are out of all range to the end, as with a learning rate of its own."""
    evidence = cause.evidence
    ratios = (
        each for each in evidence.tensors.values() if each.role == "updates" and each.statistic == "ratio"
    )
    out, weights = [], evidence.gauge("params")
    if weights and weights.last < weights.values[0] / 1.5:  # Weights that decay have large ratios too.
        return
    # A bias starts at 0 and may stay near it, so its ratio can be anything.
    for curve in (evidence.curve(each.key) for each in ratios if each.path and not each.is_bias):
        if not curve or (end := curve.steps[-1]) < LASTING_STEPS:
            continue
        late, peak = curve.between(end / 2).median(), curve.values.max()
        # After n steps, weights that began at 0 have a ratio of 2 / n at most. Float32 loses one below 2**-24.
        if is_too_large and late > max(0.1, 8 / end):
            out.append((curve, min(final_stretch(curve.values > late / 3), len(curve) - 1), late))
        elif (
            not is_too_large
            and 0 < peak < 2**-24
            and peak <= 1.1 * curve.between(0, end / 2).values.max(initial=0)
        ):
            out.append((curve, 0, peak))
    if out:
        curve, at, ratio = out[0]
        tensor, keys = evidence.tensors[curve.key], [curve.key for curve, *_ in out]
        if len({evidence.tensors[key].layer for key in keys}) > 1:
            tensor = replace(tensor, layer=None)
        text = (
            f"the updates{f' of {quoted(tensor.layer)}' if tensor.layer else ''} are far too "
            f"{'large' if is_too_large else 'small'}: {quoted(curve.key)} is {ratio:.2g}, where 0.001 is usual. "
            "Check the learning rate, and the scale of those weights."
        )
        yield cause.finding("update_ratio", curve.onset(at), tensor, text, ratio=ratio, keys=keys)


class LearningRateHigh(Cause):
    name = "learning_rate_high"
    leads_to = ANYTHING

    def find(self) -> Iterator[Finding]:
        yield from list(self._raised())[:1]
        yield from self._too_large()
        yield from _lone_layer(self, is_too_large=True)

    def _raised(self) -> Iterator[Finding]:
        evidence, size = self.evidence, self.evidence.step_size
        if not size:
            return
        troubles = [
            (when, f"{quoted(rise.key)} then went from {rise.before:.3g} to {rise.extreme:.3g}")
            for rise in evidence.harmful_rises
            for when in (rise.when, When(rise.when.first, rise.extreme_at))[: 1 if rise.is_abrupt else 2]
        ]
        if (step := evidence.loss_broke_at) is not None:
            troubles.append((When(step, step), "the loss then ceased to be finite"))
        ratio = evidence.ratio
        if evidence.has_moving_target and ratio and ratio.values.max() > HIGH_RATIO / 4:
            # The loss says little here, so it is enough that the steps end up far above all of the first quarter.
            early = size.between(0, size.steps[-1] / 4).values.max(initial=0)
            for at in np.flatnonzero(size.values > 2 * JUMP * early)[:1] if early else ():
                troubles.append((size.window(at), f"{quoted(ratio.key)} reached {ratio.values.max():.2g}"))
        for trouble, effect in troubles:
            if grown := steps_grew(evidence, trouble):
                when, usual, now = grown
                text = (
                    f"the learning rate became too high: {evidence.step_size_name} rose from {usual:.2g} to {now:.2g}, "
                    f"and {effect}. Check the schedule, and lower its peak."
                )
                yield self.finding("update_ratio", when, size.key, text, before=usual, after=now)

    def _too_large(self) -> Iterator[Finding]:
        evidence = self.evidence
        if not (ratio := evidence.ratio) or (peak := _peak(ratio)) < HIGH_RATIO:
            return
        when = ratio.onset(int((ratio.values >= HIGH_RATIO).argmax()))
        weights, loss = evidence.gauge("params"), evidence.loss
        growth = weights.values.max() / weights.values[0] if weights else math.nan
        # The ratio is also large for weights that decay, or that began near 0, and in the wake of a bad batch.
        is_early = when.first <= ratio.steps[-1] / 5
        step, outputs = evidence.health("global_rms"), list(evidence.first_outputs.values())
        is_large = (
            bool(step and step.values.max() > LARGE_STEP and not evidence.weights_shrink(when)) or peak > 1
        )
        is_blown_up = max(outputs, default=0) > 20 and not evidence.weights_shrink(when)
        if weights and not (is_early and (growth > 1.5 or is_large or is_blown_up)):
            return
        # SGD's steps follow the gradients, which are huge if the outputs were before the weights had moved far.
        grads, had_moved = evidence.gauge("grads"), ratio.values[0] * ratio.widths[0] > 0.5
        if is_blown_up and not had_moved and not evidence.is_adaptive and grads and not grads.values.argmax():
            return
        if evidence.began_tiny or (step and step.values.max() < ORDINARY_STEP):
            return
        if not weights and ratio.last < max(0.1, 8 / ratio.steps[-1]):
            return
        text = (
            f"the learning rate is too high: an update changes the weights by {peak:.0%}, where 0.1% is usual"
        )
        text += f", and they grew {growth:.3g}-fold." if growth > 1.5 else "."
        if not step and outputs and np.median(outputs) < 0.4 and ratio.values[0] == ratio.values.max() < 1:
            text = f"an update changed the weights by {peak:.0%}, and the outputs were small. The learning rate is too "
            text += f"high, or the initial weights are too small; {LOG_HEALTH} tells which."
            yield self.finding(
                "update_ratio", when, ratio.key, text, ratio=peak, other_causes=["initialization"]
            )
            return
        finding = self.finding(
            "update_ratio", when, ratio.key, text + " Lower it, or warm up for longer.", ratio=peak
        )
        went_well = (
            loss and loss.last < loss.first / 4 and not evidence.harmful_rises and not evidence.loss_broke_at
        )
        is_mild = peak < WILD_RATIO and not is_large
        yield as_remark(finding) if went_well and (is_mild or _converged(evidence)) else finding


def _converged(evidence: Evidence) -> bool:
    """Whether the updates died away with the gradients, as when a small model goes straight from 0 to its optimum."""
    updates, weights = evidence.gauge("updates"), evidence.gauge("params")
    if not (updates and weights and (loss := evidence.loss)) or evidence.has_moving_target:
        return False
    # Steps that are too large go to and fro, so their way is many times as long as the weights end up.
    is_straight = updates.values @ updates.widths < 3 * weights.last
    # The first row may hold an explosion, from which any loss is a long way down.
    return bool(is_straight and len(loss) > 2 and loss.last < loss.values[1] / 10)


def _crawl(evidence: Evidence) -> tuple[Curve, str] | None:
    """If the weights hardly moved in the whole run, and the loss shows it: the ratio, and that in words."""
    if not (ratio := evidence.ratio) or ratio.steps[-1] < LASTING_STEPS:
        return None
    peak, way = _peak(ratio), float(ratio.values @ ratio.widths)
    # A warm-up is still under way, or the weights that train are a small part of all.
    if ratio.last > 1.5 * ratio.between(0, ratio.steps[-1] / 2).values.max(initial=0) or not peak:
        return None
    peak = max(peak, evidence.typical_ratio)
    score = evidence.objective
    if score is None or evidence.has_moving_target:
        is_held_back = peak < (TINY_RATIO if score is None else LOW_RATIO) and (
            score is None or stalls(score)
        )
    elif stalls(score):
        is_held_back = peak < (LOW_RATIO if evidence.is_all_decay else TINY_RATIO)
    else:
        # Fine-tuning takes small steps too, but its loss levels off.
        half = score.between(score.steps[-1] / 2).thinned(4)
        is_under_way = len(half) > 1 and half.values[0] - half.values[-1] > 0.05 * (score.first - score.last)
        is_held_back = (
            peak < LOW_RATIO and is_under_way and score.last > score.first / 2 and ratio.steps[-1] >= 200
        )
    if not is_held_back or way > 0.25:
        return None
    return ratio, f"an update changes the weights by at most {peak:.1g} of their size, where 0.001 is usual"


class Epsilon(Cause):
    name = "epsilon"
    leads_to = frozenset({"learning_rate_low", "weight_decay", "precision", "unknown"})

    def find(self) -> Iterator[Finding]:
        evidence, advice = self.evidence, "Lower epsilon, or scale the loss up."
        ratio = evidence.ratio
        if share := evidence.health("adam_epsilon_share"):
            # Gradients also sink below epsilon once a model has converged, so only the run's start counts.
            value = share.between(0, max(share.steps[0], share.steps[-1] / 4)).median()
            if value > 0.9 and ratio and _peak(ratio) < 5 * LOW_RATIO:
                text = (
                    f"Adam's epsilon swamps the gradients: it makes up {value:.0%} of the divisor. {advice}"
                )
                yield self.finding("update_ratio", share.window(0), share.key, text, share=value)
        elif (crawl := _crawl(evidence)) and not evidence.is_adaptive:
            (ratio, text), grads = crawl, evidence.gauge("grads")
            if evidence.is_all_decay and grads and grads.last > 0:
                text += ". The updates are all decay and no gradient"
            elif (gain := _gain(evidence)) < 0.02:
                text += f". The updates are {gain:.1g} of the learning rate times the gradients"
            else:
                return
            text += f", so Adam's epsilon swamps the gradients, unless they are clipped that much. {advice}"
            yield self.finding("update_ratio", ratio.window(0), ratio.key, text, ratio=_peak(ratio))


def _gain(evidence: Evidence) -> float:
    """The updates over the learning rate times the gradients. For SGD that is 1, or more with momentum."""
    rate, grads, updates = evidence.gauge("learning_rate"), evidence.gauge("grads"), evidence.gauge("updates")
    return (
        updates.median() / (rate.median() * grads.median() or math.nan)
        if rate and grads and updates
        else math.nan
    )


class LearningRateLow(Cause):
    name = "learning_rate_low"
    leads_to = frozenset({"frozen", "precision", "unknown"})

    def find(self) -> Iterator[Finding]:
        evidence = self.evidence
        if crawl := _crawl(evidence):
            ratio, text = crawl
            if not evidence.is_adaptive and not evidence.health("global_rms") and not _gain(evidence) > 2:
                text += (
                    f". The learning rate is too low, or Adam's epsilon too high; {LOG_HEALTH} tells which."
                )
                others = ["epsilon"]
            elif not evidence.health("global_rms") and max(evidence.first_outputs.values(), default=0) > 20:
                text += ", and the first outputs were large. The learning rate is too low, or the initial weights are "
                text += f"too large; {LOG_HEALTH} tells which."
                others = ["initialization"]
            else:
                text, others = (
                    f"the learning rate is too low: {text}. Raise it, unless this is fine-tuning.",
                    [],
                )
            numbers = {"ratio": _peak(ratio)} | ({"other_causes": others} if others else {})
            yield self.finding("update_ratio", ratio.window(0), ratio.key, text, **numbers)
        yield from self._ended()
        yield from _lone_layer(self, is_too_large=False)

    def _ended(self) -> Iterator[Finding]:
        evidence = self.evidence
        size, grads = evidence.gauge("learning_rate") or evidence.gauge("updates"), evidence.gauge("grads")
        if not size or not (peak := size.values.max()) > 0:
            if size and size.steps[-1] >= LASTING_STEPS and grads and grads.last > 0:
                text = f"nothing was ever learnt: {quoted(size.key)} is 0 throughout. Check the schedule."
                yield self.finding("stall", size.window(0), size.key, text)
            return
        at = final_stretch(size.values <= peak / 2000)
        if len(size) - at < 2 or (share := 1 - size.window(at).first / size.steps[-1]) < 0.3:
            return
        # Updates also fade with the gradients, as a model converges or dies.
        if size is not evidence.gauge("learning_rate") and not (
            grads and grads.last > grads.values.max() / 100
        ):
            return
        if size.steps[-1] - size.window(at).first >= LASTING_STEPS:
            text = (
                f"the learning rate ran out: {quoted(size.key)} fell from {peak:.2g} to {size.last:.2g}, and the last "
                f"{share:.0%} of the run learnt nothing. Make the schedule as long as the run."
            )
            yield self.finding("stall", size.onset(at), size.key, text, before=peak, after=size.last)


class WeightDecay(Cause):
    name = "weight_decay"
    leads_to = ANYTHING

    def find(self) -> Iterator[Finding]:
        evidence = self.evidence
        if not (weights := evidence.gauge("params")) or len(weights) < 3:
            return
        weights, advice = weights.thinned(), "Lower the decay; Optax multiplies it by the learning rate."
        first, low = weights.values[0], weights.values.min()
        cosine, decay = evidence.health("cosine_to_params"), evidence.health("adam_decay")
        if low < 0.4 * first:
            halved = int((weights.values < first / 2).argmax())
            at = max(1, final_stretch(weights.values[: halved + 1] < 0.95 * first))
            when = weights.onset(at) if at > 1 else When(1, int(weights.steps[1]))
            text = (
                f"weight decay swamps the updates: {quoted(weights.key)} shrank from {first:.3g} to {low:.3g}"
            )
            finding = self.finding(
                "vanishing", when, weights.key, f"{text}. {advice}", before=first, after=low
            )
            # Sound decay shrinks oversized weights too, but slowly, and while the loss goes on falling.
            is_fast = weights.steps[halved] - when.last < min(weights.steps[-1] / 4, 1000)
            loss = evidence.loss
            is_hurt = loss and (stalls(loss) or any(rise.back_at is None for rise in evidence.harmful_rises))
            yield finding if is_fast or (is_hurt and not evidence.has_moving_target) else as_remark(finding)
        elif cosine and cosine.values[0] < -0.5 and evidence.ratio and evidence.ratio.values[0] > 0.01:
            # The weights may have collapsed within the first row.
            share = f", and each removes {decay.values[0]:.0%} of them" if decay else ""
            text = f"weight decay swamps the updates: their cosine with the weights is {cosine.values[0]:.2f}{share}."
            yield self.finding(
                "direction", cosine.window(0), cosine.key, f"{text} {advice}", cosine=cosine.values[0]
            )
