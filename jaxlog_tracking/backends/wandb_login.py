"""Whether W&B can start without asking for a key. For offline CSV mode, nothing here imports wandb."""

import configparser
import contextlib
import netrc
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from jaxlog_tracking.backends.wandb_queries import is_refused
from jaxlog_tracking.errors import JaxLogRuntimeError

# The names of the hosted service, whose logins wandb takes for one another.
_HOSTED = ("api.forge.coreweave.com", "forge.coreweave.com", "api.wandb.ai")
_WAYS_OUT = (
    "Run `wandb login` or set WANDB_API_KEY. To go without an account, set WANDB_MODE=offline (and upload "
    'later), or set JAXLOG_BACKEND=csv, or pass backend="csv".'
)


def check_login(options: Mapping[str, Any], default_url: str) -> None:
    """Raise if there are no credentials, or if the server refuses them. A server that is down is no error."""
    if not has_credentials(options):
        raise JaxLogRuntimeError(f"There are no W&B credentials (no API key). {_WAYS_OUT}")
    url, key = str(_setting("base_url", options) or default_url).rstrip("/"), api_key(options)
    if key and active_run() is None and not is_offline(options) and is_refused(url, key):
        raise JaxLogRuntimeError(f"The W&B server at {url} refused the credentials (API key). {_WAYS_OUT}")


def has_credentials(options: Mapping[str, Any]) -> bool:
    """Whether `wandb.init(**options)` has a key to use, or needs none."""
    return bool(
        active_run() is not None
        or is_offline(options)
        or api_key(options)
        or _setting("identity_token_file", options)
    )


def is_offline(options: Mapping[str, Any]) -> bool:
    return _setting("mode", options) in ("offline", "dryrun", "disabled")


def active_run() -> Any:
    """The run that the user or a sweep has started, if any."""
    return getattr(sys.modules.get("wandb"), "run", None)


def given_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """The `settings` option, a dict or a `wandb.Settings`, as a dict."""
    settings = options.get("settings")
    if isinstance(settings, Mapping):
        return dict(settings)
    return {name: getattr(settings, name) for name in getattr(settings, "model_fields_set", ())}


def _setting(name: str, options: Mapping[str, Any]) -> Any:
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


def api_key(options: Mapping[str, Any]) -> str | None:
    if key := _setting("api_key", options):
        return str(key)
    host = urlsplit(_setting("base_url", options) or "").netloc
    hosts = _HOSTED if not host or host in _HOSTED else (host,)
    for path in [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]:
        with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
            for login in filter(None, map(netrc.netrc(os.path.expanduser(path)).authenticators, hosts)):
                return login[2]
    return None
