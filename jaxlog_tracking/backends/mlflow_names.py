"""Names that MLflow accepts, for keys that may hold anything.

A name that had to change ends in a hash of its key. So two keys never share a name, and a resumed run finds
the same names without keeping a table of them.
"""

import functools
import hashlib
import re

_MAX_KEY = 250
_MAX_FOLDER = 100
_HASHED = re.compile(r"__[0-9a-f]{10}\Z")


@functools.lru_cache(maxsize=2**16)
def legal_key(key: str) -> str:
    """The name of a metric or a param.

    >>> legal_key("eval/loss"), legal_key("top[5]")
    ('eval/loss', 'top_5___e910a5e54a')
    """
    # MLflow allows the colon, but not on Windows.
    parts = re.sub(r"[^\w./\- ]", "_", key).split("/")
    name = "/".join(re.sub(r"\A(\.\.|\.?\Z)", "_", part) for part in parts)
    return _marked(name, key, _MAX_KEY)


def artifact_folder(key: str) -> str:
    """One path component that every file system takes."""
    return _marked(re.sub(r"[^a-z0-9_-]", "_", key.lower()) or "_", key, _MAX_FOLDER)


def _marked(name: str, key: str, limit: int) -> str:
    if name == key and len(key) <= limit and not _HASHED.search(key):
        return key
    digest = hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest()[:10]
    return f"{name[: limit - 12]}__{digest}"
