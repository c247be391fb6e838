"""Which of a tree's values a call logs, and the entries that they make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.buffers.entries import Entry, shape_of
from jaxlog_tracking.buffers.selection import Selection, check_key_count
from jaxlog_tracking.buffers.summary import partial_in_summary
from jaxlog_tracking.errors import JaxLogTypeError
from jaxlog_tracking.tree.keys import column_key
from jaxlog_tracking.tree.sites import Site, Survey, survey


@dataclass(frozen=True)
class Choice:
    sites: tuple[Site, ...]
    label: Site | None = None
    overlooked: tuple[str, ...] = ()  # bare scalars that the user may well have meant to log


def choose_for_log(tree: Any, leaves: Sequence[Any], selection: Selection, step_key: str | None) -> Choice:
    found = survey(tree)
    if found.has_log:
        label = find_label(found, step_key)
        beside = [s for s in found.bare if s.only_dicts_above and s.depth == 1 and s is not label]
        overlooked = (
            s.key for s in kept(beside, selection) if not s.composite and _is_scalar(s.value(leaves))
        )
        return Choice(kept(found.logged, selection), label, tuple(overlooked))
    roots = tree if type(tree) is tuple else (tree,)
    sites = kept(found.bare, selection)
    if not any(isinstance(root, dict) for root in roots) or not all(
        s.only_dicts_above and s.depth for s in sites
    ):
        raise JaxLogTypeError(
            f"There is no Log in this {type(tree).__name__}, and it is not a dict of scalars. Wrap what you want "
            "to log: tracker.log({'loss': Log(loss)}), or keep Log(loss) in a field of your train state."
        )
    return Choice(sites, find_label(found, step_key))


def choose_for_write(tree: Any, selection: Selection) -> Choice:
    found = survey(tree)
    return Choice(kept([*(replace(site, reduce="last") for site in found.bare), *found.logged], selection))


def kept(sites: Sequence[Site], selection: Selection) -> tuple[Site, ...]:
    return tuple(site for site in sites if selection.may_keep(site.key, site.reduce, site.split))


def is_step_key(key: str, step_key: str | None) -> bool:
    return step_key in (key, column_key(key, "last", "last"))


def find_label(found: Survey, step_key: str | None) -> Site | None:
    if step_key is None:
        return None
    return next((site for site in (*found.logged, *found.bare) if is_step_key(site.key, step_key)), None)


def check_site_count(sites: Sequence[Site]) -> None:
    """Refuses a huge tree before anything is traced. Splits are counted later, when shapes are known."""
    if certain := [site for site in sites if site.split is None]:
        check_key_count(len(certain), certain[-1].key)


def _is_scalar(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return not leaf.shape and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return isinstance(leaf, int | float)


def label_of(site: Site | None, leaves: Sequence[Any]) -> Entry | None:
    """While tracing: the entry for a label, which has no weight, and may be one number for all replicas."""
    if site is None:
        return None
    return replace(entry_of(replace(site, bare=False, weight=None), leaves), shared=True)


def entry_of(site: Site, leaves: Sequence[Any], replicas: int | None = None) -> Entry:
    """While tracing: the entry for a site."""
    weight = site.weight_in(leaves)
    if site.summary is not None:
        position, format = site.summary
        reducer = str(site.reduce)
        partial = partial_in_summary(site.key, reducer, leaves[position], weight, format)
        return Entry(site.key, site.path, {reducer: partial}, reducer)
    value = site.value(leaves)
    if site.bare and len(shape_of(value)) > (replicas is not None):
        raise JaxLogTypeError(
            f"{site.key!r} has shape {value.shape}, and outside a Log only scalars are logged. Wrap it: Log(x) "
            "for its mean, Log(x, split=0) for a key per index, or Log(x, 'histogram')."
        )
    return Entry(
        site.key,
        site.path,
        value,
        site.reduce,
        weight,
        site.split,
        shared=site.bare and site.reduce == "last",
    )
