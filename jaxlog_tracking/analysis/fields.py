"""Telling runs apart by their configs: which fields differ, which runs agree in them, and how values are ordered.

A field is an entry of a flat config, such as `optimizer.lr`, or an item of a list in it, such as `sizes.0`.
"""

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxlog_tracking.errors import JaxLogKeyError, suggest
from jaxlog_tracking.runs.config import Config, field_text, flatten_config

Rank: TypeAlias = tuple[int, float, str]
MISSING = object()


def fields_of(config: Config) -> Config:
    """The config, flat, and with each number that was a float32 as it was written.

    >>> fields_of({"opt": {"lr": float(np.float32(0.003))}, "third": 1 / 3, "eps": 2**-20})
    {'opt.lr': 0.003, 'third': 0.3333333333333333, 'eps': 9.5367431640625e-07}
    """
    return {field: _with_floats(value, _as_written) for field, value in flatten_config(config).items()}


def _with_floats(value: object, change: Callable[[float], float]) -> object:
    if isinstance(value, list):
        return [_with_floats(item, change) for item in value]
    if isinstance(value, dict):
        return {name: _with_floats(item, change) for name, item in value.items()}
    return change(value) if isinstance(value, float) else value


def _as_written(value: float) -> float:
    short = _shortened(value)
    is_widened = short != value and float(np.float32(value)) == value and abs(math.frexp(value)[0]) != 0.5
    return short if is_widened else value


@functools.lru_cache(maxsize=4096)
def _shortened(value: float) -> float:
    """For a number with more digits than anyone types, the shortest one that is the same in float32.

    So a rate from `np.logspace` equals its float32. Large numbers, such as times, and those next to a round one, such
    as 1 - 2**-30, are told apart by their last digits, and stay as they are.
    """
    if not 1e-30 < abs(value) < 1e6 or float(f"{value:.11g}") == value:
        return value
    short = float(str(np.float32(value)))
    return value if short == float(np.float32(value)) else short


def value_of(config: Mapping[str, object], field: str) -> Any:
    """The field's value, or `MISSING`.

    >>> value_of({"sizes": [64, 32]}, "sizes[1]"), value_of({"layers": [{"width": 8}]}, "layers.0.width")
    (32, 8)
    """
    if field in config:
        return config[field]
    for index in re.finditer(r"\.([0-9]+)(?=$|[.[])|\[([0-9]+)\]", field):
        items, at = config.get(field[: index.start()]), int(index[1] or index[2])
        if isinstance(items, list) and at < len(items):
            return value_of(flatten_config({"": items[at]}), field[index.end() :])
    return MISSING


def rank(config: Mapping[str, object], field: str) -> Rank:
    return rank_of(value_of(config, field))


def rank_of(value: object) -> Rank:
    """Equal for equal values. It orders numbers by size, then texts, then the rest, and a missing field last.

    >>> rank_of(1) == rank_of(1.0) < rank_of("1") < rank_of(MISSING)
    True
    """
    if value is MISSING:
        return 3, 0, ""
    value = _with_floats(value, _shortened)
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


def find_fields(names: Iterable[str], configs: Sequence[Config], others: Iterable[str] = ()) -> list[str]:
    """The fields that a user means by `lr`, or by its column's name `config/lr`. An error may suggest `others`."""

    def find(name: str) -> str:
        for field in (name, name.removeprefix("config/")):
            if any(value_of(config, field) is not MISSING for config in configs):
                return field
        fields = all_fields(configs)
        nested = [field for field in fields if field.endswith(f".{name}")]
        hint = f" Did you mean {nested[0]!r}?" if nested else suggest(name, [*fields, *others])
        raise JaxLogKeyError(f"No run has the config field {name!r}.{hint}")

    return list(map(find, names))


def is_seed(field: str) -> bool:
    """Whether the field names a seed. One that counts seeds, or the random steps before training, is a setting.

    >>> [is_seed(field) for field in ("env.seed", "seed_id", "rng_key", "num_seeds", "seed_steps")]
    [True, True, True, False, False]
    """
    name = field.lower()
    is_count = re.search(r"(^|[._])(n_|num_?)seed|seed_?(step|frame|episode|sample)s", name)
    return not is_count and re.search(r"seed|(^|[._])(p?rng|replica)(_?key)?$", name) is not None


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
    values = ((field, value_of(config, field)) for field in fields)
    return ", ".join(f"no {field}" if x is MISSING else f"{field}={_exact(x)}" for field, x in values)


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
