"""`Runs.show`: the live page inside a notebook.

Its server is a process of its own, so that it takes no time from a training in the notebook's. That process runs this
module, and ends when its input closes, as it does with the notebook's kernel.
"""

import atexit
import functools
import html
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxlog_tracking.errors import JaxLogError, JaxLogRuntimeError, import_extra, listed, warn
from jaxlog_tracking.runs.origin import without_login
from jaxlog_tracking.runs.remote import downloaded_from


@dataclass(frozen=True)
class Shown:
    """A live page, which a notebook shows in a frame. `url` opens it in a tab."""

    url: str

    def _repr_html_(self) -> str:
        url = html.escape(self.url)
        return (
            f'<iframe src="{url}" title="Runs" style="width: 100%; height: 800px; border: 0"></iframe>'
            f'<a href="{url}" target="_blank" rel="noreferrer">Open in a tab</a>'
        )


def show(paths: Sequence[str | os.PathLike[str]], step_names: Sequence[str] = ()) -> Shown:
    """The page of the runs at these paths. The same runs get the same server again."""
    import_extra("waitress", "serve")
    # The server's process may lack the kernel's credentials, so it gets the copies and not their URLs.
    if urls := [without_login(url) for path in paths if (url := downloaded_from(Path(path)))]:
        warn(
            f"The page shows {listed(urls, 3, str)} as last downloaded, and gets no new rows until you read the runs "
            "again. To follow runs at a URL, use jaxlog serve."
        )
    order = json.dumps([[os.path.abspath(path) for path in paths], list(step_names)])
    if (started := _start(order))[0].poll() is not None:
        _start.cache_clear()
        started = _start(order)
    return started[1]


@functools.cache
def _start(order: str) -> tuple[subprocess.Popen[str], Shown]:
    pipe = subprocess.PIPE
    process = subprocess.Popen([sys.executable, "-m", __name__], stdin=pipe, stdout=pipe, text=True)
    atexit.register(_stop, process)
    assert process.stdin
    assert process.stdout
    print(order, file=process.stdin, flush=True)
    if not (line := process.stdout.readline().strip()).startswith("http://"):
        raise JaxLogRuntimeError(f"The page's server did not start. {line}")
    return process, Shown(line)


def _stop(process: subprocess.Popen[str]) -> None:
    with process:
        process.terminate()


def _serve() -> None:
    from jaxlog_tracking.views.page.catalog import Options
    from jaxlog_tracking.views.page.server import ROWS_BYTES, Server
    from jaxlog_tracking.views.page.watch import Watch

    # Interrupting a cell signals all of the kernel's children.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    paths, step_names = json.loads(sys.stdin.readline())
    try:
        server = Server(Watch(paths, step_names, room=ROWS_BYTES), Options("Runs"))
    except JaxLogError as error:
        print(error)
        return
    print(server.url, flush=True)
    threading.Thread(target=server.run, daemon=True).start()
    sys.stdin.read()


if __name__ == "__main__":
    _serve()
