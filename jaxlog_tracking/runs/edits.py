"""`Edit`, a change to the name, tags and notes of a stored run, as `jaxlog edit` makes it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.runs import format as fmt


def check_tags(tags: Iterable[str] | None) -> list[str]:
    """A user's tags, without repeats. One str is one tag."""
    if tags is None:
        return []
    found = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str | Mapping) else [tags]
    if not all(isinstance(tag, str) for tag in found):
        raise JaxLogTypeError(f"tags takes a list of str, such as ['baseline'], and got {tags!r}.")
    if not all(str(tag).strip() for tag in found):
        raise JaxLogValueError("A tag cannot be empty.")
    return list(dict.fromkeys(map(str, found)))


@dataclass(frozen=True, kw_only=True)
class Edit:
    """What to change. Making the same edits again, in the same order, changes nothing more.

    Attributes:
        replica: The name of a replica's folder, if the edit is for that replica alone.
    """

    tag: Sequence[str] = ()
    untag: Sequence[str] = ()
    name: str | None = None
    notes: str | None = None
    replica: str = ""

    def to_bytes(self) -> bytes:
        return fmt.json_line(asdict(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**json.loads(data))

    def apply(self, dir: Path) -> None:
        """Change the `run.json` of the run in `dir`, or of each replica. Other fields stay, also unknown ones."""
        for folder in fmt.run_folders(dir):
            if self.replica in ("", folder.name) and not fmt.is_manifest_lost(folder):
                path = folder / fmt.MANIFEST_FILE
                fields = json.loads(path.read_bytes())
                if self.tag or self.untag:
                    tags = dict.fromkeys([*fields.get("tags", ()), *self.tag])
                    fields["tags"] = [tag for tag in tags if tag not in self.untag]
                if self.notes is not None:
                    fields["notes"] = self.notes
                if self.name is not None and (folder == dir or self.replica):
                    fields["name"] = self.name
                elif self.name is not None:
                    fields |= {"name": f"{self.name}-{fields['replica']}", "group": self.name}
                fmt.write_whole(path, fmt.manifest_text(fields))
