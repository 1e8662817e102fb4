"""Removes the containers that an owner made but, being killed, never started."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

from ...spec import LABEL
from .api import CALL_SECONDS, Api, EngineError
from .container import remove

# A live owner has made two more calls by then, to attach and to start, or has given up.
GRACE_SECONDS = 2 * CALL_SECONDS

# Not a filter, since Docker and Podman each refuse the other's names.
_NOT_RUNNING = ("created", "exited", "dead", "configured", "initialized", "stopped")


async def sweep(api: Api) -> list[str]:
    filters = {"label": [LABEL]}
    listing = await api.call(
        "GET", "/containers/json", {"all": "1", "filters": json.dumps(filters)}
    )
    # The daemon's clock, since ours may differ.
    date = listing.headers.get("date")
    now = parsedate_to_datetime(date).timestamp() if date else time.time()
    removed = []
    for container in listing.data:
        if container["State"] in _NOT_RUNNING and now - container["Created"] >= GRACE_SECONDS:
            # Without force, the daemon refuses if it has started since, or is being removed.
            with suppress(EngineError):
                if await remove(api, container["Id"], force=False):
                    removed.append(container["Id"])
    return removed
