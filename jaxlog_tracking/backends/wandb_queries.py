"""The two things that we ask a W&B server directly, because the client does not tell them."""

import base64
import contextlib
import json
import threading
from typing import Any

_PROBE_SECONDS = 3.0
_TAIL_SECONDS = 20.0
# A part of what the client itself asks as it resumes a run.
_TAIL_QUERY = """query RunResumeStatus($project: String, $entity: String, $name: String!) {
  model(name: $project, entityName: $entity) { bucket(name: $name, missingOk: true) { historyTail } }
}"""


def is_refused(url: str, key: str) -> bool:
    refused = threading.Event()

    def ask() -> None:
        # Any other failure is wandb's to retry or report.
        with contextlib.suppress(Exception):
            try:
                if _ask(url, key, "query Viewer { viewer { id } }", {}, _PROBE_SECONDS) == {"viewer": None}:
                    refused.set()
            except PermissionError:
                refused.set()

    # The socket's timeout does not cover looking up the host's name.
    asking = threading.Thread(target=ask, name="jaxlog-login", daemon=True)
    asking.start()
    asking.join(_PROBE_SECONDS)
    return refused.is_set()


def last_row(run: Any, key: str) -> dict[str, Any] | None:
    """The last row of history that the server holds for a wandb run: empty if none, `None` if unknown."""
    names = {"project": run.project, "entity": run.entity, "name": run.id}
    try:
        bucket = _ask(run.settings.base_url, key, _TAIL_QUERY, names, _TAIL_SECONDS)["model"]["bucket"]
        rows = json.loads(bucket["historyTail"] or "[]")
        return dict(json.loads(rows[-1])) if rows else {}
    except Exception:
        return None


def _ask(url: str, key: str, query: str, variables: dict[str, str], seconds: float) -> Any:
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
