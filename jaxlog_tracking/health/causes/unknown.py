"""What is plainly wrong with the loss, if no cause explains it."""

from collections.abc import Iterator
from dataclasses import replace

from jaxlog_tracking.health.causes.base import Cause
from jaxlog_tracking.health.causes.data import course_of
from jaxlog_tracking.health.detectors.levels import stalls
from jaxlog_tracking.health.findings import Finding, as_remark, quoted


class UnexplainedLoss(Cause):
    name = "unknown"
    leads_to = frozenset({"unknown", "nonfinite", "no_gradient"})

    def find(self) -> Iterator[Finding]:
        evidence = self.evidence
        advice = "What was logged does not say why; " + (
            f"log {evidence.could_log[0]}."
            if evidence.could_log
            else "hold it against a healthy run with --against."
        )
        for rise in evidence.harmful_rises:
            text, layer = f"{course_of(rise)}.", evidence.layer_that_jumped(rise)
            if layer:
                text += f" The first output that more than doubled was in {quoted(layer)}."
            incident = evidence.spike_at(rise.when)
            finding = self.finding(
                rise.kind,
                rise.when,
                rise.key,
                f"{text} {advice}",
                value=rise.extreme,
                usual=evidence.usual_range(rise),
                keys=incident.keys if incident else (rise.key,),
                other_steps=[],
                back_at=rise.back_at,
                plain_by=rise.extreme_at,
            )
            yield replace(finding, layer=layer)
        if evidence.wanderings:
            rise = max(evidence.wanderings, key=lambda each: each.extreme)
            text = f"{course_of(rise)}. It had not been falling before, so that may be sound, as in reinforcement "
            text += "learning; a return or an evaluation loss would tell."
            yield as_remark(self.finding(rise.kind, rise.when, rise.key, text, value=rise.extreme))
        loss = evidence.loss
        if (
            loss
            and not evidence.has_moving_target
            and len(loss) >= 8
            and loss.steps[-1] >= 200
            and stalls(loss)
        ):
            text = (
                f"{quoted(loss.key)} went only from {loss.first:.3g} to {loss.last:.3g}. That is right for a model "
                "that had converged before the run."
            )
            if not evidence.harmful_rises and not evidence.wanderings and loss.values.std() > 0:
                yield as_remark(self.finding("stall", loss.window(0), loss.key, text))
