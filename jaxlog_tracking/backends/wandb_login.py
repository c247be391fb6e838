"""W&B's settings and logins, found without importing wandb, and how to put a question to its server."""

import base64
import configparser
import contextlib
import json
import netrc
import os
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from jaxlog_tracking.errors import JaxLogRuntimeError

# The names of the hosted service, whose logins wandb takes for one another.
_HOSTED = ("api.forge.coreweave.com", "forge.coreweave.com", "api.wandb.ai")
_WAYS_OUT = (
    "Run `wandb login` or set WANDB_API_KEY. To go without an account, set WANDB_MODE=offline (and upload "
    'later), or set JAXLOG_BACKEND=csv, or pass backend="csv".'
)

_LOGIN_CHECK_SECONDS = 3.0


def check_login(options: Mapping[str, object], default_url: str) -> None:
    """Raise if there are no credentials, or if the server refuses them. A server that is down is no error."""
    if not has_credentials(options):
        raise JaxLogRuntimeError(f"There are no W&B credentials (no API key). {_WAYS_OUT}")
    url, key = str(setting("base_url", options) or default_url).rstrip("/"), api_key(options)
    if key and active_run() is None and not is_offline(options) and _is_refused(url, key):
        raise JaxLogRuntimeError(f"The W&B server at {url} refused the credentials (API key). {_WAYS_OUT}")


def has_credentials(options: Mapping[str, object]) -> bool:
    """Whether `wandb.init(**options)` has a key to use, or needs none."""
    return bool(
        active_run() is not None
        or is_offline(options)
        or api_key(options)
        or setting("identity_token_file", options)
    )


def is_offline(options: Mapping[str, object]) -> bool:
    return setting("mode", options) in ("offline", "dryrun", "disabled")


def active_run() -> Any:
    """The run that the user or a sweep has started, if any."""
    return getattr(sys.modules.get("wandb"), "run", None)


def given_settings(options: Mapping[str, object]) -> dict[str, Any]:
    """The `settings` option, a dict or a `wandb.Settings`, as a dict."""
    settings = options.get("settings")
    if isinstance(settings, Mapping):
        return dict(settings)
    return {name: getattr(settings, name) for name in getattr(settings, "model_fields_set", ())}


def setting(name: str, options: Mapping[str, object]) -> Any:
    """A setting as wandb would find it, without importing wandb, which offline CSV mode does not need."""
    # `wandb offline` and `wandb login --host` write these files.
    stored = configparser.ConfigParser(interpolation=None)
    workspace = Path(os.environ.get("WANDB_DIR", "."))
    with contextlib.suppress(configparser.Error):
        stored.read([_config_dir() / "settings", workspace / "wandb/settings", workspace / ".wandb/settings"])
    return (
        options.get(name)
        or given_settings(options).get(name)
        or os.environ.get(f"WANDB_{name.upper()}")
        or stored.get("default", name, fallback=None)
    )


def _config_dir() -> Path:
    return Path(os.path.expanduser(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb")))


def api_key(options: Mapping[str, object]) -> str | None:
    if key := setting("api_key", options):
        return str(key)
    host = urlsplit(setting("base_url", options) or "").netloc
    hosts = _HOSTED if not host or host in _HOSTED else (host,)
    for path in [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]:
        with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
            for login in filter(None, map(netrc.netrc(os.path.expanduser(path)).authenticators, hosts)):
                return login[2]
    return None


def _is_refused(url: str, key: str) -> bool:
    """Whether the server answers that it does not know this key. The client would not tell."""
    refused = threading.Event()

    def try_key() -> None:
        # Any other failure is wandb's to retry or report.
        with contextlib.suppress(Exception):
            try:
                if ask(url, key, "query Viewer { viewer { id } }", {}, _LOGIN_CHECK_SECONDS) == {
                    "viewer": None
                }:
                    refused.set()
            except PermissionError:
                refused.set()

    # The socket's timeout does not cover looking up the host's name.
    asking = threading.Thread(target=try_key, name="jaxlog-login", daemon=True)
    asking.start()
    asking.join(_LOGIN_CHECK_SECONDS)
    return refused.is_set()


def ask(url: str, key: str, query: str, variables: Mapping[str, object], seconds: float) -> Any:
    """The data of the answer to a GraphQL query, or `None` if it has errors."""
    import urllib.error
    import urllib.request

    body = json.dumps({"query": query, "variables": variables}).encode()
    request = urllib.request.Request(f"{url.rstrip('/')}/graphql", body, {"Content-Type": "application/json"})
    token = base64.b64encode(f"api:{key.strip()}".encode()).decode()
    request.add_unredirected_header("Authorization", f"Basic {token}")
    try:
        with urllib.request.urlopen(request, timeout=seconds) as response:
            answer = json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            if error.code == 401:
                raise PermissionError(url) from error
            raise
    return None if answer.get("errors") else answer["data"]
