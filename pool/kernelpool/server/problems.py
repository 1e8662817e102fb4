"""What went wrong with a request, as a status and a cause."""

from __future__ import annotations

import errno
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from ..errors import (
    BackendError,
    Closed,
    KernelPoolError,
    KeyInUse,
    LimitExceeded,
    NoSuchContext,
    NoSuchJob,
    PoolBusy,
    ProfileNotAllowed,
)
from ..text import one_line
from ..wire import to_json

# What `problem_of` has a status for. Anything else is a bug of ours.
EXPECTED = (
    HTTPException,
    RequestValidationError,
    ClientDisconnect,
    KernelPoolError,
    OSError,
    ValueError,
)
RETRY_SOON = {"Retry-After": "1"}
RETRY_LATER = {"Retry-After": "5"}

_FILE_STATUSES = {
    errno.ESRCH: 404,
    errno.EPIPE: 409,
    errno.ENOENT: 404,
    errno.EACCES: 403,
    errno.EPERM: 403,
    errno.EROFS: 403,
    errno.EINVAL: 400,
    errno.ENAMETOOLONG: 400,
    errno.ELOOP: 400,
    errno.ENOSPC: 413,
    errno.EFBIG: 413,
    errno.EAGAIN: 409,
    errno.EEXIST: 409,
    errno.EISDIR: 409,
    errno.ENOTDIR: 409,
    errno.ENOTEMPTY: 409,
    errno.ENXIO: 409,
    errno.ETIMEDOUT: 504,
}
_KINDS = {401: "unauthorized", 403: "forbidden", 404: "not_found", 413: "limit_exceeded"}


class Problem(HTTPException):
    """Raise it in any route. `details` let a client raise the same error as a local pool."""

    def __init__(
        self,
        status: int,
        message: str,
        kind: str | None = None,
        headers: Mapping[str, str] | None = None,
        **details: object,
    ) -> None:
        super().__init__(status, message, headers)
        self.message = message
        self.kind = kind or _KINDS.get(status, "invalid")
        self.details = details

    def to_dict(self) -> dict[str, Any]:
        return {"error": {"type": self.kind, "message": self.message, **self.details}}


def stopping() -> Problem:
    return Problem(503, "The service is stopping.", "closed", RETRY_LATER, reason="pool_closed")


def problem_of(error: Exception) -> Problem:
    match error:
        case Problem():
            return error
        case PoolBusy():
            return Problem(429, str(error), "pool_busy", RETRY_SOON, **vars(error))
        case Closed(reason="pool_closed"):
            return Problem(503, str(error), "closed", RETRY_LATER, reason=error.reason)
        case Closed(reason="moved"):  # the lease goes on, so no client may take it for ended
            return Problem(503, str(error), "backend", RETRY_SOON)
        case Closed():
            return Problem(410, str(error), "closed", reason=error.reason)
        case NoSuchJob():
            return Problem(404, str(error), "no_such_job")
        case NoSuchContext():
            return Problem(404, str(error), "no_such_context")
        case KeyInUse():
            return Problem(409, str(error), "key_in_use", RETRY_LATER)
        case BackendError():
            return Problem(503, str(error), "backend", RETRY_LATER)
        case ProfileNotAllowed():
            return Problem(403, str(error), "profile_not_allowed")
        case LimitExceeded():
            return Problem(413, str(error))
        case RequestValidationError():
            return Problem(422, "; ".join(map(_complaint, error.errors()[:5])))
        case HTTPException():
            return Problem(error.status_code, str(error.detail), headers=error.headers)
        case ClientDisconnect():
            return Problem(499, "The client went away.", "client_gone")
        case OSError():
            return Problem(
                _FILE_STATUSES.get(error.errno or 0, 502),
                str(error),
                "os_error",
                errno=errno.errorcode.get(error.errno or 0, "EIO"),  # numbers differ among systems
                strerror=error.strerror or str(error),
                filename=error.filename if isinstance(error.filename, str) else None,
            )
        case ValueError() | KernelPoolError():
            return Problem(400, str(error))
    return Problem(500, "The service has a bug; its log has the traceback.", "internal")


def _complaint(error: Mapping[str, Any]) -> str:
    if error["type"] == "json_invalid":
        return f"The body is not JSON: {error['ctx']['error']}"
    if tuple(error["loc"]) == ("body",):
        return "The body must be a JSON object, sent with Content-Type: application/json"
    return one_line(f"{'.'.join(map(str, error['loc'][1:]))}: {error['msg']}")


class Json(JSONResponse):
    def render(self, content: object) -> bytes:
        return to_json(content)


def as_json(problem: Problem) -> Response:
    return Json(problem.to_dict(), problem.status_code, problem.headers)
