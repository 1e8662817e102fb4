"""Turns a kernel's messages into outputs in nbformat's shapes. It trusts none of them."""

from __future__ import annotations

import base64
import codecs
import copy
import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from ..charts import Chart, chart_of
from ..kernel_image.guest.frames import TABLE_TYPE
from ..rendering import IMAGE_TYPES
from ..result import CellError, Image, Output, Table
from ..text import without_escapes

_JSON_TYPE = re.compile(r"application/(.*\+)?json")


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _bundle(content: dict[str, Any]) -> Output:
    data = {
        mime: value
        for mime, value in _mapping(content.get("data")).items()
        if isinstance(value, str) or _JSON_TYPE.fullmatch(mime)
    }
    return {"data": data, "metadata": _mapping(content.get("metadata"))}


def _error(content: dict[str, Any]) -> Output:
    lines = content.get("traceback")
    return {
        "output_type": "error",
        "ename": str(content.get("ename", "Error"))[:200],
        "evalue": str(content.get("evalue", "")),
        "traceback": [str(line) for line in lines] if isinstance(lines, list) else [],
    }


class Transcript:
    def __init__(
        self, on_output: Callable[[Output], None] | None = None, earlier: Transcript | None = None
    ) -> None:
        """It may update the displays of an `earlier` one, as a notebook's cells do."""
        self._on_output = on_output
        self._outputs: list[Output] = []  # a stream's text is a list of pieces until the end
        self._printed: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}
        self.displays: dict[str, Output] = earlier.displays if earlier else {}  # by display id
        self._clear_at_next = False
        self._last_error: Output | None = None
        self.value: str | None = None

    @property
    def count(self) -> int:
        return len(self._outputs)

    def decode(self, name: str, data: bytes, final: bool = False) -> str:
        """A character can be split between two frames."""
        if name not in self._decoders:
            self._decoders[name] = codecs.getincrementaldecoder("utf-8")("replace")
        return self._decoders[name].decode(data, final)

    def unfinished_text(self) -> list[tuple[str, str]]:
        return [(name, self.decode(name, b"", final=True)) for name in self._decoders]

    def add_text(self, name: str, text: str) -> None:
        self._printed[name].append(text)
        last = self._outputs[-1] if self._outputs and not self._clear_at_next else {}
        if last.get("name") == name:
            last["text"].append(text)
        else:
            self._append({"output_type": "stream", "name": name, "text": [text]})
        if self._on_output:
            self._on_output({"output_type": "stream", "name": name, "text": text})

    def add_message(self, kind: str, content: dict[str, Any]) -> None:
        """`content` has been through text.strict."""
        if kind == "execute_result":
            count = content.get("execution_count")
            count = count if type(count) is int and count >= 0 else None
            output: Output = {"output_type": kind, "execution_count": count, **_bundle(content)}
            self.value = output["data"].get("text/plain")
            self._add(output)
        elif kind in ("display_data", "update_display_data"):
            self._display(content, is_new=kind == "display_data")
        elif kind == "error":
            self._last_error = _error(content)
            self._add(self._last_error)
        elif kind == "clear_output":
            self._clear_at_next = bool(content.get("wait"))
            if not self._clear_at_next:
                self._outputs.clear()

    def add_reply(self, reply: dict[str, Any]) -> None:
        """`name?` answers in the reply, for a pager, and some errors are published nowhere else."""
        payloads = reply.get("payload")
        for payload in payloads[:10] if isinstance(payloads, list) else ():
            if _mapping(payload).get("source") == "page":
                self._display(payload, is_new=True)
        if reply.get("status") == "error" and not self._last_error:
            self.add_message("error", reply)

    def _display(self, content: dict[str, Any], is_new: bool) -> None:
        output = {"output_type": "display_data"} | _bundle(content)
        name = _mapping(content.get("transient")).get("display_id")
        if is_new:
            self._add(output)
            if isinstance(name, str):
                self.displays[name] = output
        elif isinstance(name, str) and name in self.displays:
            # Only the newest output with this id: updating them all would multiply its size.
            self.displays[name].update(output)

    def _add(self, output: Output) -> None:
        self._append(output)
        if self._on_output:
            self._on_output(copy.deepcopy(output))

    def _append(self, output: Output) -> None:
        if self._clear_at_next:
            self._clear_at_next = False
            self._outputs.clear()
        self._outputs.append(output)

    def printed(self, name: str) -> str:
        return "".join(self._printed[name])

    def outputs(self) -> list[Output]:
        return [o | {"text": "".join(o["text"])} if "text" in o else o for o in self._outputs]

    def error(self) -> CellError | None:
        if not (error := self._last_error):
            return None
        traceback = "\n".join(line.removesuffix("\n") for line in error["traceback"])
        return CellError(error["ename"], error["evalue"], without_escapes(traceback))

    def images(self) -> list[Image]:
        return [image for output in self._outputs if (image := _image(output.get("data", {})))]

    def tables(self) -> list[Table]:
        found = (output.get("data", {}).get(TABLE_TYPE) for output in self._outputs)
        return [table for data in found if (table := _table(_mapping(data)))]

    def charts(self) -> list[Chart]:
        return [chart for output in self._outputs if (chart := chart_of(output.get("data", {})))]


def _list_of(kind: type, items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, kind) for item in items)


def _table(data: dict[str, Any]) -> Table | None:
    table = Table(*(data.get(field.name) for field in fields(Table)))  # type: ignore[arg-type]
    is_sound = (
        _list_of(str, table.columns)
        and _list_of(str, table.types)
        and _list_of(list, table.rows)
        and all(len(row) == len(table.columns) for row in (table.types, *table.rows))
        and type(table.row_count) is type(table.column_count) is int
        and len(table.rows) <= table.row_count < 2**63
        and len(table.columns) <= table.column_count < 2**63
    )
    return table if is_sound else None


def _image(data: dict[str, Any]) -> Image | None:
    for mime in IMAGE_TYPES:
        if mime in data:
            try:
                is_text = mime == "image/svg+xml"
                return Image(mime, data[mime].encode() if is_text else base64.b64decode(data[mime]))
            except ValueError:
                continue
    return None
