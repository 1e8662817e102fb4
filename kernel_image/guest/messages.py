"""Packs the kernel's Jupyter messages into frames, each small enough for the caps by itself."""

from __future__ import annotations

import json
from typing import Any

from jupyter_client.jsonutil import json_clean, json_default

from . import frames
from .config import Config

_BUNDLES = ("display_data", "update_display_data", "execute_result")
_AS_DATA = {frames.TABLE_TYPE, frames.CHART_TYPE, frames.E2B_DATA_TYPE, frames.E2B_JSON_TYPE}
_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=json_default).encode


def dump(value: object) -> bytes:
    try:
        text = _encode(value)
    except TypeError:
        text = _encode(json_clean(value))  # keys that are not strings
    return text.encode(errors="replace")  # a lone surrogate must not cost the whole message


def clip(text: str, size: int) -> str:
    """Keep the head and the tail, of about `size` bytes together."""
    if len(text) * 4 <= size or (len(text) <= size and len(text.encode(errors="replace")) <= size):
        return text
    half = size // 2
    head = text[:half].encode(errors="replace")[:half].decode(errors="ignore")
    tail = text[-half:].encode(errors="replace")[-half:].decode(errors="ignore")
    return f"{head}\n[… {len(text) - len(head) - len(tail):,} characters cut …]\n{tail}"


def _clip_error(content: dict[str, Any], size: int) -> dict[str, Any]:
    traceback = "\n".join(map(str, content.get("traceback") or ()))
    short = clip(traceback, size)
    return content | {
        "ename": str(content.get("ename"))[:200],
        "evalue": clip(str(content.get("evalue")), size),
        "traceback": content.get("traceback") or [] if short is traceback else [short],
    }


def pack(
    config: Config, kind: str, content: dict[str, Any], metadata: dict[str, Any], buffers: list[Any]
) -> bytes:
    meta: dict[str, Any] = {"type": kind}
    if kind == "error":
        fitted = _clip_error(content, config["output"])
        meta["clipped"] = fitted != content
        body = dump(fitted)
        meta["text"] = len(body)
    elif kind in _BUNDLES:
        body = _pack_bundle(config, content, meta)
        if kind == "update_display_data":
            meta["display"] = str(content.get("transient", {}).get("display_id"))[:100]
    else:
        if metadata and len(dump(metadata)) < frames.MAX_META // 8:
            meta["metadata"] = json.loads(dump(metadata))
        if buffers:
            meta["buffers"] = [memoryview(buffer).nbytes for buffer in buffers]
        body = b"".join([dump(content), *buffers])
        if len(body) > config["max_body"] or len(buffers) > 4096:
            raise ValueError(f"A {kind} message of {len(body):,} bytes is too large to send.")
    return frames.encode(frames.MESSAGE, 0, meta, body)


def _pack_bundle(config: Config, content: dict[str, Any], meta: dict[str, Any]) -> bytes:
    data = content["data"]
    plain = str(data.get("text/plain", ""))
    short = clip(plain, config["output"])
    if short is not plain:
        meta["clipped"] = True
        data = data | {"text/plain": short}
    body = dump(content | {"data": data})
    if len(data) == 1 and "text/plain" in data and not content.get("metadata"):
        meta["text"] = len(body)
        return body
    meta["text"] = len(dump(short))
    if len(body) - meta["text"] > config["rich_output"] and _AS_DATA & data.keys():
        meta["dropped"] = 1  # asking for its data must not cost a plot its picture
        body = dump(content | {"data": {k: v for k, v in data.items() if k not in _AS_DATA}})
    if len(body) - meta["text"] > config["rich_output"]:
        meta["dropped"] = 1
        body = dump(content | {"data": {"text/plain": short}, "metadata": {}})
        meta["text"] = len(body)
    return body


def pack_reply(config: Config, reply: dict[str, Any]) -> bytes:
    if "ename" in reply:
        reply = _clip_error(reply, config["output"] // 2)
    body = dump(reply)
    if len(body) > 6 * config["output"] + frames.CHUNK:
        kept = ("status", "execution_count", "ename", "evalue", "traceback", "exit_code")
        body = dump({name: reply[name] for name in kept if name in reply})
    return body
