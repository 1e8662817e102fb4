"""What a sandbox may say to a Jupyter client: known messages, with known fields of the right type.

A client trusts its kernel. It takes `status` at its word, opens an editor for one kind of payload,
and imports the exporter that `language_info` names. None of those comes from the sandbox.
"""

from __future__ import annotations

import copy
import re
from typing import Any

from ..text import one_line

Content = dict[str, Any]

PROTOCOL = "5.3"
COMMS = ("comm_open", "comm_msg", "comm_close")

# Each field with its default, which also gives its type.
_BUNDLE: Content = {"data": {}, "metadata": {}}
_ERROR: Content = {"ename": "Error", "evalue": "", "traceback": []}
_PUBLISHED: dict[str, Content] = {
    "stream": {"name": "stdout", "text": ""},
    "display_data": _BUNDLE,
    "update_display_data": _BUNDLE,
    "execute_result": _BUNDLE,
    "error": _ERROR,
    "clear_output": {"wait": False},
    "comm_open": {"comm_id": "", "target_name": "", "data": {}},
    "comm_msg": {"comm_id": "", "data": {}},
    "comm_close": {"comm_id": "", "data": {}},
}
REPLIES: dict[str, Content] = {
    "execute_request": {"payload": [], "user_expressions": {}},
    "complete_request": {"matches": [], "cursor_start": 0, "cursor_end": 0, "metadata": {}},
    "inspect_request": {"found": False} | _BUNDLE,
    "is_complete_request": {},
    "comm_info_request": {"comms": {}},
}
_JSON_TYPE = re.compile(r"application/(.*\+)?json")


def _fields(content: Content, shape: Content) -> Content:
    kept = {
        name: content[name] if type(content.get(name)) is type(default) else copy.copy(default)
        for name, default in shape.items()
    }
    for name in {"traceback", "matches"} & kept.keys():
        kept[name] = [line for line in kept[name] if isinstance(line, str)]
    if {"data", "metadata"} <= kept.keys():
        kept["data"] = {
            mime: value
            for mime, value in kept["data"].items()
            if isinstance(value, str) or _JSON_TYPE.fullmatch(mime)
        }
    return kept


def published(kind: str, content: Content) -> Content | None:
    """The content as it may go out on iopub, or None if no such message may."""
    if kind not in _PUBLISHED:
        return None
    kept = _fields(content, _PUBLISHED[kind])
    if kind == "stream" and kept["name"] != "stdout":
        kept["name"] = "stderr"
    elif kind.endswith("display_data"):
        transient = _fields(content, {"transient": {}})["transient"]
        name = _fields(transient, {"display_id": ""})
        if not name["display_id"] and kind == "update_display_data":
            return None
        kept["transient"] = name if name["display_id"] else {}
    return kept


def prompt(content: Content) -> Content:
    return _fields(content, {"prompt": "", "password": False})


def reply(request: str, content: Content) -> Content:
    status = content.get("status", "ok")
    if request == "is_complete_request":
        if status == "incomplete":
            return {"status": status} | _fields(content, {"indent": ""})
        return {"status": status if status in ("complete", "invalid") else "unknown"}
    kept = {"status": "ok"} | _fields(content, REPLIES[request])
    if "payload" in kept:
        kept["payload"] = list(filter(None, map(_payload, kept["payload"])))
    return kept if status == "ok" else kept | {"status": "error"} | _fields(content, _ERROR)


def _payload(payload: object) -> Content | None:
    if not isinstance(payload, dict):
        return None
    if payload.get("source") == "page":
        return {"source": "page", "data": _fields(payload, _BUNDLE)["data"], "start": 0}
    if payload.get("source") == "set_next_input":
        return _fields(payload, {"source": "", "text": "", "replace": False})
    return None


def kernel_info(content: Content, language: str | None = None) -> Content:
    """Only two version numbers are the sandbox's own words."""
    told = _fields(content, {"language_info": {}, "implementation_version": ""})
    version = one_line(_fields(told["language_info"], {"version": "3"})["version"], 20)
    where = "in a kernelpool sandbox. Its files are in /workspace.\n"
    info = {
        "status": "ok",
        "protocol_version": PROTOCOL,
        "implementation": "ipython",
        "implementation_version": one_line(told["implementation_version"], 20),
        "language_info": {
            "name": "python",
            "version": version,
            "mimetype": "text/x-python",
            "file_extension": ".py",
            "codemirror_mode": {"name": "ipython", "version": 3},
            "pygments_lexer": "ipython3",
            "nbconvert_exporter": "python",
        },
        "banner": f"Python {version} {where}",
        "help_links": [],
        "debugger": False,
        "supported_features": [],
    }
    if language:
        about = {"name": language, "version": version, "mimetype": "text/plain"}
        info |= {"implementation": language, "language_info": about}
        info["banner"] = f"{language} {version} {where}"
    return info
