"""Finding a model's layers among keys: those that differ only in an index, such as `blocks/3/rms`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

# A whole part of a key, or the end of one as in Linen's `Dense_3`, but not the 90 of `p90` or the 9 of `p99.9`.
_INDEX = re.compile(r"(?:^|(?<=[/_])|(?<=[^0-9]\.))(?:0|[1-9][0-9]{0,8})(?=$|/|[._][^0-9])")


def find_layers(keys: Sequence[str]) -> dict[str, dict[int, str]]:
    """Each set of two or more keys that differ only in one index, as the key of each layer.

    A key with several indices goes with the one that varies most.

    >>> find_layers(["loss", "blocks/0/Dense_1/rms", "blocks/1/Dense_1/rms", "p90", "p99"])
    {'blocks/*/Dense_1/rms': {0: 'blocks/0/Dense_1/rms', 1: 'blocks/1/Dense_1/rms'}}
    """
    sizes = Counter(rest for key in keys for rest, _ in _splits(key))
    found: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for key in keys:
        if split := max(_splits(key), key=lambda split: sizes[split[0]], default=None):
            found[split[0]][split[1]] = key
    layers: dict[str, dict[int, str]] = {}
    for rest, own in found.items():
        if len(own) > 1 and (title := "*".join(rest)) not in layers and title not in keys:
            layers[title] = dict(sorted(own.items()))
    return layers


def _splits(key: str) -> Iterator[tuple[tuple[str, str], int]]:
    return (((key[: match.start()], key[match.end() :]), int(match[0])) for match in _INDEX.finditer(key))
