"""Telling runs apart by their configs: which fields differ, which runs agree in them, and how values are ordered.

A field is an entry of a flat config, such as `optimizer.lr`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from jaxlog_tracking.errors import JaxLogKeyError, suggest
from jaxlog_tracking.runs.config import Config, field_text

Rank: TypeAlias = tuple[int, float, str]


def rank(config: Mapping[str, object], field: str) -> Rank:
    """Equal for equal values. It orders numbers by size, then texts, then the rest, and a missing field last.

    >>> rank({"lr": 1}, "lr") == rank({"lr": 1.0}, "lr") < rank({"lr": "1"}, "lr") < rank({}, "lr")
    True
    """
    if field not in config:
        return 3, 0, ""
    value = config[field]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return (0, value, "") if value == value else (2, 0, "NaN")
    return (1, 0, value) if isinstance(value, str) else (2, 0, json.dumps(value, sort_keys=True))


def all_fields(configs: Sequence[Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(field for config in configs for field in config))


def differing_fields(configs: Sequence[Mapping[str, object]]) -> list[str]:
    """The fields that not all configs have alike.

    >>> differing_fields([{"lr": 1, "seed": 0}, {"lr": 1, "seed": 1, "clip": None}])
    ['seed', 'clip']
    """
    return [field for field in all_fields(configs) if len({rank(config, field) for config in configs}) > 1]


def find_field(name: str, fields: Collection[str]) -> str:
    """The field that a user means by `lr`, or by its column's name `config/lr`."""
    for field in (name, name.removeprefix("config/")):
        if field in fields:
            return field
    nested = [field for field in fields if field.endswith(f".{name}")]
    hint = f" Did you mean {nested[0]!r}?" if nested else suggest(name, fields)
    raise JaxLogKeyError(f"No run has the config field {name!r}.{hint}")


def is_seed(field: str) -> bool:
    return re.search(r"seed|(^|[._])(p?rng|replica)(_?key)?$", field, re.IGNORECASE) is not None


def partition(configs: Sequence[Config], fields: Sequence[str]) -> list[list[int]]:
    """The indices of the configs that agree in these fields, in the order of their values."""
    groups: dict[tuple[Rank, ...], list[int]] = defaultdict(list)
    for index, config in enumerate(configs):
        groups[tuple(rank(config, field) for field in fields)].append(index)
    return [groups[values] for values in sorted(groups)]


def shared_config(configs: Sequence[Config]) -> Config:
    differing = set(differing_fields(configs)) if len(configs) > 1 else ()
    return {field: value for field, value in configs[0].items() if field not in differing}


def describe_fields(config: Config, fields: Sequence[str]) -> str:
    """A text for the values of these fields, which differs where they do.

    >>> describe_fields({"lr": 0.1, "size": "1", "opt": "adam"}, ["lr", "size", "opt", "clip"])
    'lr=0.1, size="1", opt=adam, no clip'
    """
    return ", ".join(
        f"{field}={_exact(config[field])}" if field in config else f"no {field}" for field in fields
    )


def _exact(value: object) -> str:
    try:
        json.loads(text := field_text(value))
    except ValueError:
        return text
    return json.dumps(value, ensure_ascii=False)


def shared_nested_config(configs: Sequence[Config]) -> Config:
    """The entries that are the same in all configs, at any depth. These configs need not be flat."""
    shared = {}
    for name in (name for name in configs[0] if all(name in config for config in configs)):
        values = [config[name] for config in configs]
        if all(value == values[0] for value in values):
            shared[name] = values[0]
        elif all(isinstance(value, dict) for value in values):
            shared[name] = shared_nested_config(values)
    return shared
