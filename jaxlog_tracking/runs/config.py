"""A run's config as plain JSON values.

`snapshot_config` converts what the user passed, such as a dataclass or an argparse namespace. The other functions
flatten, merge and compare the result. A *config field* is one named value in it, such as `optimizer.lr`.
"""

import argparse
import dataclasses
import enum
import json
import math
import re
from collections.abc import Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from jaxlog_tracking.errors import JaxLogTypeError

_MAX_ARRAY_SIZE = 100

Config: TypeAlias = dict[str, Any]  # JSON values


def snapshot_config(config: object) -> Config:
    """A deep copy that JSON can hold. Whatever JSON has no form for becomes text.

    >>> snapshot_config(argparse.Namespace(lr=np.float64(0.1), sizes=(8, 2), act=math.tanh))
    {'lr': 0.1, 'sizes': [8, 2], 'act': 'math.tanh'}
    """
    plain = _plain(config, ())
    if not isinstance(plain, dict):
        raise JaxLogTypeError(
            f"config takes a dict, a dataclass or an argparse namespace, and got {type(config).__name__}."
        )
    return plain


def flatten_config(config: Mapping[str, object], prefix: str = "") -> Config:
    """One level of keys, joined by dots.

    >>> flatten_config({"optimizer": {"lr": 0.1}})
    {'optimizer.lr': 0.1}
    """
    flat: Config = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def field_text(value: object) -> str:
    """A config field's value as people read it: a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def merge_config(config: Config, more: Config) -> Config:
    """A new config, in which nested dicts are merged and other values replaced.

    >>> merge_config({"model": {"depth": 2}}, {"model": {"size": 9}})
    {'model': {'depth': 2, 'size': 9}}
    """
    merged = config | more
    for key in config.keys() & more.keys():
        if isinstance(config[key], dict) and isinstance(more[key], dict):
            merged[key] = merge_config(config[key], more[key])
    return merged


def describe_changes(old: Mapping[str, object], new: Mapping[str, object]) -> str:
    """Each config field that differs, with its old and its new value; empty if none does."""
    before, after = flatten_config(old), flatten_config(new)
    return ", ".join(
        f"{key!r} from {before.get(key)!r} to {after.get(key)!r}"
        for key in before | after
        if before.get(key, ...) != after.get(key, ...)
    )


def _plain(value: object, parents: tuple[int, ...]) -> object:
    """The JSON form of any value. `parents` are the ids of the containers around it, to cut off cycles."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if id(value) in parents:
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, type):
        return value.__name__
    if (fields := _config_fields(value)) is not None:
        return {str(key): _plain(item, parents) for key, item in fields.items()}
    if isinstance(value, Set):
        return sorted((_plain(item, parents) for item in value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, bytes | range):
        return [_plain(_item(value, index), parents) for index in range(len(value))]
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return _plain_array(value, parents)
    if callable(value) and hasattr(value, "__name__"):
        return f"{getattr(value, '__module__', None) or type(value).__module__}.{value.__name__}"
    # An address would make every resumed run report a changed config.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def _config_fields(value: Any) -> Mapping[Any, object] | None:
    # The four methods identify the `ConfigDict` of ml_collections, which is not a `Mapping`.
    """The named values in an object that acts as a mapping or a record, or `None` for any other object."""
    if isinstance(value, Mapping) or all(
        hasattr(type(value), name) for name in ("keys", "__getitem__", "to_dict", "lock")
    ):
        return {key: _item(value, key) for key in value}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    # Named tuples, Pydantic and wandb.config.
    for method in ("_asdict", "to_dict", "model_dump", "as_dict"):
        if hasattr(type(value), method):
            return dict(getattr(value, method)())
    return None


def _item(container: Any, key: object) -> object:
    """`container[key]`, or `None` if that raises, as OmegaConf and ml_collections do for an unset option."""
    try:
        return container[key]
    except Exception:
        return None


def _plain_array(array: Any, parents: tuple[int, ...]) -> object:
    description = f"{array.dtype}{list(array.shape)}"
    if math.prod(array.shape) > _MAX_ARRAY_SIZE:
        return description
    try:
        values = np.asarray(array)
    except (TypeError, RuntimeError):  # A PRNG key, or an array that is deleted or on other hosts.
        return description
    return _plain((values.astype(float) if values.dtype.kind == "f" else values).tolist(), parents)
