"""Choosing runs by their configs, names, statuses and tags, and joining those that agree in some fields into groups."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from jaxlog_tracking.analysis.fields import (
    MISSING,
    describe_fields,
    differing_fields,
    find_fields,
    is_seed,
    partition,
    rank_of,
    value_of,
)
from jaxlog_tracking.analysis.outlines import Outline
from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError, RunNotFoundError, listed
from jaxlog_tracking.rows import matches
from jaxlog_tracking.runs.config import Config, field_text

ALL_BUT_SEEDS = "*"
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def parse_conditions(conditions: Sequence[str]) -> dict[str, list[str]]:
    """The texts of `--where`, as `matching` takes them."""
    wanted: dict[str, list[str]] = {}
    for condition in conditions:
        name, has_sign, text = condition.partition("=")
        if not has_sign:
            raise JaxLogValueError(f"--where takes FIELD=VALUE, such as lr=0.01, and got {condition!r}.")
        wanted.setdefault(name, []).append(text)
    return wanted


def matching(outlines: Sequence[Outline], wanted: Mapping[str, Sequence[object]]) -> list[int]:
    """The indices of the runs that have, for each field that is named, one of its values."""
    if not outlines or not wanted:
        return list(range(len(outlines)))
    configs, by_field = [outline.config for outline in outlines], dict[tuple[str, bool], list[object]]()
    for name, values in wanted.items():
        is_own = name in ("name", "status", "tag")
        (field,) = [name] if is_own else find_fields([name], configs, others=("name", "status", "tag"))
        by_field.setdefault((field, is_own), []).extend(values)

    def values_of(run: Outline, field: str, is_own: bool) -> list[object]:
        if is_own and field != "tag":
            return [getattr(run, field)]
        # Configs had a field `tag` before runs had tags.
        return [value_of(run.config, field), *(run.tags if is_own else ())]

    return [
        index
        for index, run in enumerate(outlines)
        if all(
            any(_is_wanted(value, one) for value in values_of(run, *field) for one in values)
            for field, values in by_field.items()
        )
    ]


def chosen_by(outlines: Sequence[Outline], conditions: Sequence[str]) -> list[int]:
    """The indices of the runs that the texts of `--where` choose. It is an error if there are none."""
    if not (chosen := matching(outlines, parse_conditions(conditions))):
        raise RunNotFoundError(f"No run has {listed(conditions, len(conditions), str)}.")
    return chosen


def _is_wanted(value: object, wanted: object) -> bool:
    if isinstance(wanted, str):
        if isinstance(value, str):
            return matches(value, [wanted])
        wanted = _parsed(wanted)
    # A value that has passed through an array is only as exact as float32.
    if type(value) is float and type(wanted) is float and math.isclose(value, wanted, rel_tol=2**-23):
        return True
    return rank_of(value) == rank_of(wanted)


def _parsed(text: str) -> object:
    for parse in (_PYTHON_WORDS.__getitem__, json.loads, float):
        try:
            return parse(text)
        except (KeyError, ValueError):
            continue
    return text


@dataclass(frozen=True)
class Group:
    """The runs that agree in some fields. `values` has those fields, and `members` are the indices of the runs."""

    name: str
    values: Config
    members: list[int]


def as_names(names: str | Iterable[str] | None, what: str) -> list[str]:
    """An argument that is one name or several, as a list."""
    found = [] if names is None else list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(name, str) for name in found):
        raise JaxLogTypeError(f"{what} takes a name or a list of names, and got {names!r:.80}.")
    return [names] if isinstance(names, str) else found


def group_outlines(
    outlines: Sequence[Outline], by: Sequence[str] | None, strata: Sequence[str] = ()
) -> list[Group]:
    """The groups that agree in the fields `by`, in the order of their values. With `None`, each run is its own.

    A run's `name` and `status` count as fields, unless configs have such a field. `ALL_BUT_SEEDS` also leaves out the
    `strata`, since a group is to hold several of those.
    """
    if by is None:
        return [Group(run.name, {"name": run.name}, [index]) for index, run in enumerate(outlines)]
    configs = [outline.config for outline in outlines]
    own = [name for name in ("name", "status") if not any(name in config for config in configs)]
    facts = [run.config | {name: getattr(run, name) for name in own} for run in outlines]
    fields: list[str] = []
    for name in by:
        if name == ALL_BUT_SEEDS:
            skipped = find_fields(strata, configs)
            fields += [field for field in _settings(outlines) if field not in skipped]
        else:
            fields += find_fields([name], facts)
    fields, groups = list(dict.fromkeys(fields)), []
    for members in partition(facts, fields):
        first = facts[members[0]]
        values = {field: None if (x := value_of(first, field)) is MISSING else x for field in fields}
        groups.append(Group(describe_fields(first, fields) or "all runs", values, members))
    return groups


def _settings(outlines: Sequence[Outline]) -> list[str]:
    """The fields that differ, but for seeds and for texts that name each run, as that of its folder does."""
    configs = [outline.config for outline in outlines]
    differing = differing_fields(configs)
    seeds = list(filter(is_seed, differing))

    def names_its_run(run: Outline, field: str) -> bool:
        marks = [
            run.name,
            run.path.name,
            *(field_text(run.config[seed]) for seed in seeds if seed in run.config),
        ]
        return isinstance(text := run.config.get(field), str) and any(mark in text for mark in marks)

    def is_name(field: str) -> bool:
        is_unique = len(partition(configs, [field])) == len(configs)
        return bool(seeds) and is_unique and all(names_its_run(run, field) for run in outlines)

    return [field for field in differing if field not in seeds and not is_name(field)]
