"""`jaxlog edit`: changing the name, tags and notes of stored runs."""

import contextlib
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from jaxlog_tracking.cli.command import Command
from jaxlog_tracking.errors import JaxLogOSError, JaxLogRuntimeError, JaxLogValueError, RunExistsError, listed
from jaxlog_tracking.plain_text import printable
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs import remote
from jaxlog_tracking.runs.edits import Edit, check_tags
from jaxlog_tracking.runs.lock import FolderLock
from jaxlog_tracking.runs.origin import without_login
from jaxlog_tracking.runs.reader import explaining_os_errors, folder_of, run_paths


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, a folder of replicas, or a URL")
    parser.add_argument("--tag", action="append", default=[], metavar="T", help="add a tag; may be repeated")
    parser.add_argument(
        "--untag", action="append", default=[], metavar="T", help="remove a tag; may be repeated"
    )
    parser.add_argument("--name", metavar="N", help="the new name; the folder stays where it is")
    parser.add_argument("--notes", metavar="TEXT", help="replace the notes; '' removes them")


def _run(args: Namespace) -> int:
    edit = Edit(tag=check_tags(args.tag), untag=args.untag, name=args.name, notes=args.notes)
    if not edit.tag and not edit.untag and edit.name is None and edit.notes is None:
        raise JaxLogValueError("Say what to change, with --tag, --untag, --name or --notes.")
    if both := sorted({*edit.tag} & {*edit.untag}):
        raise JaxLogValueError(f"{listed(both)} cannot be both added and removed.")
    if edit.name is not None and (len(args.runs) > 1 or not edit.name.strip()):
        raise JaxLogValueError("--name takes a name that is not empty, for one run at a time.")
    # All are checked first, so that one that is refused leaves the others as they were.
    for run, folders in [(run, _editable_folders(run)) for run in args.runs]:
        if url := remote.url_of(run):
            remote.send_edit(url, edit)
            folders = run_paths(url)
        else:
            _edit_on_disk(_folder(run), edit)
        _report(without_login(run), folders)
    return 0


def _folder(run: str) -> Path:
    path = Path(run).expanduser()
    return path.parent if path.is_file() else path


def _editable_folders(run: str) -> list[Path]:
    with explaining_os_errors(run):
        found = [folder_of(path) for path in run_paths(run)]
        folders = [folder for folder in found if folder is not None and not fmt.is_manifest_lost(folder)]
        if len(folders) < len(found):
            raise JaxLogValueError(
                f"{without_login(run)} has no readable {fmt.MANIFEST_FILE}, in which a name, tags and notes are kept."
            )
        for folder in folders:
            fmt.read_manifest(folder)
        if not remote.url_of(run):
            with _refusing_live_run(run):
                FolderLock(_folder(run)).check()
    return folders


def _edit_on_disk(dir: Path, edit: Edit) -> None:
    with _refusing_live_run(dir), contextlib.ExitStack() as stack:
        (lock := FolderLock(dir)).acquire()
        stack.callback(lock.release)
        edit.apply(dir)


@contextlib.contextmanager
def _refusing_live_run(run: object) -> Iterator[None]:
    try:
        yield
    except RunExistsError:
        raise JaxLogRuntimeError(
            f"A tracker or a sync is using {run}. Edit it once that has ended."
        ) from None
    except OSError as error:
        raise JaxLogOSError(f"Cannot edit {run}: {error.strerror}.") from error


def _report(run: str, folders: list[Path]) -> None:
    """Say what the run has now, and which mirrors do not have that yet."""
    manifests = [fmt.read_manifest(folder) for folder in folders]
    first = manifests[0]
    name = first.group if len(manifests) > 1 else first.name
    notes = f"notes {first.notes!r:.60}" if first.notes else "no notes"
    print(printable(f"{run}: name {name!r}, tags {first.tags}, {notes}"))
    for backend in "wandb", "mlflow":
        if any(backend in each.backends and not each.is_described_to(backend) for each in manifests):
            print(printable(f"  To pass that on: {shlex.join(['jaxlog', 'sync', run, '--to', backend])}"))


COMMAND = Command(
    name="edit",
    summary="Change the name, tags or notes of runs, and nothing else.",
    examples=[
        'jaxlog edit runs/first --tag baseline --notes "ran out of memory"',
        "jaxlog edit runs/lr* --untag todo",
    ],
    add_arguments=_add_arguments,
    run=_run,
)
