"""Holds the diagnosis of each run against its label, and prints the tables."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from benchmarks.diagnosis.training import EVALUATE_EVERY
from jaxlog_tracking.health.diagnosis import diagnose
from jaxlog_tracking.runs.reader import load

_HARM = 0.15
_OUTCOMES = "right", "among", "wrong", "unknown", "missed"
_OUTCOMES_OF_A_LOSS = "in time", "other time", "missed"


def did_harm(case, trained, plain):
    """Whether a mistake mattered. This looks at the evaluations alone, and not at the diagnosis.

    It did if, over some tenth of the run after its onset, the model was worse than in each of the `plain` runs, by more
    than 15% of what those gain in all. Losses are compared by their logarithms. A slowdown is harm in itself.
    """
    if "slowdown" in case.causes:
        return True
    own, sound = _badness(trained), np.array([_badness(each) for each in plain])
    gain = np.mean(sound[:, 0] - sound.min(1))
    gap = (own - sound.max(0))[-(-case.onset // EVALUATE_EVERY) :]
    tenth = max(round(len(own) / 10), 1)
    return not np.all(np.convolve(gap, np.ones(tenth) / tenth, "valid") <= _HARM * gain)


def _badness(trained):
    values = trained.evaluations
    return np.log(values["loss"]) if "loss" in values else -values["return"]


class Result(NamedTuple):
    """What the diagnosis made of one run. `said` is the finding or remark that decided the outcome, if there is one."""

    case: object
    is_harmful: bool
    outcome: str
    said: object


def judge(folder, case, is_harmful, view, every, steps):
    diagnosis = diagnose(load(folder))
    first = next(iter(diagnosis.findings), None)
    if not case.causes:
        return Result(case, False, "alarm" if first else "quiet", first)
    if first is None:
        # A layer that never learnt may be meant, so a remark is all that can be asked for.
        may_be_meant = case.onset == 1 and view != "loss_only" and case.causes[0] in ("frozen", "no_gradient")
        remark = next(
            (each for each in diagnosis.remarks if may_be_meant and each.cause in case.causes), None
        )
        return Result(case, is_harmful, "right" if remark else "missed", remark)
    if view == "loss_only":
        latest = steps if case.is_gradual else case.onset + max(2 * every, steps // 10)
        is_in_time = first.step >= case.onset - every and first.first_step <= latest
        return Result(case, is_harmful, "in time" if is_in_time else "other time", first)
    return Result(case, is_harmful, _outcome(first, case), first)


def _outcome(finding, case):
    if finding.cause in case.causes:
        return "right"
    others = finding.evidence.get("other_causes", ())
    if set(others) & set(case.causes):
        return "among"
    return "unknown" if finding.cause == "unknown" else "wrong"


def print_tables(results, view, kept_out):
    outcomes = _OUTCOMES_OF_A_LOSS if view == "loss_only" else _OUTCOMES
    for title, is_kept_out in ("families used in tuning", False), ("the family kept out", True):
        own = [each for each in results if (each.case.family == kept_out) == is_kept_out]
        if not own:
            continue
        print(f"\n## {view.replace('_', ' ')}: {title}\n")
        header = ["", "mistakes", *outcomes, "harmless", "of these wrong", "healthy", "with a finding"]
        groups = defaultdict(list)
        for each in sorted(own, key=lambda each: each.case.causes):
            if each.case.causes:
                groups[f"`{each.case.causes[0]}`"].append(each)
        for each in own:
            groups[each.case.family].append(each)
        lines = [[name, *_cells(group, outcomes)] for name, group in groups.items()]
        _print_table([header, *lines, ["all", *_cells(own, outcomes, shares=True)]])


def _cells(results, outcomes, shares=False):
    def share(count, total):
        return f"{count} ({count / total:.0%})" if shares and total else str(count)

    harmful = Counter(each.outcome for each in results if each.is_harmful)
    harmless = Counter(each.outcome for each in results if each.case.causes and not each.is_harmful)
    healthy = Counter(each.outcome for each in results if not each.case.causes)
    return [
        str(harmful.total()),
        *(share(harmful[outcome], harmful.total()) for outcome in outcomes),
        str(harmless.total()),
        share(harmless["wrong"] + harmless["other time"], harmless.total()),
        *([str(healthy.total()), share(healthy["alarm"], healthy.total())] if healthy else ["", ""]),
    ]


def _print_table(lines):
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines[0], ["-" * width for width in widths], *lines[1:]:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)), "|")


def print_misses(results):
    print()
    for case, is_harmful, outcome, said in results:
        if outcome in ("wrong", "other time", "alarm") or (
            is_harmful and outcome not in ("right", "in time")
        ):
            truth = (
                " or ".join(case.causes) + ("" if is_harmful else ", harmless") if case.causes else "healthy"
            )
            answer = f": {said.cause} at {said.step}. {said.text}" if said else ""
            print(f"{case.title} ({truth}) {outcome}{answer}")
