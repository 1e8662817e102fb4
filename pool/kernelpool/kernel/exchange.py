"""One request to a kernel and all that comes back for it, within a budget. It does no I/O."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..kernel_image.guest import frames
from ..kernel_image.guest.frames import Frame, FrameError
from ..limits import MAX_FILES, MAX_OUTPUTS, MIB, Limits, max_files
from ..records import FileInfo, Usage
from ..result import Output
from ..text import encodable, strict
from .paths import is_relative_path, rows_of
from .transcript import Transcript

_STRUCTURED = "kernelpool_structured"
_CPU_PERIOD = 0.1  # Linux enforces the CPU limit over periods of this many seconds
_STREAMS = {frames.STDOUT: "stdout", frames.STDERR: "stderr"}
_GUEST_CAPS = ("output", "rich_output", "outputs", "messages")
# Between two displays there can be text of each stream, and more of it at the head and the tail.
_MAX_ENTRIES = 4 * MAX_OUTPUTS + 100


@dataclass(frozen=True)
class Message:
    """A Jupyter message without its header, which only a Jupyter-facing adapter needs."""

    type: str
    content: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    buffers: list[bytes] = field(default_factory=list)

    @property
    def is_structured(self) -> bool:
        return _STRUCTURED in self.content

    def with_e2b_formats(self) -> Message:
        return Message(self.type, self.content | {_STRUCTURED: "e2b"})

    @classmethod
    def execute(
        cls,
        code: str,
        silent: bool = False,
        structured: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> Message:
        options: dict[str, Any] = {"silent": silent, "allow_stdin": False, "stop_on_error": False}
        if structured:
            options[_STRUCTURED] = True
        if env:
            options["kernelpool_env"] = env
        return cls("execute_request", {"code": code} | options)


def max_body(limits: Limits) -> int:
    """The largest frame. JSON can spell one byte of text with six, and an error has two texts."""
    return limits.rich_output + 12 * limits.output + 16 * MIB


def max_values(limits: Limits) -> int:
    """Parsed, a list or an object takes up to thirty times its JSON, so they are counted too."""
    return (limits.output + limits.rich_output) // 16 + 100_000


def _count(frame: Frame, name: str, bound: int) -> int:
    value = frame.meta.get(name)
    return value if type(value) is int and 0 < value < bound else 0


class Exchange:
    """The guest applies the caps. Here they are only checked, in case a cell has subverted it."""

    def __init__(
        self,
        limits: Limits,
        on_output: Callable[[Output], None] | None = None,
        on_message: Callable[[Message], None] | None = None,
    ) -> None:
        self.transcript = Transcript(on_output)
        self.reply: dict[str, Any] | None = None  # set when the kernel has finished the request
        self.files: list[FileInfo] = []
        self.cut = False  # the text cap took something
        self.dropped = 0  # whole items that a cap took
        self.caps: set[str] = set()  # which caps took them
        self.interrupted = False
        self.outside: list[str] = []  # the first of the files that it left in /tmp
        self.outside_count = 0
        self._limits = limits
        self._cpu_us = self._peak = 0
        self._on_message = on_message
        self._max_files = max_files(limits)
        self._budget = self._bytes_left = max_body(limits) + 24 * limits.output
        self._frames_left = frames.MAX_PER_CELL + MAX_OUTPUTS
        self._values_left = max_values(limits)

    @property
    def size(self) -> int:
        """The bytes that have come."""
        return self._budget - self._bytes_left

    def usage(self, seconds: float, *, out_of_memory: bool = False) -> Usage:
        """By the sandbox's word, within what its limits allow in a request of this length."""
        limits = self._limits
        most_seconds = (seconds + _CPU_PERIOD) * limits.cpus + _CPU_PERIOD
        peak = limits.memory if out_of_memory else min(self._peak, limits.memory)
        return Usage(min(self._cpu_us / 1e6, most_seconds), peak)

    def feed(self, frame: Frame) -> None:
        self._bytes_left -= frames.HEADER_SIZE + len(frame.body)
        self._frames_left -= 1
        if min(self._bytes_left, self._frames_left) < 0 or self.transcript.count > _MAX_ENTRIES:
            raise FrameError("more output than the caps allow")
        if frame.kind in _STREAMS:
            name = _STREAMS[frame.kind]
            self._text(name, self.transcript.decode(name, frame.body))
        elif frame.kind == frames.MESSAGE:
            self._message(frame)
        elif frame.kind == frames.CHANGES:
            rows = rows_of(frame.body, (str, int), self._max_files)
            if not all(is_relative_path(path) for path, _ in rows):
                raise FrameError("a path that leaves the workspace")
            self.files = [FileInfo(encodable(path), size) for path, size in rows]
        else:
            self._end(frame)

    def _text(self, name: str, text: str) -> None:
        if text:
            self.transcript.add_text(name, text)
            if self._on_message:
                self._on_message(Message("stream", {"name": name, "text": text}))

    def _parse(self, body: bytes) -> dict[str, Any] | None:
        values = len(body) - len(body.translate(None, b",[{"))
        if values > self._values_left:
            self.dropped += 1
            self.caps.add("values")
            return None
        self._values_left -= values
        content: dict[str, Any] = strict(frames.load(body))
        return content

    def _message(self, frame: Frame) -> None:
        body, buffers = frames.split_buffers(frame)
        kind, metadata = frame.meta.get("type"), frame.meta.get("metadata", {})
        if not (isinstance(kind, str) and kind.isidentifier() and isinstance(metadata, dict)):
            raise FrameError("a message with no type")
        if len(frame.meta) > 1 or len(kind) > 32:
            self._bytes_left -= len(frames.dump(frame.meta))
        if (content := self._parse(body)) is not None:
            self.transcript.add_message(kind, content)
            if self._on_message:
                self._on_message(Message(kind, content, strict(metadata), buffers))

    def _end(self, frame: Frame) -> None:
        for name, text in self.transcript.unfinished_text():
            self._text(name, text)
        self.dropped += _count(frame, "dropped", 2**32)
        self._cpu_us, self._peak = _count(frame, "cpu_us", 2**63), _count(frame, "peak", 2**63)
        if isinstance(caps := frame.meta.get("caps"), list):
            self.caps.update(cap for cap in _GUEST_CAPS if cap in caps)
        self.cut = bool(frame.meta.get("cut"))
        self.interrupted = bool(frame.meta.get("interrupted"))
        outside, total = frame.meta.get("outside", []), frame.meta.get("outside_count", 0)
        if isinstance(outside, list) and type(total) is int and 0 < total <= MAX_FILES:
            self.outside = [encodable(path) for path in outside[:3] if isinstance(path, str)]
            self.outside_count = total
        if frame.kind == frames.DONE:
            self._values_left += 100_000  # no amount of output may cost a cell its reply
            self.reply = self._parse(frame.body) or {}
            self.transcript.add_reply(self.reply)
