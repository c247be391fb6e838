"""Decides which values of a tree are logged and under which keys, and checks those values.

It works in two stages. The first looks only at the tree's structure, so its result can be cached: `choose_for_log`
and `choose_for_write` return the `Site`s, or places in the tree, that the user's `Selection` keeps. The second runs
while JAX traces: `marked_values` reads the leaves at those sites and makes a `Marked` of each, which is what `pack`
takes. The checks of values and weights, and the conversion of host numbers, are at the end of the file.

A *bare* value is one outside any `Log`. A *label* is an integer from the user that a row shows in place of the
tracker's own count of steps.
"""

import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.media import Media
from jaxlog_tracking.order import UNKNOWN_TURN, Turn
from jaxlog_tracking.reducers.base import Reducer
from jaxlog_tracking.reducers.numerics import Array, in_device_memory
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.rows import as_globs, matches
from jaxlog_tracking.tree.keys import MAX_KEYS as MAX_KEYS
from jaxlog_tracking.tree.keys import ROOT_KEY, KeyClaims, column_key, join, split_axis
from jaxlog_tracking.tree.log import PyTree, Reduce, reducers_in
from jaxlog_tracking.tree.walk import Site, Survey, flatten, survey

Patterns: TypeAlias = str | Iterable[str] | None


def check_key_count(keys: int, latest: str) -> None:
    if keys > MAX_KEYS:
        raise JaxLogValueError(
            f"With {latest!r} there are at least {keys:,} keys, and the limit is {MAX_KEYS:,}. Leave some out "
            "with include or exclude, or use reduce='histogram' in place of a split over a long axis."
        )


@dataclass(frozen=True)
class Selection:
    """The keys that `include` and `exclude` keep, and what `rename` makes of them.

    Its methods take keys as they come from a tree. A glob matches a key of a row, or the key of the value that
    it comes from: `loss` covers `loss/max`.
    """

    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    renames: tuple[
        tuple[str, str], ...
    ] = ()  # (old, new); a longer `old` comes before one that it begins with
    prefix: str = ""  # what goes before the keys of a phase, such as "eval/"

    @classmethod
    def of(cls, include: Patterns, exclude: Patterns, rename: Mapping[str, str] | None = None) -> "Selection":
        """From the tracker's arguments of these names."""
        rename = {} if rename is None else rename
        if not isinstance(rename, Mapping) or not all(
            isinstance(a, str) and a.strip("/") and isinstance(b, str) for a, b in rename.items()
        ):
            raise JaxLogTypeError(
                f"rename takes a dict such as {{'opt_state/inner_state': 'opt'}}; got {rename!r}."
            )
        renames = sorted(((old.strip("/"), new.strip("/")) for old, new in rename.items()), reverse=True)
        return cls(
            None if include is None else as_globs(include, "include"),
            () if exclude is None else as_globs(exclude, "exclude"),
            tuple(renames),
        )

    def renamed(self, key: str) -> str:
        """The key after the first `rename` rule that matches its start."""
        for old, new in self.renames:
            if key == old or key.startswith(old + "/"):
                return column_key(join(new, key[len(old) + 1 :]) or ROOT_KEY)
        return key

    def with_prefix(self, key: str) -> str:
        """A renamed key with the phase's prefix. It is renamed again, since a rule may begin with that prefix."""
        return self.renamed(column_key(self.prefix + key)) if self.prefix else key

    @property
    def keeps_all(self) -> bool:
        return self.include is None and not self.exclude

    @property
    def packing(self) -> str:
        """A cache key for compiled code: two selections of one tracker with the same `packing` pack a tree alike.

        The prefix matters only if there are globs, which are matched against the key with its prefix.
        """
        return "" if self.keeps_all else self.prefix

    def _matches(self, globs: Sequence[str], *keys: str) -> bool:
        return bool(globs) and any(matches(self.with_prefix(self.renamed(key)), globs) for key in keys)

    def excludes(self, *keys: str) -> bool:
        return self._matches(self.exclude, *keys)

    def keeps(self, *keys: str) -> bool:
        """Whether `include` matches any of these names for one value, and `exclude` none."""
        return (self.include is None or self._matches(self.include, *keys)) and not self.excludes(*keys)

    def may_keep(self, key: str, reduce: Reduce, split: int | None) -> bool:
        """False if none of a value's keys can be kept. The keys of a split depend on a shape, not yet known here."""
        if split is None and host_can_reduce(
            reduce
        ):  # Any other reducer may finish to a dict, with keys below.
            return any(self.keeps(key, column_key(key, reduce, reducer)) for reducer in reducers_in(reduce))
        if any(f"{old}/".startswith((f"{key}/", f"{self.prefix}{key}/")) for old, _ in self.renames):
            return True
        if self.excludes(key) or self._matches([g for g in self.exclude if g.endswith("*")], key + "/"):
            return False
        return self.keeps(key) or any(self._may_match_below(glob, key) for glob in self.include or ())

    def _may_match_below(self, glob: str, key: str) -> bool:
        """Whether the glob might match some key that begins with `key/`."""
        below, literal = self.with_prefix(self.renamed(key)) + "/", re.split(r"[*?\[]", glob)[0]
        return literal.startswith(below) or (literal != glob and below.startswith(literal))

    def columns(
        self, key: str, reduce: Reduce, reducer: Reducer, size: int | None
    ) -> Iterator[tuple[int, str]]:
        """The kept keys that one reducer gives a value, as `(index in the split, key)`. Without a split it is 0."""
        if size is not None and self.keeps_all:
            check_key_count(size, key)
        for index in [None] if size is None else range(size):
            column = column_key(key, reduce, reducer, index)
            may_have_parts = (
                not reducer.batched and not self.excludes(key) and self.may_keep(column, reducer, None)
            )
            if self.keeps_all or self.keeps(key, column) or may_have_parts:
                yield index or 0, column


@dataclass(frozen=True)
class Chosen:
    """The sites in a tree that a call logs, and that of the step label, if there is one."""

    sites: tuple[Site, ...]
    label: Site | None = None
    overlooked: tuple[str, ...] = ()  # the keys of scalars beside a `Log`: not logged, and perhaps by mistake

    @property
    def all_sites(self) -> tuple[Site, ...]:
        return self.sites if self.label is None else (*self.sites, self.label)


def choose_for_log(
    tree: PyTree, leaves: Sequence[object], selection: Selection, step_key: str | None
) -> Chosen:
    """The values in `Log` nodes or, if there are none, the scalars of a dict."""
    found = survey(tree)
    if found.has_log:
        label = find_label(found, step_key, selection)
        beside = [s for s in found.bare if s.only_dicts_above and s.depth == 1 and s is not label]
        overlooked = (
            s.key for s in kept(beside, selection) if not s.composite and _is_scalar(s.value(leaves))
        )
        return Chosen(kept(found.logged, selection), label, tuple(overlooked))
    roots = tree if type(tree) is tuple else (tree,)
    sites = kept(found.bare, selection)
    if not any(isinstance(root, dict) for root in roots) or not all(
        s.only_dicts_above and s.depth for s in sites
    ):
        raise JaxLogTypeError(
            f"There is no Log in this {type(tree).__name__}, and it is not a dict of scalars. Wrap what you want "
            "to log: tracker.log({'loss': Log(loss)}), or keep Log(loss) in a field of your train state."
        )
    return Chosen(sites, find_label(found, step_key, selection))


def choose_for_write(tree: PyTree, selection: Selection) -> Chosen:
    """What `tracker.write` takes: every value. Those outside a `Log` get the reducer "last"."""
    found = survey(tree)
    return Chosen(kept([*(replace(site, reduce="last") for site in found.bare), *found.logged], selection))


def without_media(tree: PyTree, selection: Selection) -> tuple[Any, dict[str, tuple[str, Media]], KeyClaims]:
    """Take the images, texts and other media out of a tree, as they are saved without being packed.

    Returns:
        The tree with `None` in their places; `{key: (key before renaming, value)}` for those that the selection
            keeps; and the claims on those keys, against which the keys of the numbers are checked.
    """
    tree, leaves, treedef = flatten(tree)
    media: dict[str, tuple[str, Media]] = {}
    claims = KeyClaims()
    if not any(isinstance(leaf, Media) for leaf in leaves):
        return tree, media, claims
    numbers = list(leaves)
    for site in survey(tree).bare:
        if site.composite is None and isinstance(value := site.value(leaves), Media):
            numbers[site.positions.start] = None
            if selection.keeps(column_key(site.key)):
                claims.claim(key := selection.renamed(column_key(site.key)), site.path)
                media[key] = column_key(site.key), value
    return jax.tree.unflatten(treedef, numbers), media, claims


def kept(sites: Sequence[Site], selection: Selection) -> tuple[Site, ...]:
    """The sites that may give a key which the selection keeps."""

    def is_kept(site: Site) -> bool:
        if site.value_key is not None:
            return selection.keeps(site.value_key, column_key(site.key))
        return selection.may_keep(site.key, site.reduce, site.split)

    return tuple(filter(is_kept, sites))


def is_step_key(key: str, step_key: str | None, selection: Selection) -> bool:
    """Whether `key`, once renamed, is the one that the user has named as `step_key`."""
    return step_key in (selection.renamed(key), selection.renamed(column_key(key)))


def find_label(found: Survey, step_key: str | None, selection: Selection) -> Site | None:
    """The site of the value that labels the rows, if the tree has one."""
    if step_key is None:
        return None
    return next(
        (site for site in (*found.logged, *found.bare) if is_step_key(site.key, step_key, selection)), None
    )


def check_site_count(sites: Sequence[Site]) -> None:
    """Refuses a huge tree before anything is traced. Splits are counted later, when shapes are known."""
    if certain := [site for site in sites if site.split is None]:
        check_key_count(len(certain), certain[-1].key)


def _is_scalar(leaf: object) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return not leaf.shape and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return isinstance(leaf, int | float)


class Write(NamedTuple):
    """One `tracker.write` that was traced inside a compiled step."""

    number: int  # tells the writes apart, and rises in the order in which they were traced
    replica: int | None  # its `replica=` argument
    has_bare_values: bool  # whether it was given values outside any `Log`


class WritePart(NamedTuple):
    """Says that a value belongs to a write, and so goes into that write's row and not into the step's window."""

    write: Write
    # One of the values to write, the `step=` argument, or the number of the tracker that was called.
    role: Literal["value", "label", "tracker"]


@dataclass(frozen=True)
class Marked:
    """A value that is to be logged, with its key and options.

    `value` is an array or a number. If it has been reduced already, it is a dict with a `Partial` for each kind of
    state that its reducers need, and if `split` is set, their last axis runs over the indices of the split. `path`
    says where it came from, for error messages.
    """

    key: str
    path: str
    value: Any
    reduce: Reduce = "mean"
    weight: Any = None
    split: int | None = None
    shared: bool = False  # whether one device scalar may stand for all replicas
    # If `value` holds many keys along its last axis, as in a `PackedLog` or a `LogBundle`: the kept ones.
    parts: tuple[Site, ...] = ()
    # A counter that changes when the value is computed anew. If neither has changed since the previous call, the
    # value is stale, and is not counted again.
    stamp: jax.Array | None = None
    turn: Turn = UNKNOWN_TURN  # when the program computed it
    part_of: WritePart | None = None

    @property
    def operands(self) -> tuple[Any, Any, Any]:
        """Its attributes that may hold arrays, as a pytree that can be passed through a JAX transformation."""
        return self.value, self.weight, self.stamp

    def with_operands(self, operands: tuple[Any, Any, Any]) -> "Marked":
        value, weight, stamp = operands
        return replace(self, value=value, weight=weight, stamp=stamp)

    @property
    def needs_device(self) -> bool:
        """Whether it is reduced on the device, even if the value or the weight is on the host."""
        return (
            isinstance(self.value, jax.Array)
            or isinstance(self.weight, jax.Array)
            or not host_can_reduce(self.reduce)
        )


def host_can_reduce(reduce: Reduce) -> bool:
    """Whether NumPy can do the reducing. Only the reducers that are `batched` work on NumPy arrays."""
    return all(reducer.batched and not reducer.per_call for reducer in reducers_in(reduce))


def marked_at(site: Site, leaves: Sequence[object], replicas: Replicas = NO_REPLICAS) -> Marked:
    """While tracing: the value at a site."""
    if (partial := site.partial_in(leaves, len(replicas))) is not None:
        states = {partial.reducer.state.name: partial}
        return Marked(site.key, site.path, states, site.reduce, split=site.split, turn=site.turn)
    value, weight = site.value(leaves), site.weight_in(leaves)
    if site.bare and len(shape_of(value)) > len(replicas):
        raise JaxLogTypeError(
            f"{site.key!r} has shape {value.shape}, and outside a Log only scalars are logged. Wrap it: Log(x) "
            "for its mean, Log(x, split=0) for a key per index, or Log(x, 'histogram')."
        )
    return Marked(
        site.key,
        site.path,
        value,
        site.reduce,
        weight,
        site.split,
        shared=site.bare and reducers_in(site.reduce)[0].latest_step_only,
        turn=site.turn,
    )


def marked_values(
    sites: Sequence[Site], leaves: Sequence[Any], replicas: Replicas = NO_REPLICAS
) -> list[Marked]:
    """While tracing: the values at the sites.

    Sites that are indices into one array become a single `Marked`, which compiles far faster than one for each.
    """
    values = []
    for _, group in itertools.groupby(
        sites, lambda site: (site.positions.start, site.part is None, id(site.bundled))
    ):
        first, *_ = parts = tuple(group)
        if first.part is None or not (first.bundled or shape_of(leaves[first.positions.start])):
            values += [marked_at(site, leaves, replicas) for site in parts]
            continue
        whole = marked_at(replace(first, part=None, split=-1), leaves, replicas)
        stamp = first.stamp_in(leaves)
        has_stamp = all(isinstance(x, jax.Array) for x in (stamp, leaves[first.positions.start]))
        values.append(replace(whole, parts=parts, stamp=stamp if has_stamp else None))
    return values


def label_at(site: Site | None, leaves: Sequence[object]) -> Marked | None:
    """While tracing: a step label, which has no weight, and may be one number for all replicas."""
    if site is None:
        return None
    return replace(marked_at(replace(site, bare=False, weight=None, stamp=None), leaves), shared=True)


@dataclass(frozen=True)
class HostNumber:
    """A placeholder for a Python or NumPy number, which never goes to the device.

    The number differs from call to call, so each call keeps it on the host, at `index` in its `host_values`.
    """

    index: int
    dtype: np.dtype
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class HostArray:
    """NumPy data that is packed on the host. `data` has an extra leading axis, of size 1 or one per replica."""

    data: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape[1:])


def host_array(value: object) -> np.ndarray:
    """A copy, since the caller may change the original before it is read."""
    return np.array(as_float(value) if isinstance(value, int) and abs(value) >= 2**63 else value)


def as_float(number: int) -> float:
    """`float(number)`, which is infinite where that would raise."""
    return float(number) if abs(number) <= sys.float_info.max else math.inf if number > 0 else -math.inf


def shape_of(value: object) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def checked(marked: Marked) -> Marked:
    """The value in device memory, with `split` made non-negative. Raises if value, weight and split do not fit."""
    if isinstance(marked.value, dict):
        return marked
    check_real(marked.value, repr(marked.key))
    marked = replace(marked, value=in_device_memory(marked.value), weight=in_device_memory(marked.weight))
    shape = shape_of(marked.value)
    if marked.weight is not None:
        check_real(marked.weight, f"The weight of {marked.key!r}")
        _check_broadcasts(marked.key, shape_of(marked.weight), shape)
    return (
        marked if marked.split is None else replace(marked, split=split_axis(marked.key, marked.split, shape))
    )


def _check_broadcasts(key: str, weight: tuple[int, ...], value: tuple[int, ...]) -> None:
    if weight and (
        len(weight) != len(value) or any(w not in (1, v) for w, v in zip(weight, value, strict=True))
    ):
        raise JaxLogValueError(
            f"The weight of {key!r} has shape {weight}, which does not broadcast against the value's shape "
            f"{value}. A weight is a scalar, or has the value's rank with each axis of the same size or 1; "
            "add missing axes with weight[:, None]."
        )


def check_real(value: object, subject: str) -> None:
    """Raise unless the value is a real number or an array of them. `subject` begins the error message."""
    if isinstance(value, int | float):
        return
    if isinstance(value, jax.Array | np.ndarray | np.generic | HostNumber | HostArray):
        dtype = value.dtype
        if _is_real(dtype):
            if isinstance(value, np.ma.MaskedArray):
                raise JaxLogTypeError(f"{subject} is a masked array. Log its data with weight=~mask.")
            return
        what = f"an array of dtype {dtype}"
    else:
        dtype = np.dtype(type(value) if isinstance(value, complex | str | bytes) else object)
        what = f"of type {type(value).__name__}"
    raise JaxLogTypeError(
        f"{subject} is {what}, and only real numbers can be aggregated. {_way_out(value, dtype)}"
    )


def _is_real(dtype: Any) -> bool:
    if isinstance(dtype, np.dtype) and dtype.kind != "V":
        return dtype.kind in "fiub"
    return bool(jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer))


def _way_out(value: object, dtype: Any) -> str:
    """Advice on what to do with a value that cannot be logged."""
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return "It is a PRNG key: keep it outside the Log."
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return "It is complex: log jnp.abs(x), or x.real and x.imag."
    if dtype.kind in "US":
        return "For a string, use tracker.write({name: Text(string)})."
    if isinstance(value, Media):
        return "Pass it to tracker.write, outside any Log."
    return "Convert it to an array, teach the tracker its type with register_value, or leave it out with exclude."


def for_device(value: object, key: str) -> Array:
    """A host value in a form that JAX takes without wrapping around or overflowing.

    It has 32 bits unless x64 is on. So does a NumPy array that has to follow its weight to the device.
    """
    if isinstance(value, jax.Array):
        return value
    array = host_array(value)
    narrow = jax.dtypes.canonicalize_dtype(np.float64 if array.dtype == np.longdouble else array.dtype)
    if narrow == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrowed = array.astype(narrow)
    if np.any(np.isinf(narrowed) & np.isfinite(array) if narrow.kind == "f" else narrowed != array):
        raise JaxLogValueError(
            f"{key!r} has host numbers that do not fit in {narrow}, and they have to go to the device. That is so in "
            "compiled code, beside a value or weight on the device, and for reducers such as 'norm', 'max_abs' and "
            "your own. Convert integers to floats, scale the numbers down, or turn on jax_enable_x64."
        )
    return narrowed


def as_jax_array(value: object, key: str) -> jax.Array:
    if isinstance(value, int) and abs(value) > np.iinfo(jnp.result_type(int)).max:
        value = as_float(value)  # too large for JAX's integers, as a number of FLOPs may be
    return jnp.asarray(for_device(value, key))
