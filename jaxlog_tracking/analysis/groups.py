"""Groups of runs: which runs share a curve or a table, and what a group and each of its members are called.

A group is a list of runs. It is either the replicas of one tracker, or the runs that agree in some config fields.
The rest of `analysis` need not know which.
"""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from jaxlog_tracking.analysis.choosing import chosen_by, group_outlines
from jaxlog_tracking.analysis.fields import (
    describe_fields,
    differing_fields,
    fields_of,
    is_seed,
    shared_config,
)
from jaxlog_tracking.analysis.outlines import load_among_others, outline_of
from jaxlog_tracking.errors import listed
from jaxlog_tracking.plain_text import shortened
from jaxlog_tracking.runs.config import Config
from jaxlog_tracking.runs.incidents import Incident
from jaxlog_tracking.runs.reader import StoredRun, check_step_names
from jaxlog_tracking.runs.search import Found, distinct_names, read_all, run_names

_FIELDS_IN_A_NAME = 4


def load_all(
    paths: Sequence[str | os.PathLike[str]], step_names: Sequence[str] = (), where: Sequence[str] = ()
) -> list[Found[StoredRun]]:
    """Every run below the paths that the texts of `--where` choose, with a name of its own in its manifest."""
    found = read_all(paths, lambda path: load_among_others(path, step_names))
    check_step_names([run.path for run in every_run(found)], step_names)
    names = iter(run_names(found, lambda run: (run.manifest.name, run.path)))

    def renamed(run: StoredRun) -> StoredRun:
        return replace(run, manifest=replace(run.manifest, name=next(names)))

    found = [Found(each.place, list(map(renamed, each.replicas))) for each in found]
    if not where:
        return found
    runs = every_run(found)
    chosen = {id(runs[index]) for index in chosen_by(list(map(outline_of, runs)), where)}
    found = [Found(each.place, [run for run in each.replicas if id(run) in chosen]) for each in found]
    return [each for each in found if each.replicas]


def every_run(found: Sequence[Found[StoredRun]]) -> list[StoredRun]:
    return [run for each in found for run in each.replicas]


def configs_of(runs: Sequence[StoredRun]) -> list[Config]:
    return [fields_of(run.manifest.config) for run in runs]


def group_runs(
    found: Sequence[Found[StoredRun]], by: Sequence[str], strata: Sequence[str] = ()
) -> dict[str, list[StoredRun]]:
    """The runs by the name of their group: those that agree in the fields `by`, or else the replicas of each."""
    if by:
        groups = group_outlines(list(map(outline_of, runs := every_run(found))), by, strata)
        return {group.name: [runs[index] for index in group.members] for group in groups}
    names = distinct_names([name_of(each.replicas) for each in found], [each.place for each in found])
    shared = [shared_config(configs_of(each.replicas)) for each in found]
    differing, named = differing_fields(shared), {}
    for name, config, each in zip(names, shared, found, strict=True):
        news = [describe_fields(config, [field]) for field in differing if field in config]
        # A field that only repeats the name, such as the run's folder, says nothing.
        news = [
            shortened(text, 32)
            for text in news
            if text not in name and not text.endswith((f"={name}", f"/{name}"))
        ]
        news[_FIELDS_IN_A_NAME:] = ["..."] * (len(news) > _FIELDS_IN_A_NAME)
        named[f"{name}: {', '.join(news)}" if news else name] = each.replicas
    return named


def pooled_fields(groups: Collection[Sequence[StoredRun]], strata: Collection[str]) -> list[str]:
    """The fields, other than seeds and strata, that differ inside a group, and so are averaged over."""
    inside = (field for runs in groups for field in differing_fields(configs_of(runs)))
    return [field for field in dict.fromkeys(inside) if not is_seed(field) and field not in strata]


def name_of(group: Sequence[StoredRun]) -> str:
    """The name of a run, or the one that its replicas share."""
    first = group[0]
    if len(group) > 1:
        return first.manifest.group or first.path.resolve().parent.name
    return first.manifest.name or first.path.name


def numbered(group: Sequence[StoredRun]) -> list[tuple[int, StoredRun]]:
    """Each run with its number. A replica keeps its own, also once another's folder has been deleted."""
    own = [run.manifest.replica for run in group]
    numbers = [number for number in own if number is not None]
    return list(zip(numbers if len(set(numbers)) == len(own) else range(len(own)), group, strict=True))


def member_names(group: Sequence[StoredRun]) -> dict[int, str]:
    """What to call each run by its number: `replica 3` among its own kind, and else its name."""
    is_one_run = group[0].manifest.group is not None and len({run.path.parent for run in group}) == 1
    return {
        number: f"replica {number}" if is_one_run else run.manifest.name for number, run in numbered(group)
    }


def status_of(group: Sequence[StoredRun]) -> str:
    statuses = {run.manifest.status for run in group}
    return next((status for status in ("running", "failed") if status in statuses), "finished")


def last_step(group: Sequence[StoredRun]) -> int | None:
    return max((int(run.columns.steps[-1]) for run in group if len(run.columns.steps)), default=None)


def incidents_of(group: Sequence[StoredRun]) -> list[tuple[StoredRun, Incident]]:
    return sorted(((run, each) for run in group for each in run.incidents()), key=lambda pair: pair[1].step)


def listed_members(names: Sequence[str]) -> str:
    """Several of `member_names`, for a sentence.

    >>> listed_members(["replica 1", "replica 4"]), listed_members(["adam", "sgd"])
    ('replicas 1 and 4', 'adam and sgd')
    """
    if all(re.fullmatch("replica [0-9]+", name) for name in names):
        return f"replicas {listed(names, len(names), lambda name: name.removeprefix('replica '))}"
    return listed(names, len(names), str)
