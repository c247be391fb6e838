"""The server of `jaxlog serve`: a WSGI application that sends the page and answers its questions, run by Waitress.

It writes nothing, and no request names a file. Others on the same machine can reach loopback too, so every request
needs the token. A foreign `Host` is refused, since a web page can point a name of its own at this address.
"""

import ipaddress
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qs, urlsplit
from wsgiref.types import StartResponse, WSGIEnvironment

from jaxlog_tracking.errors import (
    JaxLogError,
    JaxLogOSError,
    RunNotFoundError,
    import_extra,
)
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.views.page.answers import Answers
from jaxlog_tracking.views.page.catalog import Cataloguer, Options, silent_minutes
from jaxlog_tracking.views.page.document import document
from jaxlog_tracking.views.page.packets import pack
from jaxlog_tracking.views.page.watch import Watch, noting

LOOPBACK = "127.0.0.1"
ROWS_BYTES = 1 << 30
_HEADERS = [
    ("Cache-Control", "no-store"),
    ("Referrer-Policy", "no-referrer"),
    ("X-Content-Type-Options", "nosniff"),
]


class Application:
    """The live page of the runs of a `Watch`. Runs are looked at only while a page asks."""

    def __init__(self, watch: Watch, options: Options, host: str = LOOPBACK) -> None:
        self.token = secrets.token_urlsafe(24)
        self._watch, self._options, self._cataloguer = watch, options, Cataloguer(options)
        self._questions = Answers(watch, options).questions | {"catalog": self._catalog}
        self._host_names = {"localhost", host.lower()}
        self._is_exposed = not is_loopback(host)
        if self._is_exposed:
            self._host_names.add(socket.gethostname().lower())
        # One question at a time: they share the runs, and Python would run only one at a time anyway.
        self._lock = threading.Lock()
        self._notices: dict[str, None] = {}
        self._search_notices: list[str] = []
        self._next_refresh = 0.0

    def start(self) -> None:
        """Read the runs, and raise if a path or an option is wrong. A folder may still be waiting for its first run."""
        with noting(self._notices):
            try:
                self._watch.refresh()
            except RunNotFoundError:
                if not all(map(os.path.isdir, self._watch.paths)):
                    raise
            runs = list(self._watch.runs.values())
            if runs and not any(run.outline.status == "running" for run in runs):
                self._options.check(runs)
        self._next_refresh = time.monotonic() + 1

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        status, kind, body = self._respond(environ)
        headers = [("Content-Type", kind), ("Content-Length", str(len(body))), *_HEADERS]
        start_response(f"{status.value} {status.phrase}", headers)
        return [body]

    def _respond(self, environ: WSGIEnvironment) -> tuple[HTTPStatus, str, bytes]:
        if not self._is_own_host(environ.get("HTTP_HOST", "")):
            return _refusal(
                HTTPStatus.FORBIDDEN, "This server does not go by that name. Use localhost or its address."
            )
        token = parse_qs(environ.get("QUERY_STRING", "")).get("token", [""])[0]
        if not secrets.compare_digest(fmt.encode(token), self.token.encode()):
            return _refusal(
                HTTPStatus.FORBIDDEN,
                "The token is missing or old. Open the address that jaxlog serve printed.",
            )
        method, name = environ["REQUEST_METHOD"], environ["PATH_INFO"].removeprefix("/")
        if (method, name) == ("GET", ""):
            return HTTPStatus.OK, "text/html; charset=utf-8", document(self._options.title)
        if method != "POST" or name not in self._questions:
            return _refusal(HTTPStatus.NOT_FOUND, "There is no such page.")
        try:
            question = json.loads(environ["wsgi.input"].read())
            with self._lock, noting(self._notices):
                return HTTPStatus.OK, "application/octet-stream", pack(self._questions[name](**question))
        except Exception as error:  # The page shows it where the answer would have been.
            reason = str(error) if isinstance(error, JaxLogError) else f"{type(error).__name__}: {error}"
            return _refusal(HTTPStatus.BAD_REQUEST, reason)

    def _is_own_host(self, header: str) -> bool:
        """Any port will do, as a tunnel may have its own. An address, unlike a name, cannot be pointed elsewhere."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
            return name in self._host_names or ipaddress.ip_address(name).is_loopback or self._is_exposed
        except ValueError:
            return False

    def _catalog(self, version: str) -> dict[str, Any] | None:
        """`None` if the page's `version` is still the latest."""
        if (start := time.monotonic()) >= self._next_refresh:
            with noting(found := dict[str, None]()):
                try:
                    self._watch.refresh()
                except JaxLogError as error:
                    found[str(error)] = None
            self._search_notices = list(found)
            # Looking at very many runs, or at a bucket, must leave time for the charts.
            self._next_refresh = (now := time.monotonic()) + min(2 * (now - start), 0.75)
        runs = list(self._watch.runs.values())
        notices = list(dict.fromkeys([*self._search_notices, *self._notices]))
        latest = str(hash((*((run.id, run.version, silent_minutes(run)) for run in runs), *notices)))
        if latest == version:
            return None
        return self._cataloguer.catalog(runs) | {"version": latest, "written": None, "notices": notices}


def _refusal(status: HTTPStatus, reason: str) -> tuple[HTTPStatus, str, bytes]:
    return status, "text/plain; charset=utf-8", fmt.encode(reason)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Server:
    """Listens from when it is made, and answers once `run` is called.

    Attributes:
        port: The one that it listens on.
        url: The page's address, with its token.
    """

    def __init__(self, watch: Watch, options: Options, host: str = LOOPBACK, port: int = 0) -> None:
        waitress = import_extra("waitress", "serve")
        application = Application(watch, options, host)
        application.start()
        try:
            listener = socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except (OSError, OverflowError) as error:
            raise JaxLogOSError(
                f"Cannot listen on port {port} of {host}: {error}. Try another --port."
            ) from error
        # Questions wait for each other by design, which Waitress would report.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        # With less room, Waitress would put large answers into temporary files.
        self._server = waitress.create_server(
            application,
            sockets=[listener],
            outbuf_overflow=1 << 40,
            inbuf_overflow=1 << 24,
            max_request_body_size=1 << 24,
        )
        name = socket.gethostname() if host in ("0.0.0.0", "::", "") else f"[{host}]" if ":" in host else host
        self.port: int = listener.getsockname()[1]
        self.url = f"http://{name}:{self.port}/?token={application.token}"

    def run(self) -> None:
        """Answer until Ctrl-C."""
        self._server.run()
