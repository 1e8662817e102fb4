"""One JSON object a line, with no token, code, output or file name in it."""

from __future__ import annotations

import json
import logging
import sys
import traceback
from datetime import datetime, timezone

from ..pool.events import Event
from . import request_id
from .service import Service

log = logging.getLogger("kernelpool.server")

LEVELS = ("debug", "info", "warning", "error")
_DETAIL = {"cell": "status", "lease_end": "reason", "sandbox_end": "reason"}


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, timezone.utc)
        line: dict[str, object] = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
        }
        if record.name.partition(".")[0] in ("kernelpool", "uvicorn"):
            line |= {"event": record.getMessage().strip(), **getattr(record, "fields", {})}
        else:
            # Other libraries quote what they could not parse, which may be a user's code.
            line |= {"event": "library", "logger": record.name}
            line["at"] = f"{record.filename}:{record.lineno}"
        if id := request_id.current.get():
            line["request_id"] = id
        if record.exc_info and record.exc_info[1]:  # and so may an exception's message
            frames = traceback.extract_tb(record.exc_info[2])
            line["error"] = type(record.exc_info[1]).__name__
            line["traceback"] = [f"{at.filename}:{at.lineno} {at.name}" for at in frames]
        return json.dumps(line, default=str)


def log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("kernelpool").setLevel(level.upper())


def log_events(service: Service) -> None:
    def record(event: Event) -> None:
        if not log.isEnabledFor(logging.INFO):
            return
        fields: dict[str, object] = {}
        if session := event.session:
            if tenant := service.tenants.owner_of(session):
                fields = {"tenant": tenant.id, "session": tenant.name_of(session)}
            fields["profile"] = session.profile
            fields["sandbox"] = session.sandbox_id
        if event.kind in _DETAIL:
            fields[_DETAIL[event.kind]] = event.detail
        if event.kind in ("lease", "cell"):
            fields["seconds"] = round(event.seconds, 4)
        if event.kind == "cell":
            fields["cpu_seconds"] = round(event.usage.cpu_seconds, 4)
            fields["peak_memory"] = event.usage.peak_memory
        log.info(event.kind, extra={"fields": fields})

    service.pool.observers.append(record)
