"""The service's JSON, as the values and errors of a local pool."""

from __future__ import annotations

import base64
import dataclasses
import errno
from typing import Any, TypeVar

from ..charts import Chart
from ..errors import BackendError, Closed, LimitExceeded, PoolBusy
from ..records import FileInfo
from ..result import CellError, Image, Result, Table

T = TypeVar("T")

_ERRNOS = {name: number for number, name in errno.errorcode.items()}


class NotFound(BackendError):
    """No such session, or no such route."""


def record_of(kind: type[T], fields: dict[str, Any]) -> T:
    """Fields that a newer service adds are passed over."""
    names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(**{name: fields[name] for name in names if name in fields})


def result_of(body: dict[str, Any]) -> Result:
    nested = {
        "error": body["error"] and record_of(CellError, body["error"]),
        "images": [Image(each["mime"], base64.b64decode(each["data"])) for each in body["images"]],
        "tables": [record_of(Table, table) for table in body.get("tables", ())],
        "charts": [record_of(Chart, chart) for chart in body.get("charts", ())],
        "files": [record_of(FileInfo, file) for file in body["files"]],
    }
    return record_of(Result, body | nested)


def error_of(cause: dict[str, Any]) -> Exception:
    message = cause["message"]
    match cause["type"]:
        case "pool_busy":
            counts = ("leased", "max_sessions", "waiting", "last_failure")
            return PoolBusy(message, *(cause[name] for name in counts))
        case "closed":
            return Closed(message, cause["reason"])
        case "limit_exceeded":
            return LimitExceeded(message)
        case "invalid":
            return ValueError(message)
        case "os_error":
            number = _ERRNOS.get(cause["errno"], errno.EIO)
            return OSError(number, cause["strerror"], cause["filename"])
        case "not_found":
            return NotFound(message)
    return BackendError(message)
