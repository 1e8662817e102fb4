"""The service's JSON, as the errors of a local pool."""

from __future__ import annotations

import errno
from typing import Any

from ..errors import (
    BackendError,
    Closed,
    LimitExceeded,
    NoSuchContext,
    NoSuchJob,
    PoolBusy,
    ProfileNotAllowed,
)

# Not from errno.errorcode, in which Windows has ETIMEDOUT and others only as WSAETIMEDOUT.
_ERRNOS = {name: number for name, number in vars(errno).items() if name.startswith("E")}


class NotFound(BackendError):
    """No such session, or no such route."""


def error_of(cause: dict[str, Any]) -> Exception:
    message = cause["message"]
    match cause["type"]:
        case "pool_busy":
            counts = ("leased", "max_sessions", "waiting", "last_failure", "limit")
            return PoolBusy(message, *(cause[name] for name in counts if name in cause))
        case "closed":
            return Closed(message, cause["reason"])
        case "limit_exceeded":
            return LimitExceeded(message)
        case "profile_not_allowed":
            return ProfileNotAllowed(message)
        case "invalid":
            return ValueError(message)
        case "os_error":
            number = _ERRNOS.get(cause["errno"], errno.EIO)
            return OSError(number, cause["strerror"], cause["filename"])
        case "no_such_job":
            return NoSuchJob(message)
        case "no_such_context":
            return NoSuchContext(message)
        case "not_found":
            return NotFound(message)
    return BackendError(message)
