"""Whether W&B could start without asking for a key, found out without importing wandb."""

import configparser
import netrc
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit


def has_credentials(options: Mapping[str, Any]) -> bool:
    """Whether `wandb.init(**options)` has a key to use, or needs none."""
    if active_run() is not None or setting("mode", options) in ("offline", "dryrun", "disabled"):
        return True
    if setting("api_key", options) or setting("identity_token_file", options):
        return True
    url = urlsplit(setting("base_url", options) or "https://api.wandb.ai")
    named = os.environ.get("NETRC")
    for path in [named] if named else ["~/.netrc", "~/_netrc"]:
        try:
            logins = netrc.netrc(os.path.expanduser(path))
        except (OSError, ValueError, netrc.NetrcParseError):
            continue
        if logins.authenticators(url.netloc) or logins.authenticators(url.hostname or ""):
            return True
    return False


def active_run() -> Any:
    """The run that the user or a sweep has started, if any."""
    return getattr(sys.modules.get("wandb"), "run", None)


def setting(name: str, options: Mapping[str, Any]) -> Any:
    """One of wandb's settings, from the places where wandb looks, in its order."""
    settings = options.get("settings")
    if not isinstance(settings, Mapping):
        settings = {key: getattr(settings, key) for key in getattr(settings, "model_fields_set", ())}
    # `wandb offline` and `wandb login --host` write these files.
    stored = configparser.ConfigParser(interpolation=None)
    user_dir = Path(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb")).expanduser()
    stored.read([user_dir / "settings", Path(os.environ.get("WANDB_DIR", "."), "wandb", "settings")])
    return (
        options.get(name)
        or settings.get(name)
        or os.environ.get(f"WANDB_{name.upper()}")
        or stored.get("default", name, fallback=None)
    )
