"""The names in `.live/`, the folder that a run at a URL has beside its ordinary files while it is live or killed.

- `<number>-<writer>` is a patch (`journal.py`). The patches from 0 on form a chain, which readers apply in order.
- `claims/<generation>` holds the id of a writer. Only one writer can create a claim, and the greatest one counts.
- `edit-<time>-<token>` is a change by `jaxlog edit` (`edits.py`) that `run.json` may not have yet.

A writer's id begins with its generation, so the ids of later writers sort after those of earlier ones.
"""

import os
import re
import secrets
import time
from collections.abc import Iterable
from pathlib import Path

from jaxlog_tracking.runs import format as fmt

LIVE_DIR = ".live"
CLAIMS_DIR = f"{LIVE_DIR}/claims"
# Format 2 has one claim under this name, which each writer replaces.
FORMAT_2_CLAIM = f"{LIVE_DIR}/writer"

_PATCH = re.compile(r"\.live/([0-9]+)-([0-9]+-[0-9a-f]+)")
_CLAIM = re.compile(r"\.live/claims/[0-9]+")
_EDIT = re.compile(r"\.live/edit-[0-9]+-[0-9a-f]+")


def new_writer(generation: int) -> str:
    return f"{generation:06}-{secrets.token_hex(4)}"


def patch_name(number: int, writer: str) -> str:
    return f"{LIVE_DIR}/{number:08}-{writer}"


def claim_name(writer: str) -> str:
    return f"{CLAIMS_DIR}/{writer.partition('-')[0]}"


def new_edit_name() -> str:
    return f"{LIVE_DIR}/edit-{time.time_ns():020}-{secrets.token_hex(4)}"


def patches_among(names: Iterable[str]) -> list[str]:
    return sorted(filter(_PATCH.fullmatch, names))


def claims_among(names: Iterable[str]) -> list[str]:
    return sorted(filter(_CLAIM.fullmatch, names))


def edits_among(names: Iterable[str]) -> list[str]:
    return sorted(filter(_EDIT.fullmatch, names))


def generation_of(name: str) -> int:
    """The generation in the name of a patch or a claim."""
    return int(name.split("-")[1] if _PATCH.fullmatch(name) else name.rpartition("/")[2])


def chain_among(names: Iterable[str]) -> tuple[list[str], bool]:
    """The patches to apply, in order, and whether there is a gap between those and later ones.

    An earlier writer may have added a patch after it was replaced, or failed to remove one. Such a patch has an older
    id than the one before it, and is left out.

    >>> chain_among([patch_name(0, "1-a"), patch_name(1, "0-a"), patch_name(2, "1-a")])
    (['.live/00000000-1-a'], True)
    """
    found = {int(match[1]): match for name in sorted(names) if (match := _PATCH.fullmatch(name))}
    chain: list[str] = []
    writer = ""
    while (match := found.get(len(chain))) and match[2] >= writer:
        chain.append(match[0])
        writer = match[2]
    return chain, any(number > len(chain) and match[2] >= writer for number, match in found.items())


def url_of_folder(path: Path) -> str | None:
    """A `file://` URL for a run, a replica or a table whose files on disk are not all of it; otherwise `None`.

    That is the case for a live or killed run on a mounted bucket, and for a copy of one.
    """
    top = fmt.tracker_dir(path)
    if not os.path.isdir(top / LIVE_DIR):
        return None
    names = [f"{LIVE_DIR}/{name}" for name in os.listdir(top / LIVE_DIR)]
    return (
        f"file://{Path(os.path.abspath(path)).as_posix()}"
        if patches_among(names) or edits_among(names)
        else None
    )
